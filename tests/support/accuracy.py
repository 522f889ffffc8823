"""Errors in units in the last place."""

import ml_dtypes
import numpy as np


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
