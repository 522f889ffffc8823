"""The gradient of `pad`: the border, added back in a fixed order to the elements that it copied."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import Function

from cukern._dispatch import call
from cukern._gradients import is_unallocated
from cukern._plan import Array, Operation, Options
from cukern.padding import pad_arguments, widths_of


def _runs(mode: str, length: int, position: int, end: int) -> Iterator[tuple[int, int, int, bool]]:
    """Cuts the positions up to `end` into runs that copy a stretch of an axis, forwards or back.

    Yields each run's position, its size, the start of its stretch, and whether it is reversed.
    """
    forwards = length - 1 if mode == "reflect" else length
    period = forwards if mode == "wrap" else 2 * forwards
    while position < end:
        phase = position % period
        reverses = phase >= forwards
        size = min(end - position, (period if reverses else forwards) - phase)
        yield position, size, length + forwards - phase - size if reverses else phase, reverses
        position += size


def _unpad(gradient: Array, axis: int, before: int, after: int, mode: str) -> Array:
    length = gradient.shape[axis] - before - after
    total = gradient.narrow(axis, before, length)
    if mode == "constant" or not (before or after):
        return total
    laps = max(before, after) > length  # Then an element has too many terms to round each sum.
    total = total.to(torch.promote_types(total.dtype, torch.float32)) if laps else total
    total = total.clone()
    for start, size, edge in ((-before, before, 0), (length, after, length - 1)):
        if mode == "edge" or length == 1:
            border = gradient.narrow(axis, before + start, size)
            total.narrow(axis, edge, 1).add_(border.sum(axis, keepdim=True))
            continue
        for position, count, source, reverses in _runs(mode, length, start, start + size):
            run = gradient.narrow(axis, before + position, count)
            total.narrow(axis, source, count).add_(run.flip(axis) if reverses else run)
    return total


class Pad(Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], array: Array) -> Array:
        operation, ctx.options = how
        return call(operation, (array,), None, ctx.options)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[None, Array]:
        if is_unallocated(gradient):
            return None, None
        pad_width, mode, _ = pad_arguments(ctx.options[0])
        for axis, (before, after) in enumerate(widths_of(pad_width, gradient.ndim)):
            gradient = _unpad(gradient, axis, before, after, mode)
        return None, gradient
