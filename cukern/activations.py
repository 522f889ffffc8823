"""Activation functions, with PyTorch's definitions and defaults."""

from collections.abc import Callable, Sequence
from math import fabs, isnan
from typing import Any, Literal

import numpy as np

from cukern._dispatch import call
from cukern._plan import Array, Check, Operation, Options
from cukern._program.expression import Scalar, Value, apply, as_floats, check, parameter
from cukern._skeletons.map import plan_elementwise

Approximation = Literal["none", "tanh"]


def _ordered(scalars: Sequence[Scalar]) -> Check:
    return check(scalars, lambda low, high: float(low) <= float(high), "min_val <= max_val")


def _comparable(scalars: Sequence[Scalar]) -> Check:
    return check(scalars[:1], lambda bound: not isnan(bound), "a number")


def _not_negative(scalars: Sequence[Scalar]) -> Check:
    return check(scalars, lambda bound: bound >= 0, "0 or more")


def _finite(scalars: Sequence[Scalar]) -> Check:
    dtype = scalars[0].dtype
    most = float(np.finfo(dtype.numpy).max)
    return check(scalars, lambda factor: fabs(factor) <= most, f"a finite {dtype}")


def _invertible(scalars: Sequence[Scalar]) -> Check:
    """Neither the number nor its reciprocal may be flushed to zero."""
    least = float(np.finfo(scalars[0].dtype.numpy).smallest_normal)
    most = 1 / least
    expected = f"a magnitude from {least:.2g} to {most:.2g}"
    return check(scalars, lambda divisor: least <= fabs(divisor) <= most, expected)


def _activation(
    name: str, *parameters: str, rule: Callable[[Sequence[Scalar]], Check] | None = None
) -> Operation:
    """The operation of the functor `name`. `rule` makes the check of its parameters."""

    def express(x: Value, *given: Value) -> Value:
        (x,) = as_floats(x=x)
        scalars = [parameter(value, each, x.dtype) for value, each in zip(given, parameters)]
        return apply("activations", name, x, *scalars, checks=(rule(scalars),) if rule else ())

    return Operation(name, ("x", *parameters), plan_elementwise, express)


def _gelu_options(approximate: Any) -> Options:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    return (approximate,)


def _express_gelu(x: Value, approximate: Approximation) -> Value:
    return apply("activations", "gelu" if approximate == "none" else "gelu_tanh", *as_floats(x=x))


def _gated(name: str, activation: Operation) -> Operation:
    """`x * activation(gate)`, rounded once."""

    def express(x: Value, gate: Value, *options: Any) -> Value:
        assert activation.express is not None
        x, gate = as_floats(x=x, gate=gate)
        return apply("arithmetic", "multiply", x, activation.express(gate, *options))

    return Operation(name, ("x", "gate"), plan_elementwise, express)


_RELU = _activation("relu")
_RELU6 = _activation("relu6")
_LEAKY_RELU = _activation("leaky_relu", "negative_slope", rule=_finite)
_THRESHOLD = _activation("threshold", "threshold", "value", rule=_comparable)
_HARDTANH = _activation("hardtanh", "min_val", "max_val", rule=_ordered)
_HARDSHRINK = _activation("hardshrink", "lambd", rule=_comparable)
_SOFTSHRINK = _activation("softshrink", "lambd", rule=_not_negative)
_HARD_SIGMOID = _activation("hard_sigmoid")
_HARD_SWISH = _activation("hard_swish")
_SOFTSIGN = _activation("softsign")
_SIGMOID = _activation("sigmoid")
_SILU = _activation("silu")
_SOFTPLUS = _activation("softplus", "beta", rule=_invertible)
_LOG_SIGMOID = _activation("log_sigmoid")
_MISH = _activation("mish")
_ELU = _activation("elu", "alpha", rule=_finite)
_CELU = _activation("celu", "alpha", rule=_invertible)
_SELU = _activation("selu")
_TANHSHRINK = _activation("tanhshrink")
_GELU = Operation("gelu", ("x",), plan_elementwise, _express_gelu)
_SWIGLU = _gated("swiglu", _SILU)
_GEGLU = _gated("geglu", _GELU)


def relu(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``max(x, 0)``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.relu(np.array([-1.0, 2.0]))
    array([0., 2.])
    """
    return call(_RELU, (x,), out)


def relu6(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``clip(x, 0, 6)``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.relu6(np.array([-1.0, 2.0, 7.0]))
    array([0., 2., 6.])
    """
    return call(_RELU6, (x,), out)


def leaky_relu(x: Array, /, negative_slope: float = 0.01, *, out: Array | None = None) -> Array:
    """Compute ``x if x > 0 else negative_slope * x``.

    Parameters
    ----------
    x : array
        Real numbers.
    negative_slope : float
        Any finite number.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.leaky_relu(np.array([-1.0, 2.0]))
    array([-0.01,  2.  ])
    """
    return call(_LEAKY_RELU, (x, negative_slope), out)


def threshold(x: Array, /, threshold: float, value: float, *, out: Array | None = None) -> Array:
    """Compute ``value if x <= threshold else x``.

    Parameters
    ----------
    x : array
        Real numbers.
    threshold : float
        Any number but NaN.
    value : float
        Any number.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.threshold(np.array([0.5, 2.0]), 1.0, -9.0)
    array([-9.,  2.])
    """
    return call(_THRESHOLD, (x, threshold, value), out)


def hardtanh(
    x: Array, /, min_val: float = -1.0, max_val: float = 1.0, *, out: Array | None = None
) -> Array:
    """Compute ``clip(x, min_val, max_val)``.

    Parameters
    ----------
    x : array
        Real numbers.
    min_val : float
        The least result.
    max_val : float
        The greatest result, no less than `min_val`.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.hardtanh(np.array([-3.0, 0.5, 3.0]))
    array([-1. ,  0.5,  1. ])
    """
    return call(_HARDTANH, (x, min_val, max_val), out)


def hardshrink(x: Array, /, lambd: float = 0.5, *, out: Array | None = None) -> Array:
    """Compute ``0 if abs(x) <= lambd else x``.

    Parameters
    ----------
    x : array
        Real numbers.
    lambd : float
        Any number but NaN.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.hardshrink(np.array([-2.0, 0.25, 2.0]))
    array([-2.,  0.,  2.])
    """
    return call(_HARDSHRINK, (x, lambd), out)


def softshrink(x: Array, /, lambd: float = 0.5, *, out: Array | None = None) -> Array:
    """Move `x` towards zero by `lambd`, and no further than zero.

    Parameters
    ----------
    x : array
        Real numbers.
    lambd : float
        0 or more.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.softshrink(np.array([-2.0, 0.25, 2.0]))
    array([-1.5,  0. ,  1.5])
    """
    return call(_SOFTSHRINK, (x, lambd), out)


def hard_sigmoid(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``relu6(x + 3) / 6``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.hard_sigmoid(np.array([-4.0, 0.0, 4.0]))
    array([0. , 0.5, 1. ])
    """
    return call(_HARD_SIGMOID, (x,), out)


def hard_swish(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``x * hard_sigmoid(x)``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.hard_swish(np.array([1.5, 4.0]))
    array([1.125, 4.   ])
    """
    return call(_HARD_SWISH, (x,), out)


def softsign(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``x / (1 + abs(x))``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.softsign(np.array([-1.0, 3.0, np.inf]))
    array([-0.5 ,  0.75,  1.  ])
    """
    return call(_SOFTSIGN, (x,), out)


def sigmoid(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``1 / (1 + exp(-x))``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.sigmoid(np.array([0.0, 2.0]))
    array([0.5       , 0.88079708])
    """
    return call(_SIGMOID, (x,), out)


def silu(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``x * sigmoid(x)``, also known as swish.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.silu(np.array([-1.0, 2.0]))
    array([-0.26894142,  1.76159416])
    """
    return call(_SILU, (x,), out)


def softplus(x: Array, /, beta: float = 1.0, *, out: Array | None = None) -> Array:
    """Compute ``log(1 + exp(beta * x)) / beta``, with no switch to `x` past a threshold.

    Parameters
    ----------
    x : array
        Real numbers.
    beta : float
        Finite and not zero.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.softplus(np.array([0.0, 2.0]))
    array([0.69314718, 2.12692801])
    """
    return call(_SOFTPLUS, (x, beta), out)


def log_sigmoid(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``log(sigmoid(x))``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.log_sigmoid(np.array([0.0, 2.0]))
    array([-0.69314718, -0.12692801])
    """
    return call(_LOG_SIGMOID, (x,), out)


def mish(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``x * tanh(softplus(x))``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.mish(np.array([-1.0, 2.0]))
    array([-0.30340146,  1.94395896])
    """
    return call(_MISH, (x,), out)


def elu(x: Array, /, alpha: float = 1.0, *, out: Array | None = None) -> Array:
    """Compute ``x if x > 0 else alpha * (exp(x) - 1)``.

    Parameters
    ----------
    x : array
        Real numbers.
    alpha : float
        Any finite number.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.elu(np.array([-1.0, 2.0]))
    array([-0.63212056,  2.        ])
    """
    return call(_ELU, (x, alpha), out)


def celu(x: Array, /, alpha: float = 1.0, *, out: Array | None = None) -> Array:
    """Compute ``x if x > 0 else alpha * (exp(x / alpha) - 1)``.

    Parameters
    ----------
    x : array
        Real numbers.
    alpha : float
        Finite and not zero.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.celu(np.array([-1.0, 2.0]))
    array([-0.63212056,  2.        ])
    """
    return call(_CELU, (x, alpha), out)


def selu(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``1.0507... * elu(x, alpha=1.6732...)``, the self-normalising unit.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.selu(np.array([-1.0, 2.0]))
    array([-1.11133074,  2.10140197])
    """
    return call(_SELU, (x,), out)


def tanhshrink(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``x - tanh(x)``.

    Parameters
    ----------
    x : array
        Real numbers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.tanhshrink(np.array([-1.0, 2.0]))
    array([-0.23840584,  1.03597242])
    """
    return call(_TANHSHRINK, (x,), out)


def gelu(x: Array, /, approximate: Approximation = "none", *, out: Array | None = None) -> Array:
    """Compute ``x * Phi(x)``, where ``Phi`` is the standard normal distribution function.

    Parameters
    ----------
    x : array
        Real numbers.
    approximate : {"none", "tanh"}
        "tanh" takes ``Phi(x)`` as ``(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2``.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.gelu(np.array([-1.0, 2.0]))
    array([-0.15865525,  1.95449974])
    """
    return call(_GELU, (x,), out, _gelu_options(approximate))


def swiglu(x: Array, /, *, gate: Array, out: Array | None = None) -> Array:
    """Compute ``x * silu(gate)``.

    Parameters
    ----------
    x, gate : array
        Real numbers. They broadcast together and promote as in NumPy.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.swiglu(np.array([3.0, 3.0]), gate=np.array([-1.0, 2.0]))
    array([-0.80682426,  5.28478247])
    """
    return call(_SWIGLU, (x, gate), out)


def geglu(
    x: Array, /, *, gate: Array, approximate: Approximation = "none", out: Array | None = None
) -> Array:
    """Compute ``x * gelu(gate)``.

    Parameters
    ----------
    x, gate : array
        Real numbers. They broadcast together and promote as in NumPy.
    approximate : {"none", "tanh"}
        As in `gelu`.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.geglu(np.array([3.0, 3.0]), gate=np.array([-1.0, 2.0]))
    array([-0.47596576,  5.86349921])
    """
    return call(_GEGLU, (x, gate), out, _gelu_options(approximate))
