"""A report of the environment, which prints however broken that is."""

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cukern._runtime import install

_PACKAGES = ("numpy", "ml_dtypes", "cuda-bindings", "torch", "jax", "dask")


def show_config() -> None:
    """Print the versions, devices, compilers and cache folders that cukern would use.

    Where something is missing, its line says so and gives the command that installs it.

    Examples
    --------
    >>> ck.show_config()  # doctest: +ELLIPSIS
    cukern ...
    Host arrays ...
    """
    for label, probe in _probes():
        try:
            text = probe()
        except Exception as error:  # Whatever it is, it is the finding.
            text = f"PROBLEM: {error}"
        print(f"{label:<17}{text}")


def _probes() -> Iterator[tuple[str, Callable[[], object]]]:
    yield "cukern", lambda: f"{sys.modules['cukern'].__version__} in {Path(__file__).parent}"
    yield "Python", lambda: f"{sys.version.split()[0]} on {sys.platform}"
    for name in _PACKAGES:
        yield name, lambda: install.installed_version(name) or "not installed"  # noqa: B023
    yield "NVIDIA driver", _driver
    yield "CuPy", _cupy
    if sys.modules.get("cupy"):
        yield "NVRTC", lambda: "{}.{}".format(*_runtime("compiler").nvrtc_version())
        yield "CUDA headers", lambda: _runtime("compiler").header_folder()
        yield "GPU cache", lambda: _runtime("compiler").cache_folder()
        if install.obstacle() is None:
            yield "GPUs", _gpus
    yield "C++ compiler", lambda: _runtime("simulator").compiler_version()
    yield "Simulator cache", lambda: _runtime("simulator").cache_folder()
    yield "Host arrays", _host_arrays


def _runtime(module: str) -> Any:
    return import_module(f"cukern._runtime.{module}")


def _driver() -> str:
    version = install.driver_version()
    if version is None:
        return "none with a GPU"
    return f"runs up to CUDA {version // 1000}.{version % 1000 // 10}"


def _cupy() -> str:
    if not find_spec("cupy"):
        return f"not installed; to use a GPU, run: {install.install_command()}"
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        raise ImportError(f"{error}\nRun: {install.install_command()}") from error
    except OSError as error:  # CuPy makes its cache folder as it is imported.
        raise OSError(f"{error}; set CUPY_CACHE_DIR to a folder that can be written") from error
    return ", ".join([cupy.__version__, *[f"cupy-cuda{m}x" for m in install.cupy_majors()]])


def _gpus() -> str:
    runtime = import_module("cupy").cuda.runtime
    return "; ".join(
        f"{gpu['name'].decode()} (sm_{gpu['major']}{gpu['minor']}, "
        f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB)"
        for gpu in map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    )


def _host_arrays() -> str:
    cause = install.why_simulated()
    return f"run on the CPU simulator, because {cause}" if cause else "are copied to the GPU"
