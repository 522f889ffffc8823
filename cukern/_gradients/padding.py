"""The gradient of `pad`: the border, added back to the elements that it copied."""

from functools import lru_cache
from typing import Any

import torch
from torch.autograd import Function

from cukern._dispatch import call
from cukern._gradients import is_unallocated
from cukern._plan import Array, Call, Operation, Options, Plan
from cukern._skeletons.operands import array_operand
from cukern._skeletons.pad_backward import plan_pad_backward
from cukern.padding import pad, pad_arguments, widths_of


def _plan(call: Call) -> Plan:
    return plan_pad_backward(array_operand(call, 0), *call.options)


UNPAD = Operation("pad_backward", ("gradient",), _plan)


@lru_cache(maxsize=256)
def _thawed(frozen: bytes, rank: int) -> tuple[Options, tuple[slice, ...] | None]:
    """The options of `UNPAD`, and the index of the interior if no element is copied."""
    pad_width, mode, _ = pad_arguments(frozen)
    widths = tuple(widths_of(pad_width, rank))
    interior = tuple([slice(before or None, -after or None) for before, after in widths])
    return (mode, widths), None if mode != "constant" and any(map(any, widths)) else interior


class Pad(Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], array: Array) -> Array:
        operation, options = how
        ctx.frozen = options[0]
        return call(operation, (array,), None, options)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[None, Array]:
        if is_unallocated(gradient):
            return None, None
        options, interior = _thawed(ctx.frozen, gradient.ndim)
        if interior is not None:
            return None, gradient[interior]
        if gradient.is_complex():
            parts = [call(UNPAD, (part,), None, options) for part in (gradient.real, gradient.imag)]
            return None, torch.complex(*parts)
        return None, call(UNPAD, (gradient,), None, options)


class Unpad(Function):
    """Padding is linear, so its second derivatives need nothing new."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], gradient: Array) -> Array:
        _, ctx.options = how
        return call(UNPAD, (gradient,), None, ctx.options)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[None, Array]:
        mode, widths = ctx.options
        return None, None if is_unallocated(gradient) else pad(gradient, widths, mode)
