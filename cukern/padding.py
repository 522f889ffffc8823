"""Padding, as `numpy.pad` does it."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from cukern._arguments import integer
from cukern._dispatch import call
from cukern._dynamo import opaque
from cukern._plan import Array, ArraySpec, Call, Operation, Plan
from cukern._skeletons.operands import array_operand
from cukern._skeletons.pad import plan_pad

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad_arguments(frozen: bytes) -> tuple[Any, str, Any]:
    """The `pad_width`, `mode` and `constant_values` in the one option of a call to `pad`."""
    return pickle.loads(frozen)


def widths_of(pad_width: Any, rank: int) -> list[tuple[int, int]]:
    """Any form of `pad_width`, as (before, after) for each axis."""
    if isinstance(pad_width, dict):
        given, pad_width = pad_width, np.zeros((rank, 2), int)
        for axis, width in given.items():
            axis = np.lib.array_utils.normalize_axis_index(
                integer(axis, "a key of pad_width"), rank
            )
            pad_width[axis] = widths_of(width, 1)[0]
    with _blaming("pad_width", pad_width, "a number, a pair, or a pair for each axis"):
        array = np.asarray(pad_width)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"pad_width must be of integral type, but is {pad_width!r}")
    widths = [(before, after) for before, after in _pairs(array, rank, "pad_width").tolist()]
    if any(before < 0 or after < 0 for before, after in widths):
        raise ValueError(f"pad_width can't contain negative values, but is {pad_width!r}")
    return widths


@contextmanager
def _blaming(name: str, value: Any, expected: str) -> Iterator[None]:
    """Names the argument in the errors of NumPy's conversions."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"{name} is {value!r}; expected {expected} ({error})") from None


def _pairs(values: np.ndarray[Any, Any], rank: int, name: str) -> np.ndarray[Any, Any]:
    if rank == 0 and values.size == 0:
        return values.reshape(0, 2)
    pairs = np.empty((rank, 2), values.dtype)
    try:
        np.copyto(pairs, values)
    except ValueError:
        raise ValueError(
            f"{name} has shape {values.shape}, which could not be broadcast to ({rank}, 2); "
            "expected a number, a (before, after) pair, or a pair for each axis"
        ) from None
    return pairs


def _constants(constant_values: Any, array: ArraySpec) -> list[bytes]:
    """For each axis, the bytes of the values before and after it."""
    with _blaming("constant_values", constant_values, "a number, a pair, or a pair for each axis"):
        values = np.array(constant_values)
    if values.dtype.kind in "SU" or constant_values is None:
        raise TypeError(f"constant_values is {constant_values!r}; expected numbers")
    pairs = _pairs(values, len(array.shape), "constant_values")
    # NumPy assigns one or two values as NumPy scalars, and more as Python's, which must fit.
    few = values.ndim < 3 and values.size <= 2 and values.shape != (2, 1)
    cast = np.empty(pairs.shape, array.dtype.numpy)
    with _blaming("constant_values", constant_values, f"values that {array.dtype} can hold"):
        for axis, pair in enumerate(pairs if few else pairs.tolist()):
            cast[axis, :1], cast[axis, 1:] = pair
    return [pair.tobytes() for pair in cast]


def _plan(call: Call) -> Plan:
    array = array_operand(call, 0)
    pad_width, mode, constant_values = pad_arguments(call.options[0])
    widths = widths_of(pad_width, len(array.shape))
    shape = tuple([length + sum(pair) for length, pair in zip(array.shape, widths)])
    if prod(filter(None, shape)) * array.dtype.itemsize > sys.maxsize:
        raise ValueError(f"pad_width is {pad_width!r}, and no array can have the shape {shape}")
    if mode == "constant":
        return plan_pad(call, array, mode, widths, _constants(constant_values, array))

    if type(constant_values) is not int or constant_values != 0:
        raise ValueError(f"constant_values is unsupported for mode {mode!r}; use mode='constant'")
    for axis, (length, pair) in enumerate(zip(array.shape, widths)):
        if length == 0 and any(pair):
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant'")
    return plan_pad(call, array, mode, widths, [bytes(2 * array.dtype.itemsize)] * len(widths))


_PAD = Operation("pad", ("array",), _plan)


def pad(
    array: Array,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    out: Array | None = None,
) -> Array:
    """Pad any axes of an array in one launch, with the bits that `numpy.pad` gives.

    Parameters
    ----------
    array : array
        Of any numeric dtype.
    pad_width : int, sequence or dict
        The elements to add: one number, a ``(before, after)`` pair, a pair for each axis, or a
        dict from axes to a number or a pair. It may exceed an axis's length.
    mode : {"constant", "edge", "reflect", "symmetric", "wrap"}
        What the new elements are.
    constant_values : scalar or sequence
        For "constant": one value, a ``(before, after)`` pair, or a pair for each axis.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.pad(np.array([1, 2, 3]), (2, 1), "reflect")
    array([3, 2, 1, 2, 3, 2])
    """
    return _pad(array, pad_width, mode, constant_values, out)


@opaque
def _pad(array: Array, pad_width: Any, mode: str, constant_values: Any, out: Array | None) -> Array:
    if mode not in MODES:
        raise ValueError(f"mode {mode!r} is not supported; expected one of {', '.join(MODES)}")
    try:  # A pickle is a quick, hashable copy that tells 1 from 1.0 and 0.0 from -0.0.
        frozen = pickle.dumps((pad_width, mode, constant_values))
    except (pickle.PicklingError, AttributeError, TypeError):
        raise TypeError(
            f"pad_width is {pad_width!r} and constant_values is {constant_values!r}; "
            "expected numbers, or sequences of them"
        ) from None
    return call(_PAD, (array,), out, (frozen,))
