"""A program: the results of an operation for one combination of dtypes."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from cukern._dtypes import UINT64, DType
from cukern._plan import ArraySpec, Call, Check, Operation, Options, ScalarSpec
from cukern._program.expression import (
    Apply,
    Input,
    Scalar,
    Statistic,
    TableLength,
    TableRow,
    Value,
    walk,
)

Kinds = tuple[DType | ScalarSpec | None, ...]  # What a program may know of its operands.


class Program:
    """`results`, and what planning needs to know of them. Programs are cached and never change."""

    def __init__(
        self,
        name: str,
        results: Sequence[Value],
        operand_count: int,
        rounded: Iterable[Value] = (),
        early: Sequence[Value] = (),
    ) -> None:
        """The values in `rounded` are rounded to their dtypes before any use, as results are.

        The inputs in `early` are loaded first, however late they are used.
        """
        self.early = tuple(early)
        self.name = name
        self.results = tuple(results)
        self.rounded = {*results, *rounded}
        self.values = values = walk(results)
        self.statistics = [v for v in values if isinstance(v, Statistic)]
        self.tables = sorted({v.slot for v in values if isinstance(v, TableRow | TableLength)})
        arrays = [v for v in values if isinstance(v, Input | TableRow)]
        # The slot of each table's ids.
        self.ids = {v.slot: v.ids.slot for v in values if isinstance(v, TableRow)}
        arrays += [v.ids for v in values if isinstance(v, TableRow)]
        # The dtypes of the arrays that it reads, by slot.
        self.arrays = {v.slot: v.dtype for v in sorted(arrays, key=lambda v: v.slot)}
        rows = walk([statistic.args[0] for statistic in self.statistics[:1]])
        self.measured = tuple(
            [v.slot for v in rows if isinstance(v, Input)]
        )  # These are read first.
        self.per_row = tuple(bool(self.statistics) and _is_per_row(v) for v in results)

        scalars = [v for v in values if isinstance(v, Scalar)]
        self.formats = "".join(_format(slot, scalars) for slot in range(operand_count))
        ranges = {(v.slot, v.dtype): v for v in scalars if v.dtype.kind in "iu"}
        ints = {v.slot: v for v in scalars if v.given.kind == "i"}
        floated = [v for slot, v in ints.items() if self.formats[slot] == "d"]
        self.checks: tuple[Check, ...] = (
            *(partial(_check_float_range, v) for v in floated),
            *(partial(_check_range, v.slot, *v.dtype.bounds, v) for v in ranges.values()),
            *(check for v in values if isinstance(v, Apply) for check in v.checks),
        )

    def held_dtype(self, value: Value) -> DType:
        """How `value` is kept in registers: as stored, if it is an input or is rounded."""
        stored = isinstance(value, Input) or value in self.rounded
        return value.dtype if stored else value.dtype.compute


def program_of(call: Call, express: Callable[..., Any] | None = None) -> Program:
    """The program that `express`, by default the operation's own, gives for `call`."""
    return _trace(call.operation, express or call.operation.express, kinds_of(call), call.options)


def kinds_of(call: Call) -> Kinds:
    return tuple([spec.dtype if isinstance(spec, ArraySpec) else spec for spec in call.operands])


@lru_cache(maxsize=1024)
def _trace(
    operation: Operation,
    express: Callable[..., Any],
    kinds: Kinds,
    options: Options,
) -> Program:
    results = express(*operand_values(kinds, operation.operands), *options)
    return Program(operation.name, [results] if isinstance(results, Value) else results, len(kinds))


def operand_values(kinds: Kinds, names: Sequence[str]) -> list[Value | None]:
    return [operand_value(kind, slot, name) for slot, (kind, name) in enumerate(zip(kinds, names))]


def operand_value(kind: DType | ScalarSpec | None, slot: int, name: str) -> Value | None:
    if isinstance(kind, ScalarSpec):
        return Scalar(kind.dtype, slot, kind.dtype, kind.weak, name=name)
    return None if kind is None else Input(kind, slot, name=name)


def _is_per_row(value: Value) -> bool:
    under = walk([value], stop=lambda v: isinstance(v, Statistic))
    return not any(isinstance(v, Input | TableRow) for v in under)


def _format(slot: int, scalars: list[Scalar]) -> str:
    """How a slot travels: as a double (d), an int64 (q), a uint64 or address (Q), or unread (?)."""
    uses = [scalar for scalar in scalars if scalar.slot == slot]
    if not uses:
        return "?"
    if uses[0].given.kind == "f" or all(use.dtype.kind == "f" for use in uses):
        return "d"
    return "Q" if any(use.dtype is UINT64 for use in uses) else "q"


def _check_float_range(scalar: Scalar, values: Sequence[Any]) -> None:
    if abs(values[scalar.slot]) > sys.float_info.max:
        raise OverflowError(
            f"{scalar.name} is an int too large for float64; expected a smaller one"
        )


def _check_range(slot: int, low: int, high: int, scalar: Scalar, values: Sequence[Any]) -> None:
    if not low <= values[slot] <= high:
        raise OverflowError(
            f"{scalar.name} is {values[slot]}, which does not fit {scalar.dtype}; "
            f"expected {low} to {high}, or a NumPy scalar of a wider dtype"
        )
