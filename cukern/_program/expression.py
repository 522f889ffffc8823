"""Typed expressions over a call's operands. They know nothing of shapes.

A value of a 16-bit float dtype is computed in float32, and rounded only when it is stored.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cukern import _dtypes
from cukern._dtypes import DType
from cukern._plan import Check


@dataclass(frozen=True, eq=False)
class Value:
    dtype: DType
    args: tuple["Value", ...] = field(default=(), kw_only=True, repr=False)
    name: str = field(default="the operand", kw_only=True)  # For errors, never for source.


@dataclass(frozen=True, eq=False)
class Input(Value):
    """An element of an array."""

    slot: int


@dataclass(frozen=True, eq=False)
class Scalar(Value):
    """A number that arrives with each launch, converted to `dtype`."""

    slot: int
    given: DType  # What the caller passes: bool, int64 or float64 for a Python number.
    weak: bool = False


@dataclass(frozen=True, eq=False)
class TableRow(Value):
    """An element of the row of a table that this row's id names."""

    slot: int
    ids: Input


@dataclass(frozen=True, eq=False)
class TableLength(Value):
    slot: int


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """The CUDA call `function(*args)`, which `header` declares."""

    header: str
    function: str
    checks: tuple[Check, ...] = ()


@dataclass(frozen=True, eq=False)
class Statistic(Value):
    """The statistic `kind{*args[1:]}` of the row `args[0]`, which `header` declares."""

    header: str
    kind: str
    partial_bytes: int  # The size of its `Partial`.
    passes: int  # How often it and its users read the row. More than once, and the row is held.


def apply(
    header: str,
    function: str,
    *args: Value,
    dtype: DType | None = None,
    checks: tuple[Check, ...] = (),
) -> Apply:
    """`function<T>(*args)` from ops/`header`.cuh. `T` is the first argument's dtype, and by
    default the result's."""
    call = f"{function}<{args[0].dtype.cuda}>"
    return Apply(dtype or args[0].dtype, f"ops/{header}.cuh", call, checks, args=args)


def convert(value: Value, dtype: DType) -> Value:
    """`value` as a `dtype`, unrounded."""
    if isinstance(value, Scalar) and value.weak:
        return Scalar(dtype, value.slot, value.given, name=value.name)
    if value.dtype is dtype:
        return value
    return Apply(dtype, "common/convert.cuh", f"convert<{dtype.cuda}>", args=(value,))


def rounded(value: Value) -> Value:
    """`value` as it would be after a store."""
    if value.dtype.compute is value.dtype:
        return value
    return Apply(value.dtype, "common/convert.cuh", f"rounded<{value.dtype.cuda}>", args=(value,))


def is_weak(value: Value) -> bool:
    return isinstance(value, Scalar) and value.weak


def count(truth: Value) -> Statistic:
    """How often a bool holds in a row."""
    return Statistic(_dtypes.INT64, "ops/statistics.cuh", "Count", 8, passes=1, args=(truth,))


def result_type(*values: Value) -> DType:
    weak = [value for value in values if is_weak(value)]
    strong = [value for value in values if value not in weak]
    return _dtypes.promote(tuple(v.dtype for v in strong), tuple(v.dtype for v in weak))


def require(value: Value | None, allowed: tuple[DType, ...], expected: str, name: str) -> None:
    """Refuses an operand that is missing, or whose dtype is not `allowed`."""
    if value is None:
        raise TypeError(f"{name} is None; expected an array")
    if value.dtype not in allowed:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {expected}")


def as_floats(**operands: Value) -> tuple[Value, ...]:
    """The data operands of a float function, by name, in the dtype that they promote to."""
    for name, value in operands.items():
        require(value, (_dtypes.BOOL, *_dtypes.INTEGERS, *_dtypes.FLOATS), "real numbers", name)
    dtype = _dtypes.as_float(result_type(*operands.values()))
    return tuple(convert(value, dtype) for value in operands.values())


def parameter(value: Value | None, name: str, dtype: DType) -> Scalar:
    """An operand that must be one number, held in the type that `dtype` is computed in."""
    if not isinstance(value, Scalar):
        raise TypeError(f"{name} is {'None' if value is None else 'an array'}; expected a number")
    return Scalar(dtype.compute, value.slot, value.given, name=name)


def check(scalars: Sequence[Scalar], holds: Callable[..., bool], expected: str) -> Check:
    """A check, made at every call, that `holds(*scalars)`."""
    slots = [scalar.slot for scalar in scalars]
    first, alone = slots[0], len(slots) == 1

    def run(values: Sequence[Any]) -> None:
        if not (holds(values[first]) if alone else holds(*[values[slot] for slot in slots])):
            given = " and ".join(f"{s.name} is {values[s.slot]}" for s in scalars)
            raise ValueError(f"{given}; expected {expected}")

    return run


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Each value under `roots` once, after its arguments, but none under a value that `stop`s."""
    done: dict[Value, None] = {}
    stack = list(roots)[::-1]
    while stack:
        value = stack[-1]
        waiting = [] if stop(value) else [arg for arg in value.args if arg not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)
