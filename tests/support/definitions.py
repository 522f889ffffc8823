"""The activations as formulas, for finite arrays of float64, long double or mpmath's numbers."""

import math

import mpmath
import numpy as np


def _elementary(in_numpy, in_mpmath):
    return lambda x: (np.frompyfunc(in_mpmath, 1, 1) if x.dtype == object else in_numpy)(x)


exp = _elementary(np.exp, mpmath.exp)
expm1 = _elementary(np.expm1, mpmath.expm1)
log1p = _elementary(np.log1p, mpmath.log1p)
tanh = _elementary(np.tanh, mpmath.tanh)
erfc = _elementary(np.vectorize(math.erfc, otypes=[float]), mpmath.erfc)


def _constant(x, digits):
    return mpmath.mpf(digits) if x.dtype == object else x.dtype.type(digits)


def _tamed(x):
    """No float can tell the exponentials beyond this apart, and mpmath is slow there."""
    return np.clip(x, -2000, 2000)


def sigmoid(x):
    return 1 / (1 + exp(-_tamed(x)))


def softplus(x, beta=1):
    return np.where(beta * x > 0, x, 0) + log1p(exp(-abs(_tamed(beta * x)))) / beta


def mish(x):
    return x * tanh(_tamed(softplus(x)))


def celu(x, alpha=1):
    return np.where(x > 0, x, alpha * expm1(_tamed(x / alpha)))


def elu(x, alpha=1):
    return np.where(x > 0, x, expm1(_tamed(x)) * alpha)


def selu(x):
    return elu(x, _constant(x, "1.673263242354377284817")) * _constant(x, "1.050700987355480493419")


def gelu(x, approximate="none"):
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel.
        cubic = x + x * x * x * _constant(x, "0.044715")
        return x * sigmoid(2 * cubic * _constant(x, "0.7978845608028653558799"))
    return x * erfc(-_tamed(x) * _constant(x, "0.7071067811865475244008")) / 2


def tanhshrink(x):
    """Near 0, tanh(x) is x / (1 + tail) by Lambert's continued fraction, and nothing cancels."""
    square, tail = np.clip(x, -1, 1) ** 2, 0
    for odd in range(25, 1, -2):
        tail = square / (odd + tail)
    return np.where(abs(x) < 1, x * tail / (1 + tail), x - tanh(_tamed(x)))
