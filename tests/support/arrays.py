"""Host arrays of chosen values and layouts. `device.put` keeps both."""

import ml_dtypes
import numpy as np

bfloat16 = ml_dtypes.bfloat16

FLOATS = tuple(map(np.dtype, (np.float16, bfloat16, np.float32, np.float64)))
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
BITS = (np.dtype(bool), *INTEGERS)
NUMBERS = (*BITS, *FLOATS, np.dtype(np.complex64), np.dtype(np.complex128))


def random(rng, shape, dtype):
    """Normal floats, or integers from the whole of their range."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        values = rng.random(shape) < 0.5
    elif dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    elif dtype.kind == "c":
        values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    else:
        values = rng.normal(size=shape)
    return np.asarray(values).astype(dtype)


def special_values(dtype):
    """The values of `dtype` at which code tends to go wrong."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, info.bits - 1, info.bits, info.bits + 1, info.max, info.min, -1]
        return np.array([value for value in values if value >= info.min], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 1, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    values = np.array([sign * float(size) for size in sizes for sign in (1, -1)])
    if dtype.kind != "c":
        return values.astype(dtype)
    pairs = np.stack(np.meshgrid(values, [0.0, -0.0]), -1).reshape(-1, 2)
    return np.concatenate([pairs, pairs[:, ::-1]]).astype(info.dtype).view(dtype).ravel()


def laid_out(values, *, order=None, steps=None, gap=0, offset=0):
    """A copy of `values` in a layout, with poison between its elements.

    `order` lists the axes from outermost to innermost, and `steps` has each axis's step. `gap`
    elements follow each innermost run, and `offset` come before the first.
    """
    values = np.asarray(values)
    order = list(range(values.ndim) if order is None else order)
    steps = [1] * values.ndim if steps is None else steps
    extents = [values.shape[axis] * abs(steps[axis]) for axis in order]
    room = [*extents[:-1], extents[-1] + gap] if extents else []
    memory = np.full((offset + int(np.prod(room))) * values.itemsize, 0xFF, np.uint8)
    array = memory.view(values.dtype)[offset:].reshape(room)[(*map(slice, extents), ...)]
    array = array.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
    array[...] = values
    return array


def shifted(values):
    return laid_out(values, offset=1)


def sliced(values):
    return laid_out(values, gap=3, offset=1)


def stepped(values):
    return laid_out(values, steps=[2] * values.ndim)


def flipped(values):
    return laid_out(values, steps=[-1] * values.ndim)


def transposed(values):
    return laid_out(values, order=range(values.ndim)[::-1])


LAYOUTS = (shifted, sliced, stepped, flipped, transposed)


def name_of(parameter):
    """A test's id for a dtype or a function."""
    return getattr(parameter, "__name__", None) or str(parameter)
