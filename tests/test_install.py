"""Importing cukern, its reports on broken installs, and `python -m cukern`."""

import numpy as np
import pytest

import cukern as ck
from cukern import __main__ as demonstration
from cukern._runtime import install, simulator
from tests.support.processes import run_python

# CuPy finds both through cuda.pathfinder, which would fall back on a toolkit in /usr/local.
WITHOUT_NVRTC = """
    from cuda import pathfinder
    load = pathfinder.load_nvidia_dynamic_lib
    def load_all_but_nvrtc(name):
        if name == "nvrtc":
            raise pathfinder.DynamicLibNotFoundError(name)
        return load(name)
    pathfinder.load_nvidia_dynamic_lib = load_all_but_nvrtc
"""
WITHOUT_HEADERS = """
    from cuda import pathfinder
    pathfinder.find_nvidia_header_directory = lambda name: None
"""


def line(report, label):
    (found,) = [each for each in report.splitlines() if each.startswith(f"{label}  ")]
    return found


def test_importing_cukern_imports_nothing_beyond_numpy_and_the_standard_library():
    prelude = "import sys, numpy; before = set(sys.modules)"
    script = """
        imported = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*imported - sys.stdlib_module_names - {"numpy"})
    """

    assert run_python(script, prelude) == "cukern"


def test_show_config_prints_versions_and_caches(device, capsys, monkeypatch, tmp_path):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setenv("CUKERN_CACHE_DIR", str(tmp_path / "ours"))
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cupy"))

    ck.show_config()

    report = capsys.readouterr().out
    assert ck.__version__ in line(report, "cukern")
    assert np.__version__ in line(report, "numpy")
    assert cupy.__version__ in line(report, "CuPy")
    assert line(report, "NVRTC").split()[1].startswith(("12.", "13."))
    assert line(report, "GPU cache").endswith(str(tmp_path / "cupy"))
    assert line(report, "Simulator cache").endswith(str(tmp_path / "ours"))
    assert device.name in line(report, "GPUs" if device.is_gpu else "Host arrays")


@pytest.mark.parametrize(
    ("damage", "label", "package"),
    [
        (WITHOUT_NVRTC, "NVRTC", "nvidia-cuda-nvrtc"),
        (WITHOUT_HEADERS, "CUDA headers", "nvidia-cuda-runtime"),
    ],
    ids=["nvrtc", "headers"],
)
def test_a_missing_part_of_the_toolkit_is_named(damage, label, package):
    pytest.importorskip("cupy")
    script = """
        ck.show_config()
        from cukern._plan import Kernel
        from cukern._runtime import compiler
        try:
            compiler.compile_kernel(Kernel("empty", "", ""))
        except RuntimeError as error:
            print("Compiling ", error)
    """

    report = run_python(script, damage)

    for text in (line(report, label), line(report, "Compiling")):
        assert package in text
        assert "pip install" in text


def test_show_config_prints_without_cupy_or_a_compiler():
    report = run_python("ck.show_config()", "import sys; sys.modules['cupy'] = None", CXX="no-c++")

    assert 'pip install "cupy-cuda1' in line(report, "CuPy")
    assert "g++" in line(report, "C++ compiler")


def test_show_config_explains_a_cache_folder_that_cannot_be_made(tmp_path):
    pytest.importorskip("cupy", "14.3")
    (tmp_path / "file").touch()

    report = run_python("ck.show_config()", CUPY_CACHE_DIR=tmp_path / "file/cache")

    assert "set CUPY_CACHE_DIR" in line(report, "CuPy")


def test_a_missing_host_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-c++")

    with pytest.raises(RuntimeError, match=r"'no-c\+\+' was not found; install the g\+\+ package"):
        simulator._load("int x;")


@pytest.mark.parametrize(
    ("driver", "installed", "cure"),
    [
        (None, {"cupy-cuda13x", "cuda"}, "no NVIDIA driver"),
        (11080, {"cupy-cuda12x", "cuda"}, "older than CUDA 12"),
        (12040, set(), 'run: pip install "cupy-cuda12x'),
        (14000, set(), 'run: pip install "cupy-cuda13x'),
        (12040, {"cupy-cuda13x"}, 'uninstall -y cupy-cuda13x && pip install "cupy-cuda12x'),
        (13000, {"cupy-cuda12x"}, '"cuda-bindings==12.*"'),
        (13000, {"cupy-cuda12x", "cuda"}, None),
        (13000, {"cupy-cuda13x", "cuda"}, None),
    ],
)
def test_the_cure_suits_the_driver(monkeypatch, driver, installed, cure):
    def find_spec(module):
        return any(name.startswith(module.partition(".")[0]) for name in installed)

    monkeypatch.setattr(install, "driver_version", lambda: driver)
    monkeypatch.setattr(install, "installed_version", lambda name: name in installed)
    monkeypatch.setattr(install, "find_spec", find_spec)

    obstacle = install.obstacle.__wrapped__()

    assert cure in obstacle if cure else obstacle is None


@pytest.fixture
def small_demonstration(monkeypatch):
    machine = demonstration._machine()._replace(shape=(64, 512), calls=1)
    monkeypatch.setattr(demonstration, "_machine", lambda: machine)
    monkeypatch.setattr("sys.argv", ["cukern"])
    return demonstration.main


def test_the_demonstration_names_the_device_and_checks_each_family(
    device, small_demonstration, capsys
):
    small_demonstration()

    report = capsys.readouterr().out
    assert device.name in report.splitlines()[0]
    for name in ("layer_norm", "embedding_layer_norm", "mish", "pad", "argwhere", "bitwise_xor"):
        assert line(report, name).endswith("ok")


def test_the_demonstration_fails_on_a_wrong_result(small_demonstration, monkeypatch):
    monkeypatch.setattr(ck, "mish", ck.silu)
    monkeypatch.setattr(ck, "bitwise_xor", ck.bitwise_or)

    with pytest.raises(SystemExit, match=r"differ from NumPy: mish, bitwise_xor$"):
        small_demonstration()
