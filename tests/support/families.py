"""One call from each family of kernels, for tests of what is common to all of them."""

import numpy as np

import cukern as ck

# Each takes a float16 matrix, and a vector of ids of its rows.
FAMILIES = {
    "norm": lambda x, ids: ck.layer_norm(x),
    "embedding": lambda x, ids: ck.embedding_rms_norm(x, ids),
    "activation": lambda x, ids: ck.gelu(x),
    "pad": lambda x, ids: ck.pad(x, ((0, 0), (3, 2)), "reflect"),
    "search": lambda x, ids: ck.argwhere(x),
    "count": lambda x, ids: ck.count_nonzero(x, axis=-1),
    "bitwise": lambda x, ids: ck.invert(x.view(np.int16)),
}


def sample(rng, height, width=256):
    """The arguments of a call, on the host. About half of the matrix is zero."""
    x = np.maximum(rng.normal(size=(height, width)), 0).astype(np.float16)
    return x, rng.permutation(height)
