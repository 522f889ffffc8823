"""Gradients under PyTorch's autograd, against finite differences and float64 references."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import cukern as ck
from cukern._skeletons import norm_backward
from cukern.padding import MODES
from tests.support import libraries
from tests.support.accuracy import assert_within_ulps
from tests.support.errors import assert_refused
from tests.support.plans import features
from tests.support.tensors import DEVICE, randn, seeded, torch_activation, torch_norm  # noqa: F401

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def to_numpy(tensor):
    return libraries.from_tensor(tensor.detach())


def exact_gradients(function, inputs, gradients):
    """In float64, on the CPU."""
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    return grad(function(*wide), wide, [g.cpu().double() for g in gradients])


def assert_gradients(ours, theirs, inputs, lay=lambda gradient: gradient):
    """Within 1 ulp for 16 bits and 16 otherwise, at the scale of each gradient's largest value."""
    results = ours(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    gradients = [lay(randn(*y.shape, dtype=y.dtype).detach()) for y in results]

    actual = grad(results, inputs, gradients)

    for x, found, exact in zip(inputs, actual, exact_gradients(theirs, inputs, gradients)):
        assert found.dtype == x.dtype
        scale = exact.abs().numpy().max(initial=0)
        assert_within_ulps(to_numpy(found), exact.numpy(), 1 if x.itemsize == 2 else 16, scale)


# ---- Activations

ACTIVATIONS = [
    *((name, {}) for name in ("relu", "relu6", "hard_sigmoid", "hard_swish", "softsign", "selu")),
    *((name, {}) for name in ("sigmoid", "silu", "log_sigmoid", "mish", "tanhshrink", "gelu")),
    ("gelu", {"approximate": "tanh"}),
    ("softplus", {"beta": -1.5}),
    ("leaky_relu", {"negative_slope": -0.25}),
    ("elu", {"alpha": 0.5}),
    ("celu", {"alpha": 2.0}),
    ("hardshrink", {"lambd": 1.0}),
    ("softshrink", {"lambd": 0.5}),
    ("threshold", {"threshold": 0.5, "value": 7.0}),
    ("hardtanh", {"min_val": -0.5, "max_val": 3.0}),
]
each_activation = pytest.mark.parametrize(
    ("name", "options"), ACTIVATIONS, ids=[name for name, _ in ACTIVATIONS]
)


def exact_activation(name, options):
    """PyTorch's, but for those whose derivatives it cuts short or lets cancel in float64."""
    cubic = math.sqrt(8 / math.pi)
    tail_safe = {
        "softplus": lambda x, beta: -F.logsigmoid(-beta * x) / beta,
        "sigmoid": lambda x: F.logsigmoid(x).exp(),
        "hard_sigmoid": lambda x: F.hardtanh(x, -3, 3) / 6 + 0.5,
        "gelu": lambda x, approximate="none": (
            x * torch.erfc(-x / math.sqrt(2)) / 2
            if approximate == "none"
            else x * F.logsigmoid(cubic * (x + 0.044715 * x**3)).exp()
        ),
    }
    return partial(tail_safe.get(name) or torch_activation(name), **options)


@each_activation
def test_activation_passes_gradcheck(name, options):
    x = (3 * randn(16)).detach().requires_grad_()

    assert gradcheck(partial(getattr(ck, name), **options), x, check_batched_grad=False)


@each_activation
def test_activation_gradient_of_every_float16_is_within_an_ulp(name, options):
    """The kinks are among them, where the derivative is PyTorch's."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(F16)
    x = x[x.isfinite()].to(DEVICE).requires_grad_()
    gradient = torch.full_like(x, -1.5)

    (actual,) = grad(getattr(ck, name)(x, **options), x, gradient)

    (exact,) = exact_gradients(exact_activation(name, options), [x], [gradient])
    crosses_zero = name in ("gelu", "silu", "mish")  # Two float32 terms cancel there.
    slack = 2e-6 * (x.detach().cpu().abs() < 2).numpy() * crosses_zero
    assert_within_ulps(to_numpy(actual), exact.numpy(), 1, slack=slack)


@pytest.mark.parametrize(
    ("name", "options"),
    [row for row in ACTIVATIONS if row[0] in ("gelu", "silu", "mish", "softplus", "softsign")],
)
def test_float32_activation_gradient_holds_in_the_tails(name, options):
    function = partial(getattr(ck, name), **options)
    x = torch.cat([torch.linspace(-9, 9, 1021), torch.tensor([1e30, math.inf])])
    x = torch.cat([x, -x[-2:]]).to(DEVICE).requires_grad_()
    gradient = torch.ones_like(x)

    (actual,) = grad(function(x), x, gradient)

    def exact(factor):
        moved = (x.double() * factor).clamp(-1e30, 1e30)
        return exact_gradients(exact_activation(name, options), [moved], [gradient])[0].numpy()

    moving_the_input = np.abs(exact(1 + 2**-22) - exact(1))
    cancelling = 2**-22 * (x.detach().cpu().abs() < 2).numpy()
    assert_within_ulps(to_numpy(actual), exact(1), 16, slack=moving_the_input + cancelling + 1e-35)


GATED = {
    "swiglu": (lambda x, gate: ck.swiglu(x, gate=gate), lambda x, gate: x * F.silu(gate)),
    "geglu": (lambda x, gate: ck.geglu(x, gate=gate), lambda x, gate: x * F.gelu(gate)),
    "geglu-tanh": (
        lambda x, gate: ck.geglu(x, gate=gate, approximate="tanh"),
        lambda x, gate: x * F.gelu(gate, approximate="tanh"),
    ),
}


@pytest.mark.parametrize("name", GATED)
def test_gated_activation_passes_gradcheck(name):
    assert gradcheck(GATED[name][0], (randn(8), randn(8)))


@pytest.mark.parametrize(
    ("use", "shapes", "dtypes"),
    [
        (lambda f, packed: f(*packed.chunk(2, -1)), [(5, 38)], [BF16]),
        (lambda f, x, gate: f(x, gate), [(5, 8), (8,)], [F16, F32]),
        (lambda f, gate: f(-2.0, gate), [(8,)], [F32]),
    ],
    ids=["halves", "broadcast and mixed", "a number"],
)
def test_gated_operands_of_any_kind(use, shapes, dtypes):
    inputs = [randn(*shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes)]

    assert_gradients(*(partial(use, f) for f in GATED["swiglu"]), inputs)


# ---- Norms


def torch_add_norm(name, x, residual, *parameters, dtype=F64, **options):
    """The sum is rounded to `dtype`, as cukern's is, without touching its gradient."""
    total = x + residual
    total = total + (total.to(dtype) - total).detach()
    return torch_norm(name, total, *parameters, **options), total


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"])
def test_norm_passes_gradcheck(name):
    inputs = [randn(3, 4) for _ in range(1 + name.startswith("add"))] + [randn(4), randn(4)]

    assert gradcheck(partial(getattr(ck, name), eps=0.1, weight_offset=1.0), inputs)


def dense(x):
    return x


def shifted(x):
    return torch.cat([x[..., :1], x], -1)[..., 1:]


def transposed(x):
    return x.mT.contiguous().mT


def widths_of_shares(itemsize):
    """For each way in which the one-pass kernel shares out a row, the widest row that takes it."""
    lanes = 16 // itemsize
    counts = range(1, norm_backward.widest_row(itemsize) // lanes + 1)
    return {norm_backward._choose(count, lanes)[0]: count * lanes for count in counts}.values()


WIDEST = norm_backward.widest_row(2)
ONE_PASS, BY_ROWS = "cukern_norm_backward_sum", "cukern_norm_rows_backward"
# What the launches must show, the function, dtype, shape, axis, and the layout of x.
NORM_CASES = [
    (f"{ONE_PASS} Scope::kWarp", "layer_norm", F16, (301, 24), -1, dense),
    (f"{ONE_PASS} Scope::kWarp", "rms_norm", F32, (37, 131), -1, dense),
    (f"{ONE_PASS} Scope::kWarp", "layer_norm", BF16, (45, 768), -1, dense),
    *((ONE_PASS, "layer_norm", BF16, (7, width), -1, dense) for width in widths_of_shares(2)),
    *((ONE_PASS, "rms_norm", F32, (7, width), -1, dense) for width in widths_of_shares(4)),
    (f"{ONE_PASS} Access::kShifted", "layer_norm", F16, (7, 5001), -1, shifted),
    (f"{ONE_PASS} Access::kStrided", "rms_norm", F32, (40, 48), -1, transposed),
    (ONE_PASS, "layer_norm", F32, (2, 48, 9), 1, transposed),
    (ONE_PASS, "layer_norm", F32, (4, 7, 8), (0, 2), dense),
    (BY_ROWS, "layer_norm", BF16, (3, WIDEST + 8), -1, dense),
    (f"{BY_ROWS} Scope::kGrid", "layer_norm", F32, (9, WIDEST + 8), -1, transposed),
    (f"{BY_ROWS}_merge Scope::kGrid", "rms_norm", F32, (600_000,), -1, dense),
    (BY_ROWS, "layer_norm", F16, (2, 96, 4, 8), 1, dense),
]


@pytest.mark.strategies
@pytest.mark.parametrize(
    ("reaches", "name", "dtype", "shape", "axis", "lay"),
    NORM_CASES,
    ids=[f"{row[1]}-{row[2]}-{row[3]}-{row[4]}".replace("torch.", "") for row in NORM_CASES],
)
def test_norm_gradients_in_each_strategy(launches, reaches, name, dtype, shape, axis, lay):
    x = lay(randn(*shape, dtype=dtype, mean=2).detach()).requires_grad_()
    parameters = [randn(*np.take(shape, np.atleast_1d(axis)), dtype=dtype) for _ in range(2)]

    ours, theirs = partial(getattr(ck, name), axis=axis), partial(torch_norm, name, axis=axis)
    assert_gradients(ours, theirs, [x, *parameters])

    backward = [launch for launch in launches if "backward" in launch.kernel.name]
    assert set(reaches.split()) <= features(backward)


@pytest.mark.strategies
@pytest.mark.parametrize(
    ("name", "residual_dtype", "residual_shape", "axis"),
    [
        ("add_rms_norm", F32, (9, 1024), -1),
        ("add_layer_norm", BF16, (9, 1024), -1),
        ("add_rms_norm", F32, (1024,), 0),
    ],
)
def test_add_norm_gradients(name, residual_dtype, residual_shape, axis):
    x, residual = randn(9, 1024, dtype=BF16), randn(*residual_shape, dtype=residual_dtype)
    theirs = partial(torch_add_norm, name, dtype=residual_dtype, axis=axis)

    weight = randn(x.shape[axis], dtype=F32)
    assert_gradients(partial(getattr(ck, name), axis=axis), theirs, [x, residual, weight])


@pytest.mark.parametrize("used", [0, 1], ids=["normed", "sum"])
def test_add_norm_with_one_result_unused(used):
    assert_gradients(
        lambda *inputs: ck.add_rms_norm(*inputs)[used],
        lambda *inputs: torch_add_norm("rms", *inputs)[used],
        [randn(3, 4), randn(3, 4)],
    )


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("given", ["weight", "bias"])
def test_one_parameter_without_the_other(given, axis):
    def using(function):
        return lambda x, parameter: function(x, **{given: parameter}, axis=axis)

    inputs = [randn(4, 4), randn(4)]
    assert_gradients(using(ck.layer_norm), using(partial(torch_norm, "layer")), inputs)


def test_only_the_weight_of_a_norm_of_integers_is_trained():
    x = torch.tensor([[1, 5, -2, 0], [7, 7, 3, 1]], device=DEVICE)

    assert_gradients(
        partial(ck.layer_norm, x), partial(torch_norm, "layer", x.cpu().double()), [randn(4)]
    )


def test_gradient_of_a_sum_is_read_as_one_number():
    def broadcast(gradient):
        return gradient[0, 0].expand(gradient.shape)

    assert_gradients(ck.rms_norm, partial(torch_norm, "rms"), [randn(3, 4), randn(4)], broadcast)


@pytest.mark.parametrize(("mean", "spread"), [(4e4, 1), (0, 1e30)])
def test_gradients_of_huge_rows(mean, spread):
    x = (randn(37, 128, dtype=F32).detach() * spread + mean).requires_grad_()

    assert_gradients(ck.layer_norm, partial(torch_norm, "layer"), [x, randn(128, dtype=F32)])


def test_width_of_one_gives_the_weight_no_gradient():
    x, weight, bias = randn(5, 1), randn(1), randn(1)

    dx, dweight, dbias = grad(ck.layer_norm(x, weight, bias), (x, weight, bias), torch.ones_like(x))

    assert (dx.tolist(), dweight.tolist(), dbias.tolist()) == ([[0]] * 5, [0], [5])


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("shape", [(0, 8), (1, 0)])
def test_empty_input_has_an_empty_gradient(shape, axis):
    x, weight, bias = randn(*shape), randn(shape[axis]), randn(shape[axis])

    dx, *others = grad(ck.layer_norm(x, weight, bias, axis=axis).sum(), (x, weight, bias))

    assert dx.shape == shape
    assert [other.tolist() for other in others] == [[0] * shape[axis]] * 2


def test_parameter_gradients_have_the_same_bits_each_time():
    rows = 30_000 if DEVICE == "cuda" else 300
    x, weight = randn(rows, 128, dtype=F32), randn(128, dtype=F32)
    y, gradient = ck.layer_norm(x, weight), torch.randn_like(x)

    first, *later = (grad(y, (x, weight), gradient, retain_graph=True)[1] for _ in range(3))

    assert all(torch.equal(first, other) for other in later)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(200_003, 128), (20_001, 768), (2001, 4096), (801, WIDEST)])
def test_norm_gradients_over_many_turns_of_a_full_grid(shape):
    inputs = [randn(*shape, dtype=BF16), randn(shape[1], dtype=BF16), randn(shape[1], dtype=BF16)]

    assert_gradients(ck.layer_norm, partial(torch_norm, "layer"), inputs)


# ---- Padding and embeddings


def assert_pad_gradient(x, widths, mode, lay=dense):
    sources = np.pad(np.arange(1, x.numel() + 1).reshape(x.shape), widths, mode)

    def gather(x):
        return torch.cat([x.new_zeros(1), x.ravel()])[torch.from_numpy(sources)]

    assert_gradients(partial(ck.pad, pad_width=widths, mode=mode), gather, [x], lay)


@pytest.mark.parametrize("mode", MODES)
def test_pad_returns_each_gradient_to_its_source(mode):
    for length, before, after in itertools.product((1, 2, 5), (0, 1, 4, 5, 13), (0, 2, 9)):
        assert_pad_gradient(randn(length, 4), ((before, after), (2, 1)), mode)
    assert_pad_gradient(randn(0, 4), ((0, 0), (2, 1)), mode)
    assert_pad_gradient(randn(3, 4), 0, mode)


@pytest.mark.strategies
@pytest.mark.parametrize(("mode", "lay"), [("reflect", dense), ("edge", transposed)])
def test_pad_gradient_of_an_image_with_a_wide_border(mode, lay):
    assert_pad_gradient(randn(3, 31, 45, dtype=BF16), ((0, 0), (1, 2), (300, 3)), mode, lay)


def test_pad_gradient_with_wide_indices(wide_indices):
    assert_pad_gradient(randn(3, 4), ((7, 0), (2, 1)), "symmetric")


def test_pad_gradient_of_complex_numbers():
    x = torch.complex(randn(3, 4), randn(3, 4))

    assert gradcheck(lambda x: ck.pad(x, 1, "wrap").conj(), x, fast_mode=True)


def test_pad_has_second_derivatives():
    function = partial(ck.pad, pad_width=((1, 2), (0, 3)), mode="reflect")

    assert gradcheck(function, randn(3, 4))
    assert gradgradcheck(function, randn(3, 4))


TOKENS = torch.tensor([[4, 0, 4], [2, 4, 1]], dtype=torch.int32)
POSITIONS = torch.arange(3)


@pytest.mark.parametrize(
    ("name", "dtype"), [("embedding_layer_norm", F64), ("embedding_rms_norm", BF16)]
)
def test_embedding_gradients(name, dtype):
    def ours(tokens, positions, *parameters):
        ids = [TOKENS.to(DEVICE), POSITIONS.to(DEVICE)]
        return getattr(ck, name)([tokens, positions], ids, *parameters)

    def theirs(tokens, positions, *parameters):
        return torch_norm(name, tokens[TOKENS] + positions[POSITIONS], *parameters)

    inputs = [randn(*shape, dtype=dtype) for shape in [(5, 4), (3, 4), (4,), (4,)]]
    assert_gradients(ours, theirs, inputs)
    assert dtype is not F64 or gradcheck(ours, inputs)


def test_bad_id_contributes_no_gradient():
    table, weight = randn(5, 4), randn(4)
    ids = torch.tensor([3, 5, 0, -1], device=DEVICE)

    def theirs(table, weight):
        result = table.new_full((4, 4), math.nan)
        result[::2] = torch_norm("rms", table[[3, 0]], weight)
        return result

    assert_gradients(
        lambda table, weight: ck.embedding_rms_norm(table, ids, weight, mode="fill"),
        theirs,
        [table, weight],
    )


# ---- Autograd's features


def block(x, weight):
    return ck.gelu(ck.rms_norm(x, weight))


def test_checkpoints_and_offloading_give_the_same_gradients():
    inputs = randn(3, 4), randn(4)
    expected = grad(block(*inputs).sum(), inputs)

    recomputed = checkpoint(block, *inputs, use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        offloaded = block(*inputs)

    for result in (recomputed, offloaded):
        assert all(map(torch.equal, grad(result.sum(), inputs), expected))


def test_input_that_has_changed_since_is_noticed():
    x = randn(16) * 1
    y = ck.silu(x)
    x += 1

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_results_may_be_changed_in_place():
    def using(function):
        return lambda x: function(x).mul_(3)

    assert_gradients(using(ck.silu), using(F.silu), [randn(16)])


ONE_OF_EACH = {
    "silu": ck.silu,
    "swiglu": lambda x: ck.swiglu(x, gate=x),
    "rms_norm": ck.rms_norm,
    "add_rms_norm": lambda x: ck.add_rms_norm(x, x).normed,
    "embedding": lambda x: ck.embedding_rms_norm(x, POSITIONS.to(DEVICE)),
}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_zeros_without_memory_are_not_read(name):
    x = randn(3, 4)

    (ONE_OF_EACH[name](x).sgn() + x).sum().backward()  # The derivative of `sgn` gives such zeros.

    assert torch.equal(x.grad, torch.ones_like(x))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_second_derivative_is_refused_but_not_the_first(name):
    x, gradient = randn(3, 4), randn(3, 4).detach()
    y = ONE_OF_EACH[name](x)

    (first,) = grad(y, x, gradient, create_graph=True)

    assert torch.equal(first, grad(y, x, gradient)[0])
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        grad((first * x).sum(), x)


def test_each_call_is_recorded_only_if_it_needs_to_be():
    trained, fixed = randn(8), randn(8).detach()

    for _ in range(3):  # Warm calls take another path.
        assert ck.swiglu(trained, gate=fixed).requires_grad
        assert ck.swiglu(fixed, gate=trained).requires_grad
        assert ck.swiglu(2.0, gate=trained).requires_grad
        assert not ck.swiglu(fixed, gate=fixed).requires_grad
        with torch.no_grad():
            assert not ck.swiglu(trained, gate=fixed).requires_grad
        with pytest.raises(RuntimeError, match="out= has no gradient"):
            ck.swiglu(trained, gate=fixed, out=torch.empty_like(fixed))


def test_searches_take_a_tensor_that_requires_a_gradient():
    x = torch.tensor([0.0, 2.0, 3.0], device=DEVICE, requires_grad=True)

    assert ck.count_nonzero(x).item() == 2
    assert torch.is_grad_enabled()


def tangent_of_silu(x):
    with forward_ad.dual_level():
        return ck.silu(forward_ad.make_dual(x.detach(), x.detach()))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: ck.silu(x, out=torch.empty_like(x)), RuntimeError, "out= has no gradient"),
        (lambda x: ck.silu(x.detach(), out=x), RuntimeError, "out= has no gradient"),
        (lambda x: ck.quantize_rows(x, torch.int8), RuntimeError, "quantize_rows has no gradient"),
        (lambda x: ck.rms_norm(np.ones(4), x), TypeError, "x has type ndarray"),
        (lambda x: ck.rms_norm(x, eps=x[0]), TypeError, "eps"),
        (lambda x: ck.rms_norm(x, 2.0), TypeError, "weight"),
        (lambda x: ck.elu(x.detach(), x[0]), TypeError, "alpha"),
        (lambda x: ck.elu(1.0, x[0]), TypeError, "alpha"),
        (ck.invert, TypeError, "x has dtype float64"),
        (lambda x: ck.left_shift(1, x), TypeError, "b has dtype float64"),
        (torch.func.grad(lambda x: ck.silu(x).sum()), NotImplementedError, r"torch\.func"),
        (tangent_of_silu, NotImplementedError, "no forward-mode derivatives"),
    ],
)
def test_a_gradient_is_never_dropped(function, error, message):
    assert_refused(error, message, lambda: function(randn(4)))


@pytest.mark.gpu
def test_captured_backward_pass_follows_its_input():
    library = libraries.Torch()

    def step():
        normed, total = ck.add_layer_norm(x, x.flip(0), weight, bias)
        return grad(ck.swiglu(normed, gate=total), (x, weight, bias), gradient)

    with library.side_stream():
        x, gradient = randn(300, 256, dtype=F16), randn(300, 256, dtype=F16).detach()
        weight, bias = randn(256, dtype=F16), randn(256, dtype=F16)
        before = step()
        captured, replay = library.capture(step)
        x.detach().normal_()
        replay()
        expected = step()

    assert all(map(torch.equal, captured, expected))
    assert not torch.equal(captured[0], before[0])


@pytest.mark.gpu
def test_backward_pass_runs_on_the_stream_of_the_forward_pass():
    library = libraries.Torch()
    inputs = randn(3, 4), randn(4)
    expected = grad(block(*inputs), inputs, torch.ones_like(inputs[0]))

    with library.side_stream():
        inputs = [x.detach().requires_grad_() for x in inputs]
        y, gradient = block(*inputs), torch.zeros_like(inputs[0])
        library.keep_busy()
        actual = grad(y, inputs, gradient.fill_(1))

    assert all(map(torch.equal, actual, expected))
