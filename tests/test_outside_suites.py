"""NumPy's and PyTorch's own tests, run on cukern from their installed packages.

tests/support/numpy_suite.py and torch_suite.py give the reason for each exclusion. `pytest -rP`
shows the counts.
"""

import json
from importlib.util import find_spec

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.slow


def passed_calls(script):
    """The script's last line has the counts."""
    counts = json.loads(run_python(script).splitlines()[-1])
    print(*(f"{count:5} {name}" for name, count in counts.items()), sep="\n")
    return {name: count for name, count in counts.items() if not name.startswith("excluded")}


@pytest.mark.parametrize(
    "module, selection, fewest",
    [
        ("numpy.lib.tests.test_arraypad", "", {"pad": 200}),
        (
            "numpy._core.tests.test_numeric",
            "TestNonzero or TestArgwhere",
            {"nonzero": 60, "count_nonzero": 150, "argwhere": 12},
        ),
    ],
    ids=["padding", "search"],
)
def test_numpys_suite(module, selection, fewest):
    arguments = ["--pyargs", module, "-k", selection, "-q", "--tb=short", "--noconftest"]
    arguments += ["-p", "tests.support.numpy_suite", "-p", "no:cacheprovider"]

    counts = passed_calls(f"import pytest; raise SystemExit(pytest.main({arguments}))")

    assert all(counts[name] >= count for name, count in fewest.items())


@pytest.mark.skipif(not all(map(find_spec, ["torch", "expecttest"])), reason="needs expecttest")
@pytest.mark.parametrize(
    "suite, operations, fewest",
    [
        ("activations", 20, 600),
        ("bitwise", 6, 400),
        ("norms", 3, 20),
        ("padding", 4, 50),
        ("search", 4, 80),
    ],
)
def test_pytorchs_reference_inputs(suite, operations, fewest):
    counts = passed_calls(f"from tests.support import torch_suite; torch_suite.run({suite!r})")

    assert len(counts) >= operations
    assert sum(counts.values()) >= fewest
