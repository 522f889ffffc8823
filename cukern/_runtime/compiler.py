"""Compiles kernels with NVRTC, through CuPy and its disk cache."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import cupy
from cuda import pathfinder

from cukern._plan import Kernel
from cukern._runtime import install, source

# One tuple for all kernels, because CuPy spends 22 ms on each new one. Kernels write out their
# fused multiply-adds, so that an expression has the same bits in every kernel that it is part of.
OPTIONS = ("--std=c++17", "--fmad=false")

_IN_MEMORY = "CUPY_CACHE_IN_MEMORY"
_lock = threading.Lock()


def cache_folder() -> Path:
    return Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()


def nvrtc_version() -> tuple[int, int]:
    """CuPy does not document this function."""
    try:
        return cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise _missing("NVRTC", "nvidia-cuda-nvrtc") from error


@cache
def header_folder() -> str:
    """Our kernels include no CUDA header, but CuPy compiles nothing until it has found them."""
    folder = pathfinder.find_nvidia_header_directory("cudart")
    if folder is None:
        raise _missing("the CUDA headers", "nvidia-cuda-runtime")
    return folder


def _missing(what: str, package: str) -> RuntimeError:
    return RuntimeError(
        f"{what} (the {package} package) could not be found; run: {install.install_command()}"
    )


def compile_kernel(kernel: Kernel) -> Any:
    """A `cupy.RawKernel` for the current device."""
    with _lock:
        nvrtc_version()
        header_folder()
    try:
        return _build(kernel)
    except OSError:  # CuPy could not write to its cache.
        with _lock, _without_disk_cache():
            return _build(kernel)


def _build(kernel: Kernel) -> Any:
    module = cupy.RawModule(code=source.assemble(kernel.source), options=OPTIONS)
    return module.get_function(kernel.name)


@contextmanager
def _without_disk_cache() -> Iterator[None]:
    before = os.environ.get(_IN_MEMORY)
    os.environ[_IN_MEMORY] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_IN_MEMORY]
        else:
            os.environ[_IN_MEMORY] = before


def handle(compiled: Any) -> int:
    """The CUfunction of a `cupy.RawKernel`. CuPy does not document where it is."""
    return compiled.kernel.ptr
