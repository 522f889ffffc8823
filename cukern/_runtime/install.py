"""What stands between this machine and a usable GPU."""

import ctypes
import sys
from functools import cache
from importlib.util import find_spec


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


def install_command() -> str:
    """The command that installs CuPy, NVRTC and the driver's bindings: the extra for this driver."""
    major = 12 if (driver_version() or 13000) < 13000 else 13
    return (
        f'pip install "cupy-cuda{major}x>=14.2" "cuda-toolkit[nvrtc,cudart]=={major}.*" '
        f'"cuda-bindings=={major}.*"'
    )


@cache
def obstacle() -> str | None:
    """Why no GPU can be used and what would cure that, or None if one can."""
    if driver_version() is None:
        return "no NVIDIA driver with a GPU was found; use a machine that has one"
    if not find_spec("cupy"):
        return f"CuPy is not installed; run: {install_command()}"
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        return f"cuda-bindings is not installed; run: {install_command()}"
    return None
