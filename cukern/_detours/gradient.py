"""Calls on a PyTorch tensor that requires a gradient."""

from collections.abc import Sequence
from typing import Any

import torch

from cukern._dispatch import call
from cukern._plan import Array, Operation, Options

_INDICES = {"nonzero", "argwhere", "flatnonzero", "count_nonzero"}


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    if operation.name not in _INDICES:
        raise RuntimeError(
            f"{operation.name} has no gradient, but an argument requires one; "
            "detach it, or call under torch.no_grad()"
        )
    with torch.no_grad():
        return call(operation, tuple(operands), tuple(outs), options)
