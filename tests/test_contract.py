"""The rules that hold for every function, on each row of the table of operations."""

import itertools
import re

import numpy as np
import pytest

import cukern as ck
from tests.support.accuracy import assert_identical
from tests.support.arrays import LAYOUTS, laid_out, name_of, shifted
from tests.support.devices import assert_gaps_untouched
from tests.support.draws import Plain
from tests.support.errors import WARMING_CALLS, assert_refused
from tests.support.kinds import each_array, flattened
from tests.support.operations import FAMILIES, OPERATIONS


def each_operation(condition=lambda operation: True):
    return pytest.mark.parametrize("operation", [*filter(condition, OPERATIONS)], ids=str)


each_with_out = each_operation(lambda operation: "out" in operation.parameters)
each_family = each_operation(lambda operation: any(operation is family[-1] for family in FAMILIES))


def arrays_in(arguments):
    found = []
    each_array(found.append, arguments)
    return found


def replacing(arguments, array, replacement):
    return each_array(lambda each: replacement if each is array else each, arguments)


def new_outs(operation, arguments, lay=np.array):
    return [lay(result.zeros()) for result in operation.right_results(arguments)]


def as_out(arrays):
    return {"out": arrays[0] if len(arrays) == 1 else tuple(arrays)}


def assert_all_identical(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_identical(*pair)


def test_every_public_function_has_a_row():
    public = {getattr(ck, name) for name in ck.__all__} - {ck.fuse, ck.show_config}

    assert public == {operation.function for operation in OPERATIONS}


@each_operation()
def test_a_call_is_right_and_repeatable_and_leaves_its_inputs(device, operation):
    arguments = operation.arguments(Plain())
    sent = []
    on_device = each_array(lambda array: sent.append(device.put(array)) or sent[-1], arguments)

    first, *later = (flattened(operation(on_device)) for _ in range(WARMING_CALLS + 1))

    operation.assert_right(map(device.get, first), arguments)
    for results in later:
        assert_all_identical(map(device.get, results), map(device.get, first))
    assert_all_identical(map(device.get, sent), arrays_in(arguments))


@each_operation()
@pytest.mark.parametrize("shape", [(), (0,), (0, 96), (3, 0), (*[1] * 30, 3, 96)], ids=str)
def test_0d_empty_and_32d_arrays(device, operation, shape):
    if len(shape) < operation.least_rank:
        shape = (96,)
    arguments = operation.arguments(Plain(shape))
    if "pad_width" in arguments and len(shape) == 32:
        arguments["pad_width"] = ((0, 0),) * 31 + ((1, 2),)

    operation.check(device, arguments)


@each_operation()
def test_a_new_batch_size_compiles_nothing(device, launches, operation):
    kernels = []
    for height in (70, 131):
        arguments = operation.arguments(Plain((height, 96)))
        operation.run(device, arguments)
        kernels.append({launch.kernel for launch in launches})

    assert kernels[0] == kernels[1] != set()


@each_operation()
def test_host_arrays_in_any_byte_order_give_numpy_arrays(device, operation):
    arguments = operation.arguments(Plain())
    swapped = each_array(lambda array: array.astype(array.dtype.newbyteorder()), arguments)

    for host in (arguments, swapped):
        results = flattened(operation(host))

        assert all(type(result) is np.ndarray for result in results)
        assert_all_identical(results, operation.run(device, arguments))


# ---- Layouts


def broadcast(values):
    return np.broadcast_to(values[:1], values.shape)


def layout_cases():
    """Each function meets a layout, and each family meets them all. `out` gets the next one."""
    pairs = list(zip([*LAYOUTS, broadcast], [*LAYOUTS[1:], *LAYOUTS[:2]]))
    for family in FAMILIES:
        cases = zip(itertools.cycle(family), itertools.cycle(pairs))
        for operation, pair in itertools.islice(cases, max(len(family), len(pairs))):
            yield operation, *pair


@pytest.mark.parametrize("operation, lay, lay_out", [*layout_cases()], ids=name_of)
def test_any_layout_gives_the_bits_that_copies_would(device, operation, lay, lay_out):
    arguments = operation.arguments(Plain(lay=lay))
    outs = new_outs(operation, arguments, lay_out) if "out" in operation.parameters else []
    out = as_out([*map(device.put, outs)]) if outs else {}

    results = [*map(device.get, flattened(operation(each_array(device.put, arguments) | out)))]

    assert_all_identical(results, operation.run(device, each_array(np.ndarray.copy, arguments)))
    for result in results:
        assert_gaps_untouched(result)


@each_family
def test_each_array_in_turn_may_start_at_an_odd_element(device, operation):
    arguments = operation.arguments(Plain())
    expected = operation.run(device, arguments)

    for array in arrays_in(arguments):
        results = operation.run(device, replacing(arguments, array, shifted(array)))

        assert_all_identical(results, expected)


@each_family
def test_a_broadcast_scalar_is_as_its_copy(device, operation):
    arguments = operation.arguments(Plain())
    first = arrays_in(arguments)[0]
    scalar = np.broadcast_to(first[0, 0], first.shape)

    results = operation.run(device, replacing(arguments, first, scalar))

    assert_all_identical(results, operation.run(device, replacing(arguments, first, scalar.copy())))


@each_family
def test_rows_may_outnumber_a_grids_second_axis(device, operation):
    operation.check(device, operation.arguments(Plain((65537, 4))))


@each_operation(lambda operation: operation.keeps_order)
def test_a_result_keeps_the_order_of_its_inputs_axes_in_memory(device, operation):
    def lay(values):
        return laid_out(values, order=(1, 2, 0, 3) if values.ndim == 4 else None)

    arguments = operation.arguments(Plain((2, 3, 4, 96), lay))

    results = operation.run(device, arguments)

    operation.assert_right(results, arguments)
    assert results[0].transpose(1, 2, 0, 3).flags.c_contiguous


# ---- out=


@each_with_out
def test_out_is_filled_and_returned(device, operation):
    arguments = operation.arguments(Plain())
    outs = [*map(device.put, new_outs(operation, arguments))]

    results = flattened(operation(each_array(device.put, arguments) | as_out(outs)))

    assert all(result is out for result, out in zip(results, outs, strict=True))
    operation.assert_right(map(device.get, outs), arguments)


@each_with_out
@pytest.mark.parametrize("distance", [0, 48, -48, 6144])
def test_out_may_overlap_any_input(device, operation, distance):
    """`distance` is in bytes, from the start of the input to that of `out`."""
    arguments = operation.arguments(Plain())
    first, *others = new_outs(operation, arguments)
    expected = operation.run(device, arguments)
    for _ in range(WARMING_CALLS):  # Whose shortcut must still look for overlap.
        operation(each_array(device.put, arguments) | as_out([*map(device.put, [first, *others])]))

    def view(memory, start, like):
        return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)

    for array in arrays_in(arguments):
        memory = np.zeros(1 << 16, np.uint8)
        view(memory, 64, array)[...] = array
        memory = device.put(memory)
        inside = view(memory, 64, array)
        sent = each_array(
            lambda x, a=array, inside=inside: inside if x is a else device.put(x), arguments
        )
        outs = [view(memory, 64 + distance, first), *map(device.put, others)]

        operation(sent | as_out(outs))

        assert_all_identical(map(device.get, outs), expected)


# ---- Errors


def assert_fails_cold_and_warm(device, operation, good, bad, error, message):
    """The same error comes before and after a call that works, and before any write."""
    assert_refused(error, message, lambda: operation(bad), lambda: operation(good))
    for out in flattened(bad.get("out", ())):
        assert not isinstance(out, device.xp.ndarray) or not device.get(out).any()


BAD_OUTS = {
    "shape": (lambda out: out[1:], ValueError, "has shape .*; expected"),
    "leading axis": (lambda out: out[None], ValueError, "has shape .*; expected"),
    "dtype": (lambda out: out.astype(np.int16), TypeError, "has dtype int16; expected"),
    "self-overlapping": (broadcast, ValueError, "has elements that share memory"),
    "list": (np.ndarray.tolist, TypeError, "has type list; expected an array"),
}


@each_with_out
@pytest.mark.parametrize("fault", BAD_OUTS)
@pytest.mark.usefixtures("runtime")
def test_an_unfit_out_is_refused(device, operation, fault):
    spoil, error, message = BAD_OUTS[fault]
    arguments = operation.arguments(Plain())
    *others, last = new_outs(operation, arguments)
    sent = each_array(device.put, arguments)
    good, bad = (as_out(each_array(device.put, [*others, x])) for x in (last, spoil(last)))

    assert_fails_cold_and_warm(
        device, operation, sent | good, sent | bad, error, f"out.* {message}"
    )


@each_with_out
@pytest.mark.usefixtures("runtime")
def test_a_read_only_out_is_refused(device, operation):
    arguments = operation.arguments(Plain())
    good, bad = new_outs(operation, arguments), new_outs(operation, arguments)
    bad[-1].flags.writeable = False

    good, bad = arguments | as_out(good), arguments | as_out(bad)
    assert_fails_cold_and_warm(device, operation, good, bad, ValueError, "out.* is read-only")


@each_operation()
@pytest.mark.usefixtures("runtime")
def test_an_unfit_input_is_refused_by_name(device, operation):
    arguments = operation.arguments(Plain())
    name, first = next(iter(arguments)), arrays_in(arguments)[0]
    name = re.escape(f"{name}[0]" if isinstance(arguments[name], list) else name)
    outs = new_outs(operation, arguments) if "out" in operation.parameters else []

    def check(replacement, message, put=np.asanyarray):
        good, bad = (
            each_array(put, each) | (as_out([*map(put, each_array(np.copy, outs))]) if outs else {})
            for each in (arguments, replacing(arguments, first, replacement))
        )
        assert_fails_cold_and_warm(device, operation, good, bad, TypeError, message)

    check(None, f"{name} is None", device.put)
    check(np.ma.masked_array(first), "a masked array would lose its mask")
    check(first.astype("U1"), name)
    check(first.astype(object), name)
    if operation.refused_dtype:
        refused = first.astype(operation.refused_dtype)
        check(refused, f"{name} has dtype {refused.dtype}; expected", device.put)
