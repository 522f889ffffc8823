"""The processes in which cases run.

They first compile a suite's cases side by side. Each case is then timed, while the other processes
sleep, in the one that compiled it. A process that hangs, dies or spoils its context is replaced.
"""

import gc
import os
import platform
import warnings
from contextlib import suppress
from datetime import date
from functools import cache
from importlib import metadata
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import torch

import cukern as ck
from benchmarks import measure, suites
from benchmarks.arrays import Data
from benchmarks.cases import Case
from benchmarks.results import Record
from benchmarks.suites import Settings

_PATIENCE_SECONDS = 90
_GARBAGE_BYTES = 2**26
_PACKAGES = ("torch", "triton", "cupy-cuda12x", "cupy-cuda13x", "jax", "liger-kernel")


class WorkerLost(Exception):
    pass


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the process's `Bench`."""
        reason = f"no answer in {_PATIENCE_SECONDS} s"
        try:
            self._pipe.send((method, arguments))
            if self._pipe.poll(_PATIENCE_SECONDS):
                answered, answer = self._pipe.recv()
                if answered:
                    return answer
                reason = answer
        except (EOFError, OSError):
            reason = "the process died"
        self.stop()
        self._start()
        raise WorkerLost(reason)

    def stop(self) -> None:
        self._process.kill()

    def _start(self) -> None:
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._settings))
        self._process.start()
        theirs.close()


def _serve(pipe: Connection, settings: Settings) -> None:
    warnings.simplefilter("ignore")
    bench = Bench(settings)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            method, arguments = pipe.recv()
            try:
                answer = getattr(bench, method)(*arguments)
                if torch.cuda.memory_allocated() > _GARBAGE_BYTES:
                    gc.collect()  # Compilers leave arrays in reference cycles.
                measure.release_memory()
                pipe.send((True, answer))
            except Exception as error:
                pipe.send((False, f"{type(error).__name__}: {error}"[:600]))


class Bench:
    def __init__(self, settings: Settings) -> None:
        self._data = Data("cpu" if settings.smoke else "cuda", tiny=settings.smoke)
        self._contenders = settings.contenders
        self._jobs = cache(lambda suite: suites.jobs(suite, settings))

    def warm(self, suite: str, index: int) -> None:
        job = self._jobs(suite)[index]
        if isinstance(job, Case):
            measure.warm(job, self._contenders, self._data)

    def run(self, suite: str, index: int) -> Record | list[Record]:
        job = self._jobs(suite)[index]
        if isinstance(job, Case):
            return measure.measure(job, self._contenders, self._data)
        return list(job.figures(self._data, self._contenders))

    def copy_rate(self) -> float:
        return measure.copy_rate(self._data)

    def machine(self) -> Record:
        versions = {"cukern": ck.__version__, "Python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        on_gpu = self._data.device == "cuda"
        return {
            "gpu": torch.cuda.get_device_name() if on_gpu else None,
            "cuda": torch.version.cuda,
            "cores": os.cpu_count(),
            "date": date.today().isoformat(),
            "versions": versions,
        }
