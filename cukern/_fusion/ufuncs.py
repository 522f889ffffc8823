"""NumPy's ufuncs, `where` and `astype`, as operations that only a fused function can hold."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from cukern import _dtypes, bitwise
from cukern._dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT64, UINT64, DType
from cukern._plan import Check, Operation
from cukern._program.expression import (
    Apply,
    Input,
    Scalar,
    TableRow,
    Value,
    check,
    convert,
    is_weak,
    require,
    result_type,
    rounded,
)
from cukern._skeletons.map import plan_elementwise

REALS = (BOOL, *_dtypes.INTEGERS, *_dtypes.FLOATS)
_HEADER = "ops/ufuncs.cuh"

# ops/ufuncs.cuh has these under NumPy's names.
_OWN = """absolute add divide floor_divide fmod maximum minimum multiply negative remainder sign
square subtract isfinite isinf isnan signbit fmax fmin floor ceil trunc sqrt cbrt log log2 log10
copysign hypot""".split()  # noqa: SIM905
# CUDA's math library has these, with "a" for "arc".
_LIBRARY = """arccos arccosh arcsin arcsinh arctan arctan2 arctanh cos cosh exp exp2 expm1
log1p rint sin sinh tan tanh""".split()  # noqa: SIM905
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def _apply(name: str, dtype: DType, *args: Value, checks: tuple[Check, ...] = ()) -> Value:
    return Apply(dtype, _HEADER, f"ufunc::{name}_of", checks, args=args)


def _resolve(name: str, values: Sequence[Value]) -> tuple[DType, list[Value]]:
    """The dtype of a ufunc's result, and its operands in the dtypes that it takes them in."""
    *dtypes, result = _loop(name, tuple([(value.dtype, is_weak(value)) for value in values]))
    return result, [convert(value, dtype) for value, dtype in zip(values, dtypes)]


@lru_cache(maxsize=1024)
def _loop(name: str, operands: tuple[tuple[DType, bool], ...]) -> list[DType]:
    """Asks NumPy, to which bfloat16 goes as float16, or beside float16 as float32."""
    dtypes = [dtype for dtype, _ in operands]
    stand_in = FLOAT32 if FLOAT16 in dtypes else FLOAT16
    given = [
        {"i": int, "f": float}[dtype.kind]
        if weak and dtype is not BOOL
        else (stand_in if dtype is BFLOAT16 else dtype).numpy
        for dtype, weak in operands
    ]
    loop = [_dtypes.BY_NAME[d.name] for d in getattr(np, name).resolve_dtypes((*given, None))]
    return [BFLOAT16 if dtype is FLOAT16 and BFLOAT16 in dtypes else dtype for dtype in loop]


def _own(name: str, *values: Value) -> Value:
    dtype, operands = _resolve(name, values)
    return _apply(name, dtype, *operands)


def _library(name: str, *values: Value) -> Value:
    dtype, operands = _resolve(name, values)
    return Apply(dtype, _HEADER, name.replace("arc", "a"), args=tuple(operands))


def _compare(name: str, *values: Value) -> Value:
    """Integers compare exactly, and floats as they would be stored."""
    dtype = result_type(*values)
    if any(value.dtype.kind == "f" for value in values):
        operands = [_as_stored(convert(_as_stored(value), dtype)) for value in values]
    elif dtype.kind == "f" or any(map(is_weak, values)):
        wide = UINT64 if dtype is UINT64 else INT64
        operands = [v if v.dtype is UINT64 else convert(v, wide) for v in values]
    else:
        operands = [convert(value, dtype) for value in values]
    return _apply(name, BOOL, *operands)


def _as_stored(value: Value) -> Value:
    is_magnitude = isinstance(value, Apply) and value.function == "ufunc::absolute_of"
    source = value.args[0] if is_magnitude else value
    return value if isinstance(source, Input | TableRow) else rounded(value)


def _logical(name: str, *values: Value) -> Value:
    truths = tuple([convert(value, BOOL) for value in values])
    return Apply(BOOL, "ops/bitwise.cuh", name, args=truths)


def _power(base: Value, exponent: Value) -> Value:
    dtype, operands = _resolve("power", [base, exponent])
    if dtype.kind == "f" or exponent.dtype.kind != "i":
        return _apply("power", dtype, *operands)
    if not isinstance(exponent, Scalar):
        raise TypeError(
            f"the exponent of an integer is an array of {exponent.dtype}, which may be negative; "
            "convert it to an unsigned dtype, or the base to a float"
        )
    whole = check([exponent], lambda n: n >= 0, "0 or more, as the exponent of an integer")
    return _apply("power", dtype, *operands, checks=(whole,))


def _simple_power(base: Value, exponent: Value, known: float) -> Value:
    """`base ** exponent`, where that is `known` to be one of SIMPLE_EXPONENTS."""
    dtype, (x, _) = _resolve("power", [base, exponent])
    if known == 0.5:
        return _apply("sqrt", dtype, x)
    return reduce(partial(_apply, "multiply", dtype), [x] * int(known))


def _reciprocal(x: Value) -> Value:
    require(x, _dtypes.FLOATS, "floats", "the operand of reciprocal")
    return _apply("reciprocal", x.dtype, x)


def _where(condition: Value, a: Value, b: Value) -> Value:
    dtype = result_type(a, b)
    return _apply("choice", dtype, convert(condition, BOOL), convert(a, dtype), convert(b, dtype))


def _astype(x: Value, dtype: DType) -> Value:
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return Apply(dtype, _HEADER, f"ufunc::truncate<{dtype.cuda}>", args=(x,))
    return rounded(convert(x, dtype))


def _operation(name: str, count: int, formula: Callable[..., Value]) -> Operation:
    def express(*arguments: Any) -> Value:
        for value in arguments[:count]:
            require(value, REALS, "real numbers", f"an operand of {name}")
        return formula(*arguments)

    return Operation(name, ("a", "b", "c")[:count], plan_elementwise, express)


_FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: partial(_own, name) for name in _OWN},
    **{name: partial(_library, name) for name in _LIBRARY},
    **{name: partial(_compare, name) for name in _COMPARISONS},
    **{f"logical_{name}": partial(_logical, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "logical_not": partial(_logical, "invert"),
    "fabs": lambda x: _own("absolute", *_resolve("fabs", [x])[1]),
    "positive": lambda x: _resolve("positive", [x])[1][0],
    "power": _power,
    "reciprocal": _reciprocal,
}

UFUNCS = {
    getattr(np, name): _operation(name, getattr(np, name).nin, formula)
    for name, formula in _FORMULAS.items()
}
BITWISE: dict[np.ufunc, Callable[..., Any]] = {
    np.bitwise_and: bitwise.bitwise_and,
    np.bitwise_or: bitwise.bitwise_or,
    np.bitwise_xor: bitwise.bitwise_xor,
    np.bitwise_count: bitwise.bitwise_count,
    np.invert: bitwise.invert,
    np.left_shift: bitwise.left_shift,
    np.right_shift: bitwise.right_shift,
}
WHERE = _operation("where", 3, _where)
ASTYPE = _operation("astype", 1, _astype)
# The general power takes some forty instructions, so these constants have kernels of their own.
SIMPLE_EXPONENTS = (0.5, 2, 3)
SIMPLE_POWER = _operation("power", 2, _simple_power)
