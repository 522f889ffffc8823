"""What stands between this machine and a usable GPU.

It needs only the standard library. Run as a script, it prints the extra that suits the driver.
"""

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec

CUDA_MAJORS = (12, 13)


@cache
def driver_version() -> int | None:
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor. None without a GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value


def driver_major() -> int | None:
    """The newest of `CUDA_MAJORS` that the driver runs."""
    return max([m for m in CUDA_MAJORS if 1000 * m <= (driver_version() or 0)], default=None)


def installed_version(distribution: str) -> str | None:
    from importlib import metadata  # Slower to import than all of cukern.

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def cupy_majors() -> list[int]:
    """The CUDA versions for which a CuPy wheel is installed."""
    return [major for major in CUDA_MAJORS if installed_version(f"cupy-cuda{major}x")]


def install_command() -> str:
    """The command that installs an extra's packages: for CuPy's CUDA, if the driver runs that."""
    newest = driver_major() or CUDA_MAJORS[-1]
    present = cupy_majors()
    major = min([*present[-1:], newest])
    command = (
        f'pip install "cupy-cuda{major}x>=14.3" "cuda-toolkit[nvrtc,cudart]=={major}.*" '
        f'"cuda-bindings=={major}.*"'
    )
    if present in ([], [major]):
        return command
    # The wheels share their files, so removing one breaks the other.
    return f"pip uninstall -y {' '.join(f'cupy-cuda{m}x' for m in present)} && {command}"


@cache
def obstacle() -> str | None:
    """Why no GPU can be used and what would cure that, or None if one can."""
    if driver_version() is None:
        return "no NVIDIA driver with a GPU was found; use a machine that has one"
    newest = driver_major()
    if newest is None:
        return f"the NVIDIA driver is older than CUDA {CUDA_MAJORS[0]}; update it"
    if not find_spec("cupy"):
        return f"CuPy is not installed; run: {install_command()}"
    if max(cupy_majors(), default=0) > newest:
        return f"CuPy is for a newer CUDA than the driver's {newest}; run: {install_command()}"
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        return f"cuda-bindings is not installed; run: {install_command()}"
    return None


def why_simulated() -> str | None:
    """Why host arrays go to the CPU simulator, or None if they go to a GPU."""
    return "CUKERN_SIMULATE=1 is set" if os.environ.get("CUKERN_SIMULATE") == "1" else obstacle()


if __name__ == "__main__" and driver_major():
    print(f"cuda{driver_major()}")
