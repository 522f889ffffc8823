"""The table of operations. A row puts its function under test_properties.py and test_contract.py.

An activation's row also puts it under the accuracy tests of test_activations.py.
"""

from math import inf

import numpy as np

from tests.support import definitions
from tests.support.definitions import sigmoid, softplus
from tests.support.kinds import (
    Activation,
    AddNorm,
    Bitwise,
    Count,
    Embedding,
    Gated,
    Norm,
    Pad,
    PiecewiseLinear,
    Quantise,
    Search,
)

RECTIFIER, UNBOUNDED = (0, inf), (-inf, inf)

# A name, a formula, and the limits at -inf and inf: one pair, or a pair for each set of parameters.
ACTIVATIONS = [
    PiecewiseLinear("relu", lambda x: np.maximum(x, 0), RECTIFIER),
    PiecewiseLinear("relu6", lambda x: np.clip(x, 0, 6), (0, 6)),
    PiecewiseLinear(
        "leaky_relu",
        lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
        {(0.01,): UNBOUNDED, (-3.0,): (inf, inf), (0.0,): RECTIFIER},
    ),
    PiecewiseLinear(
        "threshold",
        lambda x, threshold, value: np.where(x <= threshold, value, x),
        {(0.5, 7.0): (7, inf), (0.0, -2.0): (-2, inf)},
    ),
    PiecewiseLinear(
        "hardtanh",
        lambda x, min_val=-1, max_val=1: np.clip(x, min_val, max_val),
        {(): (-1, 1), (0.0, inf): RECTIFIER, (2.0, 2.0): (2, 2)},
    ),
    PiecewiseLinear(
        "hardshrink",
        lambda x, lambd=0.5: np.where(abs(x) <= lambd, 0, x),
        dict.fromkeys([(), (0.0,), (1e-40,), (-1.0,)], UNBOUNDED),
    ),
    PiecewiseLinear(
        "softshrink",
        lambda x, lambd=0.5: x - np.clip(x, -lambd, lambd),
        dict.fromkeys([(), (0.0,), (1e-40,), (0.1,)], UNBOUNDED),
    ),
    Activation("hard_sigmoid", lambda x: np.clip(x + 3, 0, 6) / 6, (0, 1)),
    Activation("hard_swish", lambda x: x * np.clip(x + 3, 0, 6) / 6, RECTIFIER),
    Activation("softsign", lambda x: x / (1 + abs(x)), (-1, 1)),
    Activation("sigmoid", sigmoid, (0, 1)),
    SILU := Activation("silu", lambda x: x * sigmoid(x), RECTIFIER),
    Activation("softplus", softplus, {(): RECTIFIER, (1e-20,): RECTIFIER, (-2.7,): (-inf, 0)}),
    Activation("log_sigmoid", lambda x: -softplus(-x), (-inf, 0)),
    Activation("mish", definitions.mish, RECTIFIER),
    Activation(
        "elu", definitions.elu, {(): (-1, inf), (-0.3,): (0.3, inf), (32768.0,): (-32768, inf)}
    ),
    Activation(
        "celu", definitions.celu, {(): (-1, inf), (1e30,): (-1e30, inf), (-0.03,): UNBOUNDED}
    ),
    Activation("selu", definitions.selu, (-1.7580993408473768, inf)),
    Activation("tanhshrink", definitions.tanhshrink, UNBOUNDED),
    GELU := Activation("gelu", definitions.gelu, {(): RECTIFIER, ("tanh",): RECTIFIER}),
]
GATED = [Gated("swiglu", SILU), Gated("geglu", GELU)]
BITWISE = [
    *map(Bitwise, ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]),
    *map(Bitwise, ["invert", "bitwise_count"]),
]
FAMILIES = [
    ACTIVATIONS,
    GATED,
    BITWISE,
    [Norm("layer_norm"), Norm("rms_norm"), AddNorm("add_layer_norm"), AddNorm("add_rms_norm")],
    [Embedding("embedding_layer_norm"), Embedding("embedding_rms_norm")],
    [Pad("pad")],
    [Search("nonzero"), Search("argwhere"), Search("flatnonzero")],
    [Count("count_nonzero")],
    [Quantise("quantize_rows")],
]
OPERATIONS = [operation for family in FAMILIES for operation in family]
