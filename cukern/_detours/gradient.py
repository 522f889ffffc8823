"""Calls on a PyTorch tensor that requires a gradient: they become a node of autograd's graph."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from cukern._dispatch import call
from cukern._gradients import activations, embeddings, norms, padding
from cukern._gradients.rule import Pass, Rule
from cukern._plan import Array, Operation, Options

_RULES = activations.RULES | norms.RULES | embeddings.RULES | padding.RULES
_INDICES = ("nonzero", "argwhere", "flatnonzero", "count_nonzero")
_CONSTANT = (type(None), int, float, np.generic)
_CURE = "detach it, or call under torch.no_grad()"


def _refuse_second_derivative(forward: Pass, *gradients: Array) -> NoReturn:
    raise NotImplementedError(
        f"cukern has no second derivatives, and one was taken through {forward.operation.name}; "
        "use PyTorch's own function there"
    )


# Under create_graph=True, backward operations come here too. They fail only once differentiated.
_FIRST_ORDER = Rule(_refuse_second_derivative, lambda operands, results: ())


class Cukern(torch.autograd.Function):  # type: ignore[misc]
    """Its name is what a tensor's `grad_fn` shows."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Rule, Operation, Options], *operands: Any) -> Any:
        rule, operation, options = ctx.how = how
        results = call(operation, operands, None, options)
        kept = rule.keep(operands, results)
        ctx.constants = [None if isinstance(x, Tensor) else x for x in kept]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in kept])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Array | None) -> tuple[Array | None, ...]:
        rule, operation, options = ctx.how
        needs = ctx.needs_input_grad
        # PyTorch's own derivatives may pass on a tensor of zeros that has no memory.
        given = [None if g is None or g._is_zerotensor() else g for g in gradients]
        if given[0] is None and given[-1] is None:
            return (None,) * len(needs)
        kept = [c if x is None else x for x, c in zip(ctx.saved_tensors, ctx.constants)]
        return None, *rule.backward(Pass(operation, options, kept, needs[1:]), *given)


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    name = operation.name
    if name in _INDICES:
        with torch.no_grad():
            return call(operation, tuple(operands), tuple(outs), options)
    rule = _RULES.get(name) or (_FIRST_ORDER if name.endswith("_backward") else None)
    if rule is None:
        raise RuntimeError(f"{name} has no gradient, but an argument requires one; {_CURE}")
    if outs:
        raise RuntimeError(
            f"out= has no gradient, but an argument of {name} requires one; omit out=, {_CURE}"
        )
    for operand, argument in zip(operands, operation.operands):
        if not isinstance(operand, _CONSTANT) and not isinstance(operand, Tensor):
            raise TypeError(
                f"{argument} has type {type(operand).__name__}, but another argument of {name} "
                "requires a gradient; expected a tensor"
            )
    return Cukern.apply((rule, operation, options), *operands)
