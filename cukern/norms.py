"""LayerNorm and RMSNorm, alone and fused with the addition of a residual."""

from functools import partial
from typing import Any, NamedTuple

from cukern import _dtypes
from cukern._arguments import Axis, axis_option
from cukern._dispatch import call
from cukern._normalise import express_norm, plan_norm
from cukern._plan import Array, Operation, Options
from cukern._program.expression import Value, apply, as_floats


class NormedSum(NamedTuple):
    """The result of `add_layer_norm` and `add_rms_norm`."""

    normed: Array
    sum: Array


_new_pair = tuple.__new__  # A third of the time that the named tuple's own constructor takes.


def _express(centred: bool, x: Value, *rest: Any) -> Value:
    *parameters, _axis, dtype = rest
    (x,) = as_floats(x=x)
    return express_norm(centred, x, *parameters, dtype=dtype or x.dtype)


def _express_add(centred: bool, x: Value, residual: Value, *rest: Any) -> tuple[Value, Value]:
    *parameters, _axis, dtype = rest
    total = apply("arithmetic", "add", *as_floats(x=x, residual=residual))
    dtype = dtype or _dtypes.as_float(x.dtype)
    return express_norm(centred, total, *parameters, dtype=dtype), total


def _options(axis: Any, dtype: Any) -> Options:
    return (
        axis if type(axis) is int else axis_option(axis),
        None if dtype is None else _dtypes.parse(dtype, "dtype", _dtypes.FLOATS),
    )


_PLAIN = ("x", "weight", "bias", "eps", "weight_offset")
_ADDED = ("x", "residual", *_PLAIN[1:])
_LAYER_NORM = Operation("layer_norm", _PLAIN, plan_norm, partial(_express, True))
_RMS_NORM = Operation("rms_norm", _PLAIN, plan_norm, partial(_express, False))
_ADD_LAYER_NORM = Operation("add_layer_norm", _ADDED, plan_norm, partial(_express_add, True))
_ADD_RMS_NORM = Operation("add_rms_norm", _ADDED, plan_norm, partial(_express_add, False))


def layer_norm(
    x: Array,
    /,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Normalise to a mean of 0 and a (biased) variance of 1, then scale and shift.

    Parameters
    ----------
    x : array
        The input.
    weight, bias : array, optional
        Floats with the sizes of the normalised axes, in the order of the axes in `x`.
    axis : int or tuple of int
        The axes to normalise over, and only those.
    eps : float
        Added to the variance.
    weight_offset : float
        Added to `weight`, if there is one.
    dtype : dtype, optional
        Of the normalised result. By default that of `x`.
    out : array, optional
        Receives the result.

    Returns
    -------
    array
        ``normalised * (weight + weight_offset) + bias``.

    Examples
    --------
    >>> ck.layer_norm(np.array([[1.0, 3.0], [40.0, 20.0]]), eps=0)
    array([[-1.,  1.],
           [ 1., -1.]])
    """
    return call(_LAYER_NORM, (x, weight, bias, eps, weight_offset), out, _options(axis, dtype))


def rms_norm(
    x: Array,
    /,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Normalise to a mean square of 1, then scale and shift.

    Parameters
    ----------
    x : array
        The input.
    weight, bias : array, optional
        Floats with the sizes of the normalised axes, in the order of the axes in `x`.
    axis : int or tuple of int
        The axes to normalise over, and only those.
    eps : float
        Added to the mean square.
    weight_offset : float
        Added to `weight`, if there is one.
    dtype : dtype, optional
        Of the normalised result. By default that of `x`.
    out : array, optional
        Receives the result.

    Returns
    -------
    array
        ``normalised * (weight + weight_offset) + bias``.

    Examples
    --------
    >>> ck.rms_norm(np.array([4.0, -4.0]), np.array([1.0, 2.0]), eps=0)
    array([ 1., -2.])
    """
    return call(_RMS_NORM, (x, weight, bias, eps, weight_offset), out, _options(axis, dtype))


def add_layer_norm(
    x: Array,
    residual: Array,
    /,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    dtype: Any = None,
    out: tuple[Array, Array] | None = None,
) -> NormedSum:
    """Compute ``x + residual`` and its `layer_norm`, in one pass over memory.

    Parameters
    ----------
    x : array
        The input.
    residual : array
        Broadcasts to `x`. The sum has the dtype that the two promote to.
    weight, bias : array, optional
        Floats with the sizes of the normalised axes, in the order of the axes in `x`.
    axis : int or tuple of int
        The axes to normalise over, and only those.
    eps : float
        Added to the variance.
    weight_offset : float
        Added to `weight`, if there is one.
    dtype : dtype, optional
        Of the normalised result. By default that of `x`.
    out : pair of arrays, optional
        Receives the result. ``out=(x, residual)`` works in place.

    Returns
    -------
    NormedSum
        ``(normed, sum)``, where `normed` is `layer_norm` of `sum`, bit for bit.

    Examples
    --------
    >>> ck.add_layer_norm(np.array([0.0, 2.0]), np.array([1.0, 1.0]), eps=0)
    NormedSum(normed=array([-1.,  1.]), sum=array([1., 3.]))
    """
    operands = (x, residual, weight, bias, eps, weight_offset)
    return _new_pair(NormedSum, call(_ADD_LAYER_NORM, operands, out, _options(axis, dtype)))


def add_rms_norm(
    x: Array,
    residual: Array,
    /,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    dtype: Any = None,
    out: tuple[Array, Array] | None = None,
) -> NormedSum:
    """Compute ``x + residual`` and its `rms_norm`, in one pass over memory.

    Parameters
    ----------
    x : array
        The input.
    residual : array
        Broadcasts to `x`. The sum has the dtype that the two promote to.
    weight, bias : array, optional
        Floats with the sizes of the normalised axes, in the order of the axes in `x`.
    axis : int or tuple of int
        The axes to normalise over, and only those.
    eps : float
        Added to the mean square.
    weight_offset : float
        Added to `weight`, if there is one.
    dtype : dtype, optional
        Of the normalised result. By default that of `x`.
    out : pair of arrays, optional
        Receives the result. ``out=(x, residual)`` works in place.

    Returns
    -------
    NormedSum
        ``(normed, sum)``, where `normed` is `rms_norm` of `sum`, bit for bit.

    Examples
    --------
    >>> ck.add_rms_norm(np.array([3.0, -5.0]), np.array([1.0, 1.0]), eps=0)
    NormedSum(normed=array([ 1., -1.]), sum=array([ 4., -4.]))
    """
    operands = (x, residual, weight, bias, eps, weight_offset)
    return _new_pair(NormedSum, call(_ADD_RMS_NORM, operands, out, _options(axis, dtype)))
