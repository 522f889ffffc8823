"""Run a kernel of each family, check its result against NumPy, and time it."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

import cukern as ck
from cukern._plan import Array
from cukern._runtime import install

_CHECKED_ROWS = 256


class _Machine(NamedTuple):
    title: str
    shape: tuple[int, int]
    calls: int  # In each timed round.
    put: Callable[[Array], Array] = np.asarray
    get: Callable[[Array], Array] = np.asarray
    synchronize: Callable[[], None] = lambda: None


class _Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: tuple[Array, ...]
    expected: Array
    rows: Any = ...  # The part of the first result that `expected` stands for.


def _machine() -> _Machine:
    if cause := install.why_simulated():
        os.environ["CUKERN_SIMULATE"] = "1"  # The title says it instead of a warning.
        title = f"the CPU simulator, because {cause}.\nThese times say nothing about a GPU's"
        return _Machine(title, (64, 512), 1)
    cupy = import_module("cupy")
    device = cupy.cuda.Device()
    name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
    return _Machine(name, (32768, 4096), 20, cupy.asarray, cupy.asnumpy, device.synchronize)


def _rms_norm(x: Array) -> Array:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def _layer_norm(x: Array) -> Array:
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)


def _cases(height: int, width: int) -> Iterator[_Case]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((height, width), np.float32).astype(np.float16)
    y, weight = np.roll(x, 1, axis=0), x[0].copy()
    rows = np.linspace(0, height - 1, min(height, _CHECKED_ROWS), dtype=int)
    a, b, w = [array.astype(np.float64) for array in (x[rows], y[rows], weight)]

    yield _Case("layer_norm", ck.layer_norm, (x, weight), _layer_norm(a) * w, rows)
    total = (x[rows] + y[rows]).astype(np.float64)
    yield _Case("add_rms_norm", ck.add_rms_norm, (x, y, weight), _rms_norm(total) * w, rows)

    positions = x[:32]
    ids, places = rng.permutation(height), np.arange(height) % len(positions)
    yield _Case(
        "embedding_layer_norm",
        lambda *arrays: ck.embedding_layer_norm(arrays[:2], arrays[2:]),
        (x, positions, ids, places),
        _layer_norm(x[ids[rows]].astype(np.float64) + positions[places[rows]]),
        rows,
    )

    yield _Case("mish", ck.mish, (x,), a * np.tanh(np.logaddexp(0, a)), rows)
    swiglu = a * b / (1 + np.exp(-b))
    yield _Case("swiglu", lambda x, gate: ck.swiglu(x, gate=gate), (x, y), swiglu, rows)

    fused = ck.fuse(lambda x, gate: ck.rms_norm(x) * ck.sigmoid(gate))
    yield _Case("fuse: a gated norm", fused, (x, y), _rms_norm(a) / (1 + np.exp(-b)), rows)

    margins = ((0, 0), (200, 200))
    padded = np.pad(x[rows], margins, "reflect")
    yield _Case("pad", lambda x: ck.pad(x, margins, "reflect"), (x,), padded, rows)

    left, right = x.view(np.uint8), y.view(np.uint8)
    mask = left == right  # About one in a hundred.
    yield _Case("argwhere", ck.argwhere, (mask,), np.argwhere(mask))
    yield _Case("count_nonzero", ck.count_nonzero, (mask,), np.array(np.count_nonzero(mask)))
    yield _Case("bitwise_xor", ck.bitwise_xor, (left, right), left[rows] ^ right[rows], rows)


def _matches(actual: Array, expected: Array) -> bool:
    if expected.dtype != np.float64:
        return np.array_equal(actual, expected)
    # An ulp of float16 is at most 2^-10 of the value.
    return actual.shape == expected.shape and np.allclose(actual, expected, 2**-10, 1e-5)


def _measure(case: _Case, machine: _Machine) -> tuple[bool, float, int]:
    """Whether the result is right, the seconds that a call takes, and the bytes that it moves."""
    inputs = [machine.put(array) for array in case.inputs]
    returned = case.function(*inputs)
    results = returned if isinstance(returned, tuple) else (returned,)
    right = _matches(machine.get(results[0])[case.rows], case.expected)

    def timed_round() -> float:
        start = perf_counter()
        for _ in range(machine.calls):
            case.function(*inputs)
        machine.synchronize()
        return (perf_counter() - start) / machine.calls

    seconds = median([timed_round() for _ in range(5)])
    return right, seconds, sum(array.nbytes for array in (*inputs, *results))


def _demonstrate() -> list[str]:
    """Prints the table, and returns the names of the cases that were wrong."""
    machine = _machine()
    print(f"cukern {ck.__version__} on {machine.title}.\n")
    print(f"{'function':<22}{'input':<22}{'time (us)':>10}{'GB/s':>10}  result", flush=True)
    wrong = []
    for case in _cases(*machine.shape):
        right, seconds, moved = _measure(case, machine)
        first = case.inputs[0]
        given = f"{first.dtype} {'x'.join(map(str, first.shape))}"
        figures = f"{seconds * 1e6:>10.0f}{moved / seconds / 1e9:>10.2f}"
        print(f"{case.name:<22}{given:<22}{figures}  {'ok' if right else 'WRONG'}", flush=True)
        if not right:
            wrong.append(case.name)
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cukern", description=__doc__)
    parser.add_argument("--config", action="store_true", help="only print cukern.show_config()")
    if parser.parse_args().config:
        ck.show_config()
    elif wrong := _demonstrate():
        sys.exit(f"These differ from NumPy: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
