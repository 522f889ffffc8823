"""Costs other than a warm call's time: importing, compiling, new shapes and memory."""

import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple
from unittest import mock

import torch

import cukern as ck
from benchmarks import cases, measure
from benchmarks.arrays import Data
from benchmarks.cases import Case
from benchmarks.results import Record


class Probe(NamedTuple):
    name: str
    figures: Callable[[Data, Sequence[str]], Iterator[Record]]  # Given the data and the contenders.


def _figure(name: str, value: float, unit: str, limit: float | None = None) -> Record:
    return {"name": name, "value": round(value, 2), "unit": unit, "limit": limit}


@contextmanager
def _empty_caches() -> Iterator[Path]:
    """For the processes that are started inside it. Gives the folder of cukern's kernels."""
    with tempfile.TemporaryDirectory() as folder:
        names = ("CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        with mock.patch.dict(os.environ, {name: str(Path(folder, name)) for name in names}):
            yield Path(folder, names[0])


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _seconds(thunk: Callable[[], Any]) -> float:
    measure.wait()
    start = perf_counter()
    measure.wait(thunk())
    return perf_counter() - start


def importing(data: Data, contenders: Sequence[str]) -> Iterator[Record]:
    code = (
        "import sys, time, numpy; start = time.perf_counter(); import cukern; "
        "print(time.perf_counter() - start, len({'cupy', 'torch', 'jax', 'dask'} & {*sys.modules}))"
    )
    # The first run leaves bytecode, as an install does, even where the environment forbids it.
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code]
        runs = [subprocess.check_output(command, env=env).split() for _ in range(6)][1:]
    seconds = statistics.median(float(run[0]) for run in runs)
    yield _figure("`import cukern`, beyond NumPy", 1e3 * seconds, "ms", 50)
    yield _figure("Array libraries that it imports", int(runs[0][1]), "", 0)


def _one_of_each_kind() -> list[Case]:
    return [
        cases.activation("gelu", "f16", (4096, 4096)),
        cases.activation("mish", "f64", (4096, 4096)),
        cases.activation("silu", "bf16", (4096, 4095), "sliced"),
        cases.gated("swiglu", "bf16", (1024, 14336)),
        cases.bitwise("bitwise_and", "u8", (4096, 4096), "transposed"),
        cases.norm("rms_norm", "bf16", (4096, 4096)),
        cases.norm("rms_norm", "bf16", (256, 65536)),
        cases.norm("layer_norm", "f16", (4096, 5001)),
        cases.norm("layer_norm", "f16", (16, 256, 56, 56), axis=1),
        cases.norm("add_layer_norm", "f32", (4096, 1024)),
        cases.embedding("f16", (4096, 768), "fill"),
        cases.pad("reflect", "f16", (4, 64, 256, 256), (1, 1)),
        cases.search("count_nonzero", "f16", (4096, 4096)),
        cases.search("argwhere", "f32", (4096, 4096), 0.1),
    ]


def _each_chain() -> list[Case]:
    return [cases.fused(name, "bf16", (1024, 4096)) for name in cases.CHAINS]


def _first_milliseconds(table: Callable[[], list[Case]], name: str, data: Data) -> list[float]:
    """Of a call that pays for loading the compiler, and then of each case's first call."""
    times = []
    for case in [cases.activation("relu", "bf16", (4096,)), *table()]:
        inputs = case.make(data)
        times.append(1e3 * _seconds(measure.bind(case, name, inputs)))
    return times


def first_calls(data: Data, contenders: Sequence[str]) -> Iterator[Record]:
    with _empty_caches():
        arguments = (_first_milliseconds, _one_of_each_kind, "ck/torch", data)
        (first, *cold), (_, *warm) = _in_new_process(*arguments), _in_new_process(*arguments)
    yield _figure("A process's first call, empty cache", first, "ms")
    yield _figure("First call of a kernel, empty cache: median", statistics.median(cold), "ms", 150)
    yield _figure("First call of a kernel, empty cache: worst", max(cold), "ms", 400)
    yield _figure("First call of a kernel, cached: median", statistics.median(warm), "ms", 10)
    yield _figure("First call of a kernel, cached: worst", max(warm), "ms")


def first_fused_calls(data: Data, contenders: Sequence[str]) -> Iterator[Record]:
    def times(name: str) -> list[float]:
        with _empty_caches():
            return _in_new_process(_first_milliseconds, _each_chain, name, data)[1:]

    theirs = times("compile") if "compile" in contenders else [None] * len(cases.CHAINS)
    for chain, ours, compiled in zip(cases.CHAINS, times("ck/torch"), theirs):
        yield _figure(f"First call of {chain}", ours, "ms", compiled and round(compiled / 3))
        if compiled:
            yield _figure(f"First call of {chain}, torch.compile", compiled, "ms")


_SHAPE_TAKERS: dict[str, Callable[[Any], Any]] = {
    "gelu": lambda x: ck.gelu(x),
    "rms_norm": lambda x: ck.rms_norm(x),
    "pad": lambda x: ck.pad(x, 1, "reflect"),
    "count_nonzero": lambda x: ck.count_nonzero(x),
}


def _views(data: Data, count: int, widths: Callable[[random.Random], int]) -> Iterator[Any]:
    """Arrays of random shapes, in one buffer."""
    rng = random.Random(0)
    buffer = torch.randn(1024 * 16384, device=data.device, dtype=torch.float16)
    for _ in range(count):
        rows, width = data.fit((rng.randint(2, 1024), widths(rng)))
        yield buffer[: rows * width].view(rows, width)


def _time_new_shapes(data: Data, cache: Path) -> list[Record]:
    figures = []
    for name, call in _SHAPE_TAKERS.items():
        kernels, times = len(list(cache.rglob("*.cubin"))), []
        for x in _views(data, 5 if data.tiny else 1000, lambda rng: int(2 ** rng.uniform(3, 14))):
            start = perf_counter()
            call(x)
            times.append(1e6 * (perf_counter() - start))
        kernels = len(list(cache.rglob("*.cubin"))) - kernels
        figures += [
            _figure(f"A new shape for `{name}`: median", statistics.median(times), "us", 100),
            _figure(f"Kernels that {len(times):,} shapes compile for `{name}`", kernels, "", 30),
        ]
    return figures


def new_shapes(data: Data, contenders: Sequence[str]) -> Iterator[Record]:
    with _empty_caches() as cache:
        yield from _in_new_process(_time_new_shapes, data, cache)


def scratch_memory(data: Data, contenders: Sequence[str]) -> Iterator[Record]:
    if data.device != "cuda":
        return
    for limit, case in [
        (0, cases.activation("silu", "bf16", (4096, 4095), "sliced")),
        (0, cases.pad("reflect", "f16", (4, 64, 256, 256), (1, 1))),
        (0, cases.norm("rms_norm", "bf16", (4096, 4096))),
        (0, cases.norm("layer_norm", "f16", (16, 256, 56, 56), axis=1)),
        (None, cases.norm("rms_norm", "f32", (4, 4194304))),
        (1.1, cases.search("argwhere", "f32", (4096, 4096), 0.1)),  # The mask, and tiles' counts.
    ]:
        inputs = case.make(data)
        torch.cuda.reset_peak_memory_stats()
        result = case.calls["ck"](*inputs)
        stats = torch.cuda.memory_stats()
        beyond = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
        bits = 8 * beyond / inputs[0].numel()
        yield _figure(f"Scratch memory of {case.name}", bits, "bits per element", limit)
        del result


def many_calls(data: Data, contenders: Sequence[str]) -> Iterator[Record]:
    """Growth over a million calls on 10,000 shapes, once as many shapes have filled the caches."""
    shapes, repeats = (3, 2) if data.tiny else (10_000, 50)
    views = _views(data, 2 * shapes, lambda rng: rng.randrange(520, 1025, 8))

    def megabytes_after(repeats: int) -> tuple[float, float]:
        for _, x in zip(range(shapes), views):
            for _ in range(repeats):
                ck.gelu(ck.rms_norm(x))
        measure.wait()
        measure.release_memory()
        free, total = torch.cuda.mem_get_info() if data.device == "cuda" else (0, 0)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * resource.getpagesize() / 1e6, (total - free) / 1e6

    calls = 2 * shapes * repeats
    for place, before, after in zip(("Host", "Device"), *map(megabytes_after, (1, repeats))):
        yield _figure(f"{place} memory before {calls:,} calls on changing shapes", before, "MB")
        yield _figure(f"{place} memory after them", after, "MB", round(before + 10))
