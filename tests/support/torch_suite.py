"""Runs cukern on the reference inputs of PyTorch's `op_db`, with PyTorch in float64 as the judge.

Importing `op_db` freezes PyTorch's flags and loads a hypothesis profile, so it needs a process.
"""

import json
from collections import Counter
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db

import cukern as ck
from cukern._arrays.numpy import simulates
from tests.support.operations import ACTIVATIONS


class Excluded(Exception):
    """A sample that is outside cukern's contract, and why."""


def activation(name, x, *args, threshold=None, **options):
    if name == "threshold" and not args:
        options["threshold"] = threshold
    return getattr(ck, name)(x, *args, **options)


def norm(function, x, shape, weight=None, bias=None, eps=None):
    defaults = {ck.layer_norm: 1e-5, ck.rms_norm: torch.finfo(torch.float64).eps}
    eps = defaults[function] if eps is None else eps
    if eps < 0:
        raise Excluded("a negative eps is refused")
    return function(x, weight, bias, axis=tuple(range(-len(shape), 0)), eps=eps)


def pad(x, widths, mode="constant", value=0):
    if min(widths, default=0) < 0:
        raise Excluded("pad does not crop, as numpy.pad does not")
    pairs = {-1 - axis: pair for axis, pair in enumerate(zip(widths[::2], widths[1::2]))}
    if mode == "constant":
        return ck.pad(x, pairs, constant_values=value)
    return ck.pad(x, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def nonzero(x, as_tuple=False):
    if as_tuple and x.ndim == 0:
        raise Excluded("nonzero refuses a 0-d array, as NumPy's does")
    return ck.nonzero(x) if as_tuple else ck.argwhere(x)


def count_nonzero(x, dim=None):
    if x.ndim == 0 and dim not in (None, ()):
        raise Excluded("a 0-d array has no axis 0, as in NumPy")
    return ck.count_nonzero(x, None if dim == () else dim)


def _their_name(name):
    name = name.replace("hard_", "hard").replace("log_", "log")
    return name if name == "sigmoid" else f"nn.functional.{name}"


# By the names of PyTorch's operations.
SUITES = {
    "activations": {_their_name(row.name): partial(activation, row.name) for row in ACTIVATIONS},
    "bitwise": {
        f"bitwise_{name}": getattr(ck, f"bitwise_{name}", ck.invert)
        for name in ("not", "and", "or", "xor", "left_shift", "right_shift")
    },
    "norms": {
        "native_layer_norm": partial(norm, ck.layer_norm),
        "nn.functional.layer_norm": partial(norm, ck.layer_norm),
        "nn.functional.rms_norm": partial(norm, ck.rms_norm),
    },
    "padding": {
        f"nn.functional.pad.{mode}": pad
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "search": {
        "nonzero": nonzero,
        "nonzero_static": ck.argwhere,
        "argwhere": ck.argwhere,
        "count_nonzero": count_nonzero,
    },
}


def widened(value):
    if not torch.is_tensor(value):
        return value
    return value.cpu().double() if value.is_floating_point() else value.cpu()


def check(suite, operation, function, sample):
    actual = function(sample.input, *sample.args, **sample.kwargs)

    # cukern's softplus has no threshold, and past this one PyTorch's shortcut loses nothing.
    options = sample.kwargs | ({"threshold": 40} if operation.name.endswith("softplus") else {})
    expected = operation.op(*map(widened, (sample.input, *sample.args)), **options)
    if operation.name == "native_layer_norm":
        expected = expected[0]
    if torch.is_tensor(expected) and expected.is_floating_point():
        expected = expected.float()
    if suite == "activations":  # PyTorch has NaN for some limits, such as that of gelu(inf).
        expected = torch.where(sample.input.isfinite().cpu(), expected, actual.cpu())
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


def run(suite):
    """Prints how many samples each operation passed, and how many each reason excluded."""
    torch.set_num_threads(1)
    counts, dtype = Counter(), torch.int32 if suite == "bitwise" else torch.float32
    for operation in op_db:
        if function := SUITES[suite].get(operation.full_name):
            for sample in operation.reference_inputs("cpu" if simulates() else "cuda", dtype):
                try:
                    check(suite, operation, function, sample)
                    counts[operation.full_name] += 1
                except Excluded as reason:
                    counts[f"excluded: {reason}"] += 1
                except Exception as error:
                    error.add_note(f"in {operation.full_name}, on {sample.summary()}")
                    raise
    print(json.dumps(counts))
