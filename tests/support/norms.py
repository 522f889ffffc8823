"""The norms in higher precision, and the accuracy that cukern promises for them."""

import numpy as np

from tests.support.accuracy import Expected, underflow


def _wide(array):
    return array if array.dtype == np.longdouble else array.astype(np.float64)


def _exact_norm(name, x, weight=None, bias=None, *, axis=-1, eps=None, weight_offset=0.0):
    """The norm that the function `name` takes, in the precision of `x`, and the largest term or sum
    in each row of it.
    """
    centred = "layer" in name
    axes = np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    along = [extent if i in axes else 1 for i, extent in enumerate(x.shape)]
    eps = (1e-5 if centred else 1e-6) if eps is None else eps

    def mean(terms):
        return terms.sum(axes, keepdims=True) / np.prod(along)

    with np.errstate(all="ignore"):
        if centred:
            x = x - mean(x)
            x = x - mean(x)  # Removes the rounding error of a mean that dwarfs the spread.
        scaled = x / np.sqrt(mean(x * x) + eps)
        if weight is not None:
            scaled = scaled * (_wide(weight).reshape(along) + x.dtype.type(weight_offset))
        shift = 0 if bias is None else _wide(bias).reshape(along)
        terms = np.fmax(np.fmax(np.abs(scaled), np.abs(shift)), np.abs(scaled + shift))
        return scaled + shift, terms.max(axes, keepdims=True, initial=0)


def expected_norm(dtype, name, x, *parameters, **options):
    real = np.longdouble if max(dtype.itemsize, x.itemsize) >= 8 else np.float64
    exact, scale = _exact_norm(name, _wide(x).astype(real), *parameters, **options)
    # A subnormal mean is rounded, or flushed, before 1 / sqrt(eps) magnifies it.
    slack = 1e-320 if dtype == np.float64 else underflow(dtype)
    return Expected(exact, dtype, 1 if dtype.itemsize == 2 else 8, scale, slack)


def assert_is_norm(actual, name, x, *parameters, **options):
    expected_norm(actual.dtype, name, x, *parameters, **options).assert_met_by(actual)


def gathered_sum(tables, indices):
    """The sum of the tables' rows, which is NaN where an id is outside its table."""
    total = np.longdouble(0)
    for table, ids in zip(tables, indices):
        rows = np.concatenate([_wide(table), np.full((1, table.shape[1]), np.nan)])
        total = total + rows[np.where((ids >= 0) & (ids < len(table)), ids.astype(np.int64), -1)]
    return total
