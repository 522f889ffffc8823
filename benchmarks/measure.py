"""The method: check each contender's result, then time them all in turn."""

import gc
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from benchmarks import arrays
from benchmarks.arrays import Data
from benchmarks.cases import Call, Case, Tensors
from benchmarks.results import PEERS, Record

Thunks = Iterator[Callable[[], Any]]

ROUNDS = 5
INPUT_SETS = 3
COPY_BYTES = 2**30

# A round lasts a hundred times what starting and finishing it costs, within these bounds.
_SHORTEST_ROUND, _LONGEST_ROUND = 3e-3, 10e-3
_SYNCHRONISE_SECONDS = 10e-6

_ADOPTERS: dict[str, Callable[[Tensor], Any]] = {
    "cupy": arrays.to_cupy,
    "jax": arrays.to_jax,
    "numpy": arrays.to_numpy,
    "liger": arrays.duplicate,  # Its backward pass of SwiGLU overwrites the inputs.
}

# These catch a wrong result; the test suite holds cukern to its far tighter accuracy contract.
_TOLERANCES = {
    torch.float8_e4m3fn: 2**-3,
    torch.bfloat16: 2**-5,
    torch.float16: 2**-8,
    torch.float32: 1e-4,
    torch.float64: 1e-10,
}
_PEER_SLACK = 4  # Peers round between their steps.


def entrants(case: Case, contenders: Sequence[str]) -> list[str]:
    """Those of `contenders` that can run `case`."""

    def able(name: str) -> bool:
        if name.endswith("jax") and case.layout != "dense":
            return False
        return name not in PEERS or name.replace("compile", "torch") in case.calls

    return [name for name in contenders if name not in case.without and able(name)]


@cache
def contender(case: Case, name: str) -> Call:
    if name not in PEERS:
        return case.calls["ck"]
    if name == "torch":
        return case.calls["torch"]
    if name == "compile":
        # Cases share code objects, and past these limits Dynamo would fall back to eager calls.
        config = import_module("torch._dynamo.config")
        config.recompile_limit = config.accumulated_recompile_limit = 10_000
        eager = case.calls["torch"]
        return torch.compile(lambda *inputs: eager(*inputs), dynamic=False)
    module = import_module(PEERS[name].module)
    call = partial(case.calls[name], module)
    return module.jit(call) if name == "jax" else call


def bind(case: Case, name: str, inputs: Tensors) -> Callable[[], Any]:
    adopt = _ADOPTERS.get(name.removeprefix("ck/"), lambda tensor: tensor)
    return case.bind(contender(case, name), [adopt(tensor) for tensor in inputs])


def warm(case: Case, contenders: Sequence[str], data: Data) -> None:
    """Has everything that `measure` will run compiled and loaded. Failures are left for it."""
    with _noting({}, "reference"):
        expected = _reference(case, case.make(Data(data.device, tiny=True)))
        check(expected, expected, [], 1, exact=False)
    with _noting({}, "data"):
        inputs = case.make(data)
        for name in entrants(case, contenders):
            with _noting({}, name):
                wait(bind(case, name, inputs)())
            release_memory()


def measure(case: Case, contenders: Sequence[str], data: Data) -> Record:
    """The microseconds that a call takes each contender, their failures, and the bytes to move."""
    errors: dict[str, str] = {}
    record: Record = {"times": {}, "errors": errors, "bytes": None}
    with _noting(errors, "case"):
        torch.manual_seed(0)
        sets = [case.make(data) for _ in range(INPUT_SETS)]
        expected = _reference(case, sets[0])
        ready = {}
        for name in entrants(case, contenders):
            with _noting(errors, name):
                thunks = [bind(case, name, inputs) for inputs in sets]
                results = _tensors(wait(thunks[0]()))
                ready[name] = cycle(thunks)
                record["bytes"] = record["bytes"] or case.traffic(sets[0], results)
                slack = _PEER_SLACK if name in PEERS else 1
                check(results, expected, sets[0], slack, exact=case.exact is not None)
        results = expected = []
        record["times"] = race(ready, errors)
    return record


def copy_rate(data: Data) -> float:
    """Bytes read plus bytes written per microsecond, by a copy that is timed like any case."""
    sources = [data.array("f32", (COPY_BYTES // 4,)) for _ in range(INPUT_SETS)]
    times = race({"copy": cycle([source.clone for source in sources])}, {})
    return 2 * sources[0].nbytes / times["copy"]


def wait(result: Any = None) -> Any:
    first = result[0] if isinstance(result, tuple) else result
    if hasattr(first, "block_until_ready"):  # JAX may not have launched its work yet.
        first.block_until_ready()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result


def release_memory() -> None:
    """Hands the pools' idle memory back, for the other libraries and processes."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()


@contextmanager
def _noting(errors: dict[str, str], name: str) -> Iterator[None]:
    """Notes an exception and goes on, unless it has left the GPU unusable to this process."""
    try:
        yield
    except Exception as error:
        errors[name] = f"{type(error).__name__}: {error}"[:500]
        try:
            wait()
        except Exception:
            raise RuntimeError(f"{name}: {errors[name]}") from error


def race(runners: dict[str, Thunks], errors: dict[str, str]) -> dict[str, float]:
    """Median microseconds per call. Rounds take turns, so that any drift touches all alike."""
    counts = {}
    for name, thunks in runners.items():
        with _noting(errors, name):
            counts[name] = _calls_per_round(thunks)
    rounds: dict[str, list[float]] = {name: [] for name in counts}
    gc.disable()
    try:
        for _ in range(ROUNDS):
            for name, count in counts.items():
                if count > 1:
                    _round(runners[name], 1)  # Brings its code back into the CPU's caches.
                rounds[name].append(_round(runners[name], count))
    finally:
        gc.enable()
    return {name: round(1e6 * statistics.median(times), 2) for name, times in rounds.items()}


def _round(thunks: Thunks, count: int) -> float:
    batch = list(islice(thunks, count))
    start = perf_counter()
    for thunk in batch:
        result = thunk()
    wait(result)
    return (perf_counter() - start) / count


def _one_call(thunks: Thunks) -> tuple[float, float]:
    """The seconds until it has finished, and until it has returned."""
    start = perf_counter()
    result = next(thunks)()
    launch = perf_counter() - start
    wait(result)
    return perf_counter() - start, launch


def _calls_per_round(thunks: Thunks) -> int:
    _round(thunks, INPUT_SETS)  # Fills the memory pool.
    each, launch = min(_one_call(thunks) for _ in range(INPUT_SETS))  # A pool may still be growing.
    if each < _SHORTEST_ROUND / 4:
        each = _round(thunks, math.ceil(_SHORTEST_ROUND / 4 / each))
    wanted = 100 * (launch + _SYNCHRONISE_SECONDS)
    return math.ceil(min(max(wanted, _SHORTEST_ROUND), _LONGEST_ROUND) / each)


def _tensors(results: Any) -> list[Tensor]:
    return [arrays.to_tensor(x) for x in (results if isinstance(results, tuple) else (results,))]


def _reference(case: Case, inputs: Tensors) -> list[Tensor]:
    if case.exact:
        return _tensors(case.bind(case.exact, inputs)())
    halves = all(x.itemsize == 2 for x in inputs if x.is_floating_point())
    wide = torch.float32 if halves else torch.float64
    widened = [x.to(wide) if x.is_floating_point() else x for x in inputs]
    return _tensors(case.bind(case.reference or case.calls["torch"], widened)())


def check(results: Tensors, expected: Tensors, inputs: Tensors, slack: int, exact: bool) -> None:
    """Every element must be close, on the scale of itself and of the array's typical one."""
    coarsest = max((_TOLERANCES.get(x.dtype, 0) for x in inputs), default=0)
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if actual.shape != wanted.shape:
            raise ValueError(f"result {index} has shape {actual.shape}; expected {wanted.shape}")
        actual = actual.to(wanted.device)
        if wanted.dtype is torch.int8:  # Quantised values may round either way.
            right = (actual.short() - wanted.short()).abs_() <= slack
        elif exact or not wanted.is_floating_point():
            right = actual == wanted
        else:
            if wanted.itemsize == 1:  # CuPy has no float8, and gets its bits.
                actual, wanted = actual.view(wanted.dtype), wanted.float()
            tolerance = slack * max(coarsest, _TOLERANCES[actual.dtype])
            scale = wanted.abs()
            scale += scale.mean()
            right = (actual.to(wanted.dtype) - wanted).abs_() <= scale.mul_(tolerance)
        if not right.all():
            wrong = right.numel() - int(right.count_nonzero())
            raise ValueError(f"result {index} is wrong in {wrong} of {right.numel()} elements")
