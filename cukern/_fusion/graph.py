"""What a traced function does, less the values of its numbers."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from cukern._arguments import sorted_axes
from cukern._layout import Ints, broadcast_shapes
from cukern._normalise import check_parameter_shape
from cukern._plan import Operation, Options
from cukern._program.expression import Value

# The results of a graph's steps count up from 0. The operand in a slot is `~slot`.
Node = int


class Role(enum.Enum):
    ELEMENTWISE = "elementwise operation"
    NORM = "norm"
    QUANTISATION = "quantize_rows"
    SEARCH = "search"


class Step(NamedTuple):
    operation: Operation
    role: Role
    operands: tuple[Node | None, ...]
    options: Options
    results: range

    def by_name(self) -> Iterator[tuple[str, Node]]:
        pairs = zip(self.operation.operands, self.operands)
        return ((name, node) for name, node in pairs if node is not None)


@dataclass(frozen=True, eq=False)
class Graph:
    """`graph_of` makes equal graphs one object, so that they share their plans."""

    operands: tuple[str, ...]  # Their names, for errors.
    steps: tuple[Step, ...]
    results: tuple[Node, ...]
    rounded: frozenset[Node]  # Those that are rounded to their dtype before any use.

    def express(self, operands: Sequence[Any]) -> dict[Node, Value]:
        values = {~slot: operand for slot, operand in enumerate(operands)}
        for step in self.steps:
            arguments = [None if node is None else values[node] for node in step.operands]
            values.update(zip(step.results, express(step.operation, arguments, step.options)))
        return values


graph_of = lru_cache(maxsize=1024)(Graph)


def express(
    operation: Operation, operands: Sequence[Value | None], options: Options
) -> tuple[Value, ...]:
    assert operation.express is not None
    results = operation.express(*operands, *options)
    return (results,) if isinstance(results, Value) else results


def shapes_of(steps: Sequence[Step], operands: Sequence[Ints]) -> dict[Node, Ints]:
    """The shape that each node is computed over. Refuses what the steps would refuse alone."""
    shapes = {~slot: shape for slot, shape in enumerate(operands)}
    for step in steps:
        given = {name: shapes[node] for name, node in step.by_name()}
        if step.role in (Role.NORM, Role.QUANTISATION):
            _check_rows(given)
        shape = broadcast_shapes(list(given.values()))
        if shape is None:
            listed = " and ".join([str(shape) for shape in given.values() if shape])
            raise ValueError(
                f"the operands of {step.operation.name} have shapes {listed}, which do not "
                "broadcast together"
            )
        shapes.update(dict.fromkeys(step.results, shape))
    return shapes


def _check_rows(given: dict[str, Ints]) -> None:
    shape = given["x"]
    axes = sorted_axes(-1, len(shape))
    for name in ("weight", "bias"):
        check_parameter_shape(name, given.get(name, shape[-1:]), shape[-1:], axes, "x")
    if broadcast_shapes([shape, given.get("residual", ())]) != shape:
        raise ValueError(
            f"residual has shape {given['residual']}; expected one that broadcasts to {shape}"
        )
