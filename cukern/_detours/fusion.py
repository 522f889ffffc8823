"""Operands that are a fused function's stand-ins: the operation is recorded, not run."""

from collections.abc import Sequence
from typing import Any

from cukern._dispatch import call
from cukern._fusion.tracer import Traced, TracedArray, concrete
from cukern._plan import Array, Operation, Options


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    if outs:
        raise TypeError(
            f"out is given to {operation.name}; a fused function can only return arrays"
        )
    traced = [operand for operand in operands if isinstance(operand, Traced)]
    if any(isinstance(operand, TracedArray) for operand in traced):
        return traced[0]._trace.apply(operation, operands, options)
    return call(operation, concrete(tuple(operands)), None, options)
