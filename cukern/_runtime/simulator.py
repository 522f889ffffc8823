"""Runs kernels on the CPU: the same source and parameters, built by the host's C++ compiler."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import struct
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cukern._plan import Kernel, Launch, Target
from cukern._runtime import Launcher, source

_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-O1"]
# As on a GPU: no fused multiply-add unless written, and a pack may be read as any type.
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", "-fno-exceptions"]
_FLAGS += ["-fvisibility=hidden"]  # Or kernels would share the statics of like-named templates.
_DIGEST_BYTES = 32

_one_launch_at_a_time = threading.Lock()
# Two threads would load two schedulers, and kernels would call the one that is not running them.
_one_build_at_a_time = threading.Lock()


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cukern"
    return Path(os.environ.get("CUKERN_CACHE_DIR") or default)


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compiler_version() -> str:
    return _run_compiler([*compiler(), "--version"]).partition("\n")[0]


class _Mailbox:
    def __init__(self) -> None:
        self._cell, self._running = ctypes.c_int64(-1), ctypes.c_int64(0)
        self.address, self.running = map(ctypes.addressof, (self._cell, self._running))

    def wait(self, stream: int) -> int:
        if self._running.value:
            raise RuntimeError("a kernel left a mailbox's running total behind")
        return self._cell.value


class Simulator:
    target = Target(cluster_blocks=16, shared_bytes=227 << 10)  # An H100's.

    def expect(self, launches: Sequence[Launch]) -> None:
        pass

    def launcher(self, launch: Launch) -> Launcher:
        with _one_build_at_a_time:
            function = _function(launch.kernel)
        pack_slots = struct.Struct(f"={launch.kernel.slots}16x").pack
        shape = (launch.blocks, launch.threads, launch.cluster_blocks, launch.shared_bytes)

        def run(stream: int, slots: Sequence[Any]) -> None:
            parameters = np.frombuffer(launch.layout + pack_slots(*slots), np.uint8).copy()
            with _one_launch_at_a_time:
                failure = _scheduler().launch(function, parameters.ctypes.data, *shape)
            if failure:
                raise RuntimeError(f"{launch.kernel.name} failed: {failure.decode()}")

        return run

    def mailbox(self) -> _Mailbox:
        return _Mailbox()

    def is_capturing(self, stream: int) -> bool:
        return False


SIMULATOR = Simulator()


@cache
def _scheduler() -> ctypes.CDLL:
    library = _load(source.assemble('#include "simulator/scheduler.cpp"\n'), ctypes.RTLD_GLOBAL)
    library.launch.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_uint64, *[ctypes.c_uint] * 3]
    library.launch.restype = ctypes.c_char_p
    return library


@cache
def _function(kernel: Kernel) -> Any:
    _scheduler()  # Kernels find their barriers in it.
    entry = f"cukern::{kernel.name}(*static_cast<const cukern::Parameters*>(p))"
    text = f'#include "simulator/builtins.h"\n{kernel.source}'
    text += f'extern "C" CUKERN_EXPORT void run(const void* p) {{ {entry}; }}\n'
    library = _load(source.assemble(text, {"common/intrinsics.cuh": "simulator/intrinsics.h"}))
    return library.run


def _load(text: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """The shared object built from `text`, from the cache if it is there and whole."""
    command = [*compiler(), *_FLAGS]
    key = hashlib.sha256(repr((command, platform.machine(), text)).encode()).hexdigest()
    entry = cache_folder() / f"{key}.so"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()  # A loader ignores the digest at the end.
        if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
            return ctypes.CDLL(str(entry), mode)

    with tempfile.TemporaryDirectory(prefix="cukern-") as folder:
        built = Path(folder, entry.name)
        _run_compiler([*command, "-x", "c++", "-", "-o", str(built)], text)
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            _store(entry, built.read_bytes())
        return ctypes.CDLL(str(built), mode)


def _run_compiler(command: list[str], text: str = "") -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise RuntimeError(
            f"the CPU simulator needs a C++ compiler, and {command[0]!r} was not found; install "
            "the g++ package (`apt install g++`), or name a compiler in CXX"
        ) from None
    if done.returncode:
        raise RuntimeError(f"{command[0]} could not build a simulated kernel:\n{done.stderr}")
    return done.stdout


def _store(entry: Path, binary: bytes) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as file:
        file.write(binary + hashlib.sha256(binary).digest())
    os.replace(file.name, entry)
