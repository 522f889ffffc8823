"""Tensors that PyTorch has marked as conjugated or negated without changing their memory."""

from collections.abc import Sequence
from typing import Any

import torch

from cukern._dispatch import call
from cukern._plan import Array, Operation, Options


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    if any(isinstance(out, torch.Tensor) and (out.is_conj() or out.is_neg()) for out in outs):
        raise ValueError("out is a lazily conjugated or negated view; expected a plain tensor")
    resolved = tuple(
        x.resolve_conj().resolve_neg() if isinstance(x, torch.Tensor) else x for x in operands
    )
    return call(operation, resolved, tuple(outs), options)
