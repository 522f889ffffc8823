"""Errors in units in the last place."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

FLUSHED = 1e-35  # What a float32 or bfloat16 result may lose, because CuPy flushes subnormals.


def underflow(dtype):
    """The absolute error that the documentation allows a result, beside its ulps."""
    return FLUSHED if np.dtype(dtype).name in ("float32", "bfloat16") else 0.0


def ulp(magnitude, dtype):
    """The spacing of `dtype` at a float64 or long double `magnitude`."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(magnitude), float(info.smallest_normal)))
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def assert_within_ulps(actual, exact, ulps, scale=None, slack=0.0):
    """`actual` is within `ulps` at `scale` (by default each exact value's own), plus `slack`.

    Where the exact value is NaN, or rounds to an infinity, `actual` must be just that.
    """
    assert actual.shape == exact.shape
    with np.errstate(all="ignore"):
        wide = actual.astype(np.float64)
        unit = ulp(exact if scale is None else scale, actual.dtype)
        error = np.abs(wide - exact)
        same = wide == exact.astype(np.float64).astype(actual.dtype).astype(np.float64)
        good = same | (error <= ulps * unit + slack) | (np.isnan(wide) & np.isnan(exact))
        if not good.all():
            excess = np.where(good, 0, np.nan_to_num(error / unit, nan=np.inf))
            worst = tuple(map(int, np.unravel_index(np.argmax(excess), excess.shape)))
            raise AssertionError(
                f"{np.count_nonzero(~good)} of {good.size} are beyond {ulps} ulp; at {worst}, "
                f"{wide[worst]!r} is {excess[worst]:.3g} ulp from {exact[worst]!r}"
            )


def assert_identical(actual, expected):
    """The two have one dtype and shape, and the same bits."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("the values are equal, but differ in the sign of a zero or in a NaN")


class Expected(NamedTuple):
    """A result's values: exact ones with the tolerance of a `dtype`, or else the very bits."""

    values: np.ndarray
    dtype: np.dtype = None
    ulps: int = 0
    scale: np.ndarray = None
    slack: np.ndarray = 0.0

    def zeros(self):
        return np.zeros(np.shape(self.values), self.dtype or self.values.dtype)

    def assert_met_by(self, actual):
        if self.dtype is None:
            assert_identical(actual, self.values)
        else:
            assert actual.dtype == self.dtype
            assert_within_ulps(actual, np.asarray(self.values), self.ulps, self.scale, self.slack)
