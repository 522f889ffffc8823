"""CUDA kernels at the GPU's memory limit, behind a NumPy-style API."""

from cukern.bitwise import (
    bitwise_and,
    bitwise_count,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    invert,
    left_shift,
    right_shift,
)
from cukern.embeddings import embedding_layer_norm, embedding_rms_norm
from cukern.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from cukern.padding import pad
from cukern.search import argwhere, count_nonzero, flatnonzero, nonzero

__version__ = "0.1.0"

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "argwhere",
    "bitwise_and",
    "bitwise_count",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "count_nonzero",
    "embedding_layer_norm",
    "embedding_rms_norm",
    "flatnonzero",
    "invert",
    "layer_norm",
    "left_shift",
    "nonzero",
    "pad",
    "right_shift",
    "rms_norm",
]
