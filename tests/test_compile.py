"""Under torch.compile, calls are custom operators that give the eager call's bits."""

from functools import partial, wraps

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import grad

import cukern as ck
from cukern._detours.families import BY_NAME
from cukern._detours.operator import key_of
from cukern._dtypes import INT64
from tests.support.interop import as_tuple
from tests.support.tensors import DEVICE, randn, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:.*Dynamo")  # It warns of what it guesses.

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def ids_for(table):
    return torch.arange(table.shape[0], device=table.device).flip(0)


# Each takes a matrix and one of its rows.
TRAINED = {
    "activation": lambda x, row: ck.leaky_relu(x * row, -0.25),
    "gated": lambda x, row: ck.geglu(x, gate=row, approximate="tanh"),
    "norm": lambda x, row: ck.layer_norm(x, row, row, eps=0.1, dtype=torch.float64),
    "norm across": lambda x, row: ck.layer_norm(x.T.contiguous(), row, axis=0),
    "add-norm": lambda x, row: ck.add_rms_norm(x, x * x, row),
    "pad": lambda x, row: ck.pad(x + row, {0: (1, 2), -1: 3}, "reflect"),
    "embedding": lambda x, row: ck.embedding_rms_norm([x], [ids_for(x)], row),
}
UNTRAINED = {
    "bitwise": lambda x, row: ck.bitwise_xor(x > 0, row > 0),
    "nonzero": lambda x, row: ck.nonzero(x > 0),
    "argwhere": lambda x, row: ck.argwhere(x > 0, size=7, dtype=np.int32, return_count=True),
    "count": lambda x, row: ck.count_nonzero(x > 0, axis=1),
    "quantise": lambda x, row: ck.quantize_rows(x.detach(), torch.int8),
    "out": lambda x, row: ck.silu(x.detach(), out=torch.empty_like(x)),
}
CALLS = TRAINED | UNTRAINED


def assert_same(function, candidate, *inputs, check=torch.equal):
    expected, actual = function(*inputs), candidate(*inputs)

    assert type(actual) is type(expected)
    expected, actual = as_tuple(expected), as_tuple(actual)
    assert [(y.dtype, y.requires_grad) for y in actual] == [
        (y.dtype, y.requires_grad) for y in expected
    ]
    if expected[0].requires_grad:
        gradients = [torch.randn_like(y) for y in expected]
        expected += grad(expected, inputs, gradients)
        actual += grad(actual, inputs, gradients)
    assert all(map(check, actual, expected))


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_height_forward_and_backward(name):
    candidate = compiled(CALLS[name], dynamic=True)

    assert_same(CALLS[name], candidate, randn(6, 4), randn(4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(CALLS[name], candidate, randn(9, 4), randn(4))


def operator_calls(function, *inputs):
    """The operator calls in the forward and backward graphs, with their real arguments."""
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "cukern":
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    def compiler(graph, examples):
        return torch._functorch.aot_autograd.make_boxed_func(Recorder(graph).run)

    candidate = torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
    assert_same(function, candidate, *inputs)
    return calls


@pytest.mark.parametrize("name", ["gated", "norm", "add-norm", "pad", "embedding", "nonzero"])
def test_both_passes_are_operators_that_pass_opcheck(name):
    calls = operator_calls(CALLS[name], randn(6, 4), randn(4))

    assert len(calls) == (1 if name == "nonzero" else 2)
    for operator, (key, tensors) in calls:
        torch.library.opcheck(operator, (key, [tensor.detach() for tensor in tensors]))


@pytest.mark.filterwarnings("error:.*autograd kernel")
def test_operator_has_a_gradient_of_its_own():
    x, weight = randn(6, 4), randn(4)
    key = key_of(BY_NAME["rms_norm"], [x, weight, None, 1e-6, 0.0], (-1, None))

    torch.library.opcheck(torch.ops.cukern.call, (key, [x, weight]))
    assert_same(ck.rms_norm, lambda *tensors: torch.ops.cukern.call(key, tensors)[0], x, weight)


def test_only_calls_that_wait_are_kept_out_of_cuda_graphs():
    def both(x):
        return ck.flatnonzero(x, size=3), ck.flatnonzero(x)

    calls = operator_calls(both, randn(6).detach())

    assert [torch.Tag.cudagraph_unsafe in operator.tags for operator, _ in calls] == [False, True]


def test_fake_result_has_the_strides_of_the_real_one():
    x = randn(2, 3, 4).detach().permute(2, 0, 1)

    for name, options in [("silu", ()), ("flatnonzero", (INT64, 5, -1, False))]:
        arguments = key_of(BY_NAME[name], [x], options), [x]
        torch.library.opcheck(torch.ops.cukern.call, arguments, test_utils="test_faketensor")
        assert torch.ops.cukern.call(*arguments)[0].is_contiguous() == (name != "silu")


def test_number_that_changes_is_not_stale():
    candidate = compiled(ck.leaky_relu)

    for slope in (0.5, 0.25, 0.125):
        assert_same(
            *(partial(f, negative_slope=slope) for f in (ck.leaky_relu, candidate)), randn(8)
        )


def test_wrapper_of_a_function_is_not_taken_for_it():
    @wraps(ck.silu)
    def doubled(x):
        return 2 * ck.silu(x)

    assert_same(doubled, compiled(lambda x: doubled(x)), randn(8))


def test_wrong_argument_is_reported_in_cukern_s_words():
    with pytest.raises(Exception, match=r"weight has shape \(3,\)"):
        compiled(ck.rms_norm)(randn(6, 4), randn(3))


QUARTER = np.float64(0.25)
halved = ck.fuse(lambda x: x / 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: halved(x + 1) + 1,
        lambda x: ck.leaky_relu(x + 1, QUARTER) + 1,
        lambda x: ck.embedding_rms_norm(x + 1, ids_for(x), combine=lambda row: row / 2) + 1,
    ],
    ids=["fused", "NumPy scalar", "combine"],
)
def test_what_is_no_operator_runs_between_graphs(function):
    x = randn(6, 4).detach()

    with pytest.raises(Exception, match="call those outside the compiled function"):
        compiled(function)(x)
    assert_same(function, compiled(function, fullgraph=False), x)


def test_numpy_array_still_gives_one():
    assert type(compiled(ck.silu, fullgraph=False)(np.ones(8))) is np.ndarray


@pytest.mark.gpu
def test_inductor_and_its_cuda_graphs():
    def block(x, weight):
        normed, total = ck.add_rms_norm(x.T, x.T, weight)
        return ck.swiglu(normed, gate=total) * 2

    candidate = torch.compile(block, fullgraph=True, mode="reduce-overhead")

    for _ in range(3):  # A warm-up, the capture and a replay.
        torch.compiler.cudagraph_mark_step_begin()
        inputs = randn(256, 40, dtype=torch.float32), randn(256, dtype=torch.float32)
        assert_same(block, candidate, *inputs, check=partial(torch.allclose, atol=1e-4))
