"""Finding and counting the elements that are not zero."""

from functools import partial
from typing import Any

import numpy as np

from cukern import _dtypes
from cukern._arguments import Axis, axis_option, integer, sorted_axes
from cukern._dispatch import call
from cukern._dtypes import BOOL, INT32, INT64, UINT32
from cukern._plan import Array, ArraySpec, Call, Operation, Options, Plan
from cukern._program.expression import Value, convert, count, require
from cukern._program.program import Program, program_of
from cukern._skeletons.operands import array_operand, broadcast
from cukern._skeletons.row import plan_rows
from cukern._skeletons.select import Form, plan_select

_SIZE_LIMIT = 2**54  # Beyond this, the bytes of a result could overflow a 64-bit index.


def _truth(x: Value, *options: Any) -> Value:
    require(x, _dtypes.NUMBERS, "numbers", "x")
    return convert(x, BOOL)


def _plan_search(arrangement: str, call: Call) -> Plan:
    array_operand(call, 0)
    return plan_select(call, program_of(call), Form(arrangement, *call.options))


def plan_count(call: Call, program: Program, axis: Axis | None, keepdims: bool) -> Plan:
    """The plan of a program whose result is a `count`."""
    shape = broadcast(call, program.arrays)
    axes = tuple(range(len(shape))) if axis is None else sorted_axes(axis, len(shape))
    views = {slot: array_operand(call, slot) for slot in program.arrays}
    plan = plan_rows(call, program, shape, axes, views)
    if keepdims:
        return plan
    (counts,) = plan.results
    kept = [i for i in range(len(shape)) if i not in axes]
    strides = tuple([counts.strides[i] for i in kept])
    return plan._replace(results=(ArraySpec(INT64, tuple([shape[i] for i in kept]), strides),))


def _plan_count_nonzero(call: Call) -> Plan:
    array_operand(call, 0)
    return plan_count(call, program_of(call), *call.options)


def _options(size: Any, fill_value: Any, dtype: Any, return_count: Any) -> Options:
    dtype = INT64 if dtype is np.int64 else _dtypes.parse(dtype, "dtype", (INT64, INT32, UINT32))
    fill = fill_value if type(fill_value) is int else integer(fill_value, "fill_value")
    if fill != -1 and not dtype.bounds[0] <= fill <= dtype.bounds[1]:
        raise OverflowError(f"fill_value is {fill}, which does not fit {dtype}")
    if size is not None and not 0 <= (size := integer(size, "size")) < _SIZE_LIMIT:
        raise ValueError(f"size is {size}; expected 0 or more, and few enough to fit in memory")
    return dtype, size, fill, bool(return_count)


_NONZERO = Operation("nonzero", ("x",), partial(_plan_search, "axes"), _truth)
_ARGWHERE = Operation("argwhere", ("x",), partial(_plan_search, "points"), _truth)
_FLATNONZERO = Operation("flatnonzero", ("x",), partial(_plan_search, "flat"), _truth)
_COUNT_NONZERO = Operation(
    "count_nonzero", ("x",), _plan_count_nonzero, lambda x, *options: count(_truth(x))
)


def nonzero(
    x: Array,
    /,
    *,
    size: int | None = None,
    fill_value: int = -1,
    dtype: Any = np.int64,
    return_count: bool = False,
) -> Any:
    """Find the indices of the nonzero elements, in C order, as one array for each axis.

    Parameters
    ----------
    x : array
        Of any dtype. NaN and subnormals are nonzero; -0.0 is not.
    size : int, optional
        The result's length: further indices are cut, and missing ones are `fill_value`. With it
        the call does not wait for the GPU.
    fill_value : int
        -1 stands for the largest uint32.
    dtype : dtype
        int64, or int32 or uint32 where every index fits.
    return_count : bool
        Whether to return ``(result, count)``, with the true count as a 0-d array.

    Returns
    -------
    tuple of arrays
        Each of shape ``(count,)``.

    Examples
    --------
    >>> ck.nonzero(np.array([[0, 7], [3, 0]]))
    (array([0, 1]), array([1, 0]))
    """
    found = call(_NONZERO, (x,), None, _options(size, fill_value, dtype, return_count))
    if return_count:
        return found[:-1], found[-1]
    return found if isinstance(found, tuple) else (found,)


def argwhere(
    x: Array,
    /,
    *,
    size: int | None = None,
    fill_value: int = -1,
    dtype: Any = np.int64,
    return_count: bool = False,
) -> Any:
    """Find the indices of the nonzero elements, in C order, as the rows of one array.

    Parameters
    ----------
    x : array
        Of any dtype. NaN and subnormals are nonzero; -0.0 is not.
    size : int, optional
        The result's length: further indices are cut, and missing ones are `fill_value`. With it
        the call does not wait for the GPU.
    fill_value : int
        -1 stands for the largest uint32.
    dtype : dtype
        int64, or int32 or uint32 where every index fits.
    return_count : bool
        Whether to return ``(result, count)``, with the true count as a 0-d array.

    Returns
    -------
    array
        Of shape ``(count, x.ndim)``.

    Examples
    --------
    >>> ck.argwhere(np.array([[0, 7], [0, 0]]))
    array([[0, 1]])
    """
    return call(_ARGWHERE, (x,), None, _options(size, fill_value, dtype, return_count))


def flatnonzero(
    x: Array,
    /,
    *,
    size: int | None = None,
    fill_value: int = -1,
    dtype: Any = np.int64,
    return_count: bool = False,
) -> Any:
    """Find the indices of the nonzero elements in the flattened array.

    Parameters
    ----------
    x : array
        Of any dtype. NaN and subnormals are nonzero; -0.0 is not.
    size : int, optional
        The result's length: further indices are cut, and missing ones are `fill_value`. With it
        the call does not wait for the GPU.
    fill_value : int
        -1 stands for the largest uint32.
    dtype : dtype
        int64, or int32 or uint32 where every index fits.
    return_count : bool
        Whether to return ``(result, count)``, with the true count as a 0-d array.

    Returns
    -------
    array
        Of shape ``(count,)``.

    Examples
    --------
    >>> ck.flatnonzero(np.array([[0, 7], [3, 0]]), size=3)
    array([ 1,  2, -1])
    """
    return call(_FLATNONZERO, (x,), None, _options(size, fill_value, dtype, return_count))


def count_nonzero(x: Array, /, axis: Axis | None = None, *, keepdims: bool = False) -> Array:
    """Count the nonzero elements, without waiting for the GPU.

    Parameters
    ----------
    x : array
        Of any dtype. NaN and subnormals are nonzero; -0.0 is not.
    axis : int or tuple of int, optional
        The axes to count along. By default all.
    keepdims : bool
        Whether those axes stay, with a length of 1.

    Returns
    -------
    array
        Of int64, and 0-d where every axis is counted.

    Examples
    --------
    >>> ck.count_nonzero(np.array([[0, 7], [3, 1]]), axis=1)
    array([1, 2])
    """
    options = (None if axis is None else axis_option(axis), bool(keepdims))
    return call(_COUNT_NONZERO, (x,), None, options)
