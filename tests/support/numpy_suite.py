"""A pytest plugin under which NumPy's own tests call cukern, and which counts those calls.

A call that `exclusion` names goes to NumPy. Where cukern raises an error, NumPy must raise one of
the same type, and the test gets that one, because it matches NumPy's wording.
"""

import json
from collections import Counter

import numpy as np
import pytest

import cukern as ck
from cukern.padding import MODES
from tests.support.arrays import NUMBERS

NUMPYS_OTHER_MODES = ("linear_ramp", "maximum", "mean", "median", "minimum", "empty")
counts = Counter()


def exclusion(name, array, *args, **options):
    """Why the call is outside cukern's contract, if it is."""
    if np.asarray(array).dtype.name not in [dtype.name for dtype in NUMBERS]:
        return "objects, strings, dates, records and long doubles have no kernels"
    if name == "pad":
        mode = options.pop("mode", args[1] if len(args) > 1 else MODES[0])
        if callable(mode) or mode in NUMPYS_OTHER_MODES:
            return "pad has five modes"
        if options.keys() - {"constant_values"}:
            return "pad has no reflect_type, nor the options of the modes that it lacks"
        if mode != "constant" and options == {"constant_values": 0}:
            return "pad cannot tell constant_values=0 from its default"
    return None


def routed(name):
    theirs, ours = getattr(np, name), getattr(ck, name)

    def function(*args, **options):
        if reason := exclusion(name, *args, **options):
            counts[f"excluded: {reason}"] += 1
            return theirs(*args, **options)
        counts[name] += 1
        try:
            return ours(*args, **options)
        except Exception as error:
            with pytest.raises(Exception) as caught:
                theirs(*args, **options)
            assert isinstance(error, caught.type), error
        raise caught.value

    return function


class RoutedNumPy:
    """Stands in for the tests' `np` alone: cukern and NumPy's own helpers keep the real one."""

    def __init__(self):
        vars(self).update({n: routed(n) for n in ("pad", "nonzero", "argwhere", "count_nonzero")})

    def __getattr__(self, name):
        return getattr(np, name)


@pytest.fixture(autouse=True)
def route(request, monkeypatch):
    monkeypatch.setattr(request.module, "np", RoutedNumPy())


def pytest_unconfigure():
    print(json.dumps(counts))
