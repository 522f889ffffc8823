"""Compiles kernels with NVRTC, through CuPy and its disk cache."""

import os
import threading
from typing import Any

import cupy

from cukern._plan import Kernel
from cukern._runtime import install, source

# One tuple for all kernels, because CuPy spends 22 ms on each new one. Kernels write out their
# fused multiply-adds, so that an expression has the same bits in every kernel that it is part of.
OPTIONS = ("--std=c++17", "--fmad=false")

_IN_MEMORY = "CUPY_CACHE_IN_MEMORY"
_lock = threading.Lock()


def compile_kernel(kernel: Kernel) -> Any:
    """A `cupy.RawKernel` for the current device."""
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            "NVRTC (the nvidia-cuda-nvrtc package) could not be loaded; "
            f"run: {install.install_command()}"
        ) from error
    with _lock:
        try:
            return _build(kernel)
        except OSError:  # CuPy could not write to its cache.
            os.environ[_IN_MEMORY] = "1"
            try:
                return _build(kernel)
            finally:
                del os.environ[_IN_MEMORY]


def _build(kernel: Kernel) -> Any:
    module = cupy.RawModule(code=source.assemble(kernel.source), options=OPTIONS)
    return module.get_function(kernel.name)


def handle(compiled: Any) -> int:
    """The CUfunction of a `cupy.RawKernel`. CuPy does not document where it is."""
    return compiled.kernel.ptr
