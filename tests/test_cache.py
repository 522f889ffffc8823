"""The cache of compiled kernels: CuPy's on a GPU, and otherwise the simulator's."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from cukern._runtime import source
from tests.support.processes import run_python

CALL = "print(ck.bitwise_xor(np.uint8([12]), 10))"
RESULT = "[6]"

# Permissions do not bind root until it gives up its capabilities.
WITHOUT_PRIVILEGES = """
    import ctypes
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def run(folder, script=CALL, prelude="", **environment):
    return run_python(
        script, prelude, CUKERN_CACHE_DIR=folder, CUPY_CACHE_DIR=folder, **environment
    )


def entries(folder):
    """A rebuilt entry is a new file, so it differs here."""
    return {entry: (entry.stat().st_ino, entry.stat().st_mtime_ns) for entry in folder.iterdir()}


def test_a_second_process_compiles_nothing(folder):
    assert run(folder) == RESULT
    stored = entries(folder)

    assert run(folder) == RESULT

    assert stored
    assert entries(folder) == stored


def test_a_read_only_folder_only_costs_time(folder):
    folder.chmod(0o555)
    script = f"{CALL}; import os; print(os.environ['CUPY_CACHE_IN_MEMORY'])"

    printed = run(folder, script, WITHOUT_PRIVILEGES, CUPY_CACHE_IN_MEMORY=0)

    assert printed.split() == [RESULT, "0"]
    assert not entries(folder)


def test_an_entry_that_was_cut_short_is_rebuilt(folder):
    run(folder)
    halves = {entry: entry.read_bytes()[: entry.stat().st_size // 2] for entry in folder.iterdir()}
    for entry, half in halves.items():
        entry.write_bytes(half)

    assert run(folder) == RESULT

    assert halves
    assert all(entry.stat().st_size > len(half) for entry, half in halves.items())


def test_an_edited_header_is_compiled_anew(folder, tmp_path):
    root = shutil.copytree(source.ROOT, tmp_path / "cuda_src")
    header = root / "ops/bitwise.cuh"
    script = (
        f"import os, pathlib; ck._runtime.source.ROOT = pathlib.Path(os.environ['ROOT']); {CALL}"
    )
    prelude = "import cukern._runtime.source"
    assert run(folder, script, prelude, ROOT=root) == RESULT

    header.write_text(header.read_text().replace("a ^ b", "a | b"))

    assert run(folder, script, prelude, ROOT=root) == "[14]"


def test_eight_processes_may_compile_at_once(folder):
    with ThreadPoolExecutor(8) as pool:
        printed = list(pool.map(run, [folder] * 8))

    assert printed == [RESULT] * 8
    assert {entry.suffix for entry in folder.iterdir()} <= {".so", ".cubin"}
