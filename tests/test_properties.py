"""Every operation against its reference, over random shapes, strides, offsets, dtypes and values.

`make test-long` runs more than 20,000 examples.
"""

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from tests.support.devices import assert_gaps_untouched
from tests.support.draws import Drawn
from tests.support.kinds import each_array, flattened
from tests.support.operations import OPERATIONS

# A profile that tries each form more times also tries more forms.
EFFORT = max(settings().max_examples // settings.get_profile("quick").max_examples, 1)
FORMS = [(operation, form) for operation in OPERATIONS for form in range(operation.forms * EFFORT)]


def describe(array):
    return f"{array.dtype} {array.shape}, strides {array.strides}, at {array.ctypes.data % 16}"


@pytest.mark.parametrize("operation, form", FORMS, ids=str)
@given(data=st.data())
def test_results_are_those_of_the_reference(device, operation, form, data):
    draws = Drawn(f"{operation} {form}", data)
    with np.errstate(all="ignore"):
        arguments = operation.arguments(draws)
    right = operation.right_results(arguments)
    writes = "out" in operation.parameters and draws.fixed([False, True])
    outs = [draws.lay(result.zeros()) for result in right] if writes else []
    note(each_array(describe, arguments | {"out": outs}))
    out = {"out": tuple(map(device.put, outs))} if outs else {}

    results = flattened(operation(each_array(device.put, arguments) | out))

    assert all(result is given for result, given in zip(results, out.get("out", ())))
    for result, expected in zip(map(device.get, results), right, strict=True):
        expected.assert_met_by(result)
        assert_gaps_untouched(result)
