"""One suite, which runs on a GPU if there is one and on the CPU simulator otherwise."""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cukern._arrays.numpy import NUMPY
from cukern._runtime import install
from tests.support import devices

ON_GPU = os.environ.get("CUKERN_SIMULATE") != "1" and install.obstacle() is None
if not ON_GPU:
    os.environ["CUKERN_SIMULATE"] = "1"
    NUMPY.allocate_bytes = devices.guarded_bytes
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=25, derandomize=True, **_common)
settings.register_profile("long", max_examples=1000, **_common)
settings.load_profile("quick")


def _device():
    return devices.Gpu() if ON_GPU else devices.Simulator()


def pytest_report_header():
    return f"cukern: kernels run on {_device().name}"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "no_gpu: is for machines without a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("no_gpu" if ON_GPU else "gpu"):
        pytest.skip("is for machines without a GPU" if ON_GPU else "needs a GPU")


@pytest.fixture(scope="session")
def device():
    return _device()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
