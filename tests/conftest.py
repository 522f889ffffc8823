"""One suite, which runs on a GPU if there is one and on the CPU simulator otherwise."""

import functools
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cukern import _dispatch, _layout
from cukern._arrays.numpy import NUMPY
from cukern._runtime import install
from tests.support import devices

pytest.register_assert_rewrite("tests.support.accuracy", "tests.support.errors")

ON_GPU = os.environ.get("CUKERN_SIMULATE") != "1" and install.obstacle() is None
if not ON_GPU:
    os.environ["CUKERN_SIMULATE"] = "1"
    NUMPY.allocate_bytes = devices.guarded_bytes
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=10, derandomize=True, **_common)
settings.register_profile("long", max_examples=50, **_common)
settings.load_profile("quick")


def _device():
    return devices.Gpu() if ON_GPU else devices.Simulator()


def pytest_report_header():
    return f"cukern: kernels run on {_device().name}"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "no_gpu: is for machines without a GPU")
    config.addinivalue_line("markers", "slow: takes so long that it should not wait for another")
    config.addinivalue_line("markers", "strategies: a compact set that reaches every kernel path")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """`--dist worksteal` gives each worker a run of tests. Slow ones go near the runs' starts."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    for number, item in enumerate([item for item in items if item.get_closest_marker("slow")]):
        items.remove(item)
        items.insert(number % workers * len(items) // workers + workers, item)


def pytest_sessionstart(session):
    # Under compute-sanitizer, poison would count as a write and hide uninitialised reads.
    sanitized = session.config.pluginmanager.has_plugin("tests.support.unpooled")
    if ON_GPU and not sanitized:
        devices.poison_cupy_allocations()


def pytest_runtest_setup(item):
    if item.get_closest_marker("no_gpu" if ON_GPU else "gpu"):
        pytest.skip("is for machines without a GPU" if ON_GPU else "needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Counts the examples that a property test passes."""
    handle = getattr(getattr(item, "function", None), "hypothesis", None)
    if handle is None:
        return (yield)
    inner, passed = handle.inner_test, []
    handle.inner_test = functools.wraps(inner)(lambda *a, **k: passed.append(inner(*a, **k)))
    try:
        return (yield)
    finally:
        handle.inner_test = inner
        item.user_properties.append(("examples", len(passed)))


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    if examples := sum(dict(report.user_properties).get("examples", 0) for report in reports):
        terminalreporter.write_line(f"cukern: {examples:,} examples from hypothesis passed")


@pytest.fixture(scope="session")
def device():
    return _device()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def runtime():
    """What launches the kernels. Calls are planned afresh, so that a patch to planning holds."""
    _dispatch.forget_plans()
    yield _dispatch.device_at(0 if ON_GPU else None)
    _dispatch.forget_plans()


@pytest.fixture
def launches(runtime, monkeypatch):
    """A list that gains each `Launch` as it is made."""
    made, launcher = [], runtime.launcher

    def recording_launcher(launch):
        run = launcher(launch)

        def record_and_run(*arguments):
            made.append(launch)
            run(*arguments)

        return record_and_run

    monkeypatch.setattr(runtime, "launcher", recording_launcher)
    return made


@pytest.fixture
def without_clusters(runtime, monkeypatch):
    """Plans as for an sm_75 GPU."""
    target = runtime.target._replace(cluster_blocks=1, shared_bytes=64 << 10)
    monkeypatch.setattr(runtime, "target", target)


@pytest.fixture
def wide_indices(runtime, monkeypatch):
    """Plans as for arrays too large for 32-bit indices."""
    monkeypatch.setattr(_layout, "_NARROW_LIMIT", 0)
