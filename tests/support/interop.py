"""A call of each family, to be repeated on every kind of array.

The families' own tests check the values. Here the same kernels must give the same bits.
"""

import ml_dtypes
import numpy as np

import cukern as ck

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(2, 6, 32)).astype(np.float32)
WEIGHT, BIAS = _rng.normal(size=(2, 32)).astype(np.float32)
BITS = _rng.integers(0, 256, (6, 32), np.uint8)
MASK = BITS < 64
IDS = np.array([5, 0, 3, 3], np.int32)

# Each is a function of arrays, and its NumPy arguments. None waits for the GPU.
CALLS = {
    "gelu": (ck.gelu, X),
    "leaky_relu": (lambda x: ck.leaky_relu(x, 0.25), X),
    "swiglu": (lambda x, gate: ck.swiglu(x, gate=gate), X.astype(BFLOAT16), Y.astype(BFLOAT16)),
    "bitwise_xor": (ck.bitwise_xor, BITS, BITS[0]),
    "layer_norm": (ck.layer_norm, X, WEIGHT, BIAS),
    "add_rms_norm": (ck.add_rms_norm, X.astype(BFLOAT16), Y, WEIGHT),
    "embedding": (lambda table, ids: ck.embedding_rms_norm(table, ids, mode="fill"), X, IDS),
    "pad": (lambda x: ck.pad(x, ((1, 0), (2, 3)), "reflect"), X),
    "nonzero": (lambda x: ck.nonzero(x, size=60, dtype=np.int32), MASK),
    "count_nonzero": (lambda x: ck.count_nonzero(x, axis=1), MASK),
}

WAITING_CALLS = {
    "argwhere": (lambda x: ck.argwhere(x, dtype=np.int32), MASK),
    "embedding_raise": (ck.embedding_rms_norm, X, IDS),
}
# What would keep each from waiting.
OPTION_TO_USE = {"argwhere": "size=", "embedding_raise": 'mode="fill"'}
ALL_CALLS = CALLS | WAITING_CALLS


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()
