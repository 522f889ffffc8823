"""Calls on a PyTorch tensor that requires a gradient: they become a node of autograd's graph."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch.autograd import Function

from cukern._arrays.torch import is_transformed, refuse_transforms
from cukern._detours.families import Family, family_of
from cukern._dispatch import call, keep_shortcut
from cukern._gradients.activations import Activation, GatedActivation
from cukern._gradients.embeddings import Embedding
from cukern._gradients.norms import AddNorm, Norm
from cukern._gradients.padding import UNPAD, Pad, Unpad
from cukern._plan import Array, Operation, Options, Shortcut

_TAKEN = (torch.Tensor, type(None), int, float, np.generic)
_CURE = "detach it, or call under torch.no_grad()"


class FirstDerivative(Function):
    """A backward operation under create_graph=True. It fails only once it is differentiated."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], *operands: Any) -> Any:
        ctx.operation, options = how
        return call(ctx.operation, operands, None, options)

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> NoReturn:
        raise NotImplementedError(
            f"cukern has no second derivatives, and one was taken through {ctx.operation.name}; "
            "use PyTorch's own function there"
        )


def _without_gradient(how: tuple[Operation, Options], *operands: Any) -> Any:
    with torch.no_grad():
        return call(how[0], operands, None, how[1])


def _function_of(operation: Operation) -> Any:
    if operation.name.endswith("_backward"):
        return Unpad if operation is UNPAD else FirstDerivative
    match family_of(operation):
        case Family.ELEMENTWISE:  # A bitwise function then refuses the floats itself.
            return GatedActivation if "gate" in operation.operands else Activation
        case Family.NORM:
            return AddNorm if "residual" in operation.operands else Norm
        case Family.PAD:
            return Pad
        case Family.EMBEDDING if not operation.name.endswith("with_combine"):
            return Embedding
    name = "a fused function" if operation.name == "fused" else operation.name
    raise RuntimeError(f"{name} has no gradient, but an argument requires one; {_CURE}")


@lru_cache(maxsize=1024)
def _shortcut(operation: Operation, kinds: tuple[type, ...], slot: int) -> Shortcut:
    """For operands of these types, where the one in `slot` requires a gradient."""
    if family_of(operation) in (Family.SEARCH, Family.COUNT):
        record = _without_gradient
    else:
        # `Function.apply` wraps this one for torch.func, and would double the cost of a node.
        record = super(Function, _function_of(operation)).apply
    for kind, name in zip(kinds, operation.operands):
        if not issubclass(kind, _TAKEN):
            raise TypeError(
                f"{name} has type {kind.__name__}, but another argument of {operation.name} "
                "requires a gradient; expected a tensor"
            )
    is_grad_enabled = torch.is_grad_enabled

    def shortcut(operands: tuple[Any, ...], outs: tuple[Array, ...], options: Options) -> Any:
        if not is_grad_enabled() or outs or tuple(map(type, operands)) != kinds:
            return None
        if not operands[slot].requires_grad or is_transformed():
            return None
        return record((operation, options), *operands)

    return shortcut


def forward(
    operation: Operation, operands: tuple[Any, ...], outs: Sequence[Array], options: Options
) -> Any:
    if outs:
        raise RuntimeError(
            f"out= has no gradient, but an argument of {operation.name} requires one; "
            f"omit out=, {_CURE}"
        )
    refuse_transforms()
    slot = [isinstance(x, torch.Tensor) and x.requires_grad for x in operands].index(True)
    shortcut = _shortcut(operation, tuple(map(type, operands)), slot)
    keep_shortcut(operation, operands[0], shortcut)
    return shortcut(operands, (), options)
