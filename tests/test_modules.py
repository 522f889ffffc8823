"""The modules stand in for PyTorch's."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cukern.torch
from tests.support.tensors import DEVICE, randn, randomised, seeded  # noqa: F401


def pair(name, *args, **kwargs):
    """PyTorch's module with random parameters, and cukern's with its state."""
    theirs = randomised(getattr(nn, name)(*args, **kwargs, device=DEVICE))
    ours = getattr(cukern.torch, name)(*args, **kwargs, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("LayerNorm", 4, {}),
        ("LayerNorm", (3, 4), {"eps": 0.5, "bias": False}),
        ("LayerNorm", [4], {"elementwise_affine": False}),
        ("RMSNorm", 4, {"eps": 0.5}),
        ("RMSNorm", (3, 4), {"elementwise_affine": False}),
    ],
)
def test_results_and_gradients_are_pytorch_s(launches, name, shape, options):
    theirs, ours = pair(name, shape, dtype=torch.float64, **options)
    x, gradient = randn(4, 3, 2).permute(2, 1, 0), randn(2, 3, 4).detach()

    expected, actual = theirs(x), ours(x)

    assert launches
    assert actual.is_contiguous()
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual, [x, *ours.parameters()], gradient),
        torch.autograd.grad(expected, [x, *theirs.parameters()], gradient),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_default_eps_of_rms_norm_is_pytorch_s(dtype):
    theirs, ours = pair("RMSNorm", 4, dtype=dtype)
    x = randn(3, 4, dtype=dtype) * 1e-8  # So small that eps decides the result.

    assert_close(ours(x), theirs(x), rtol=0.02, atol=0)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_dtypes_under_autocast_are_pytorch_s(name, dtype):
    theirs, ours = pair(name, 4)
    x = randn(3, 4, dtype=dtype)

    with torch.autocast(DEVICE, torch.bfloat16):
        expected, actual = theirs(x), ours(x)

    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual.sum(), ours.weight),
        torch.autograd.grad(expected.sum(), theirs.weight),
        atol=0.02,
        rtol=0.02,
    )


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_module_compiles_whole(name):
    _, ours = pair(name, 4, dtype=torch.float64)
    x = randn(3, 4)

    assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), ours(x))


@pytest.mark.parametrize("shape", [(), (4, 3)])
def test_wrong_shape_is_refused_without_a_weight_too(shape):
    with pytest.raises(ValueError, match=r"expected one that ends in \(4,\)"):
        cukern.torch.RMSNorm(4, elementwise_affine=False)(randn(*shape))
