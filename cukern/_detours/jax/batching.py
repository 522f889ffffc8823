"""Turns a batch of calls into one call, on arrays with one more axis."""

import pickle
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cukern import padding
from cukern._arguments import sorted_axes
from cukern._detours.families import Family, family_of
from cukern._detours.jax.request import Request
from cukern._plan import Array, Options


def absorb_batch(
    request: Request, arrays: Sequence[Array], batched: Sequence[bool]
) -> tuple[Request, list[Array]] | None:
    """The one call, if there is one. The `batched` arrays have the batch as their first axis."""
    form = request.form
    each = [jax.ShapeDtypeStruct(x.shape[flag:], x.dtype) for x, flag in zip(arrays, batched)]
    results = form.plan(each).results  # Errors speak of the shapes that the caller sees.
    family = family_of(form.operation)
    names = [form.operation.operands[slot] for slot in form.array_slots]
    shared = [
        family in (Family.NORM, Family.EMBEDDING) and name.startswith(("weight", "bias", "tables"))
        for name in names
    ]
    if family in (None, Family.SEARCH) or any(a and b for a, b in zip(shared, batched)):
        return None

    size = len(arrays[batched.index(True)])
    rank = max([x.ndim for x, is_shared in zip(each, shared) if not is_shared])
    widened = [
        x.reshape(size, *[1] * (rank + 1 - x.ndim), *x.shape[1:]) if flag else x
        for x, flag in zip(arrays, batched)
    ]
    if family is Family.NORM and not batched[0]:  # A residual broadcasts to x, but not the reverse.
        widened[0] = jax.numpy.broadcast_to(widened[0], (size, *widened[0].shape))
    form = form._replace(options=_shifted(family, form.options, rank))
    try:  # A fused function may use a batched array as a weight, or return one that is not batched.
        shapes = [result.shape for result in form.plan(widened).results]
    except ValueError:
        return None
    if shapes != [(size, *result.shape) for result in results]:
        return None
    return Request(form, request.values), widened


def _shifted(family: Family | None, options: Any, rank: int) -> Options:
    """The `options` that mean the same behind a new first axis."""
    if family in (Family.NORM, Family.COUNT):
        axes = range(rank) if options[0] is None else sorted_axes(options[0], rank)
        return (tuple([axis + 1 for axis in axes]), *options[1:])
    if family is Family.PAD:
        pad_width, mode, values = padding.pad_arguments(options[0])
        if np.ndim(values) == 2 and len(values) > 1:  # They are by axis.
            values = [values[0], *values]
        return (pickle.dumps(([(0, 0), *padding.widths_of(pad_width, rank)], mode, values)),)
    return tuple(options)
