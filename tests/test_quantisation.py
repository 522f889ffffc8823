"""`quantize_rows`, alone and as the last step of a fused function."""

import ml_dtypes
import numpy as np
import pytest

import cukern as ck
from tests.support import arrays
from tests.support.arrays import bfloat16, name_of, random
from tests.support.errors import assert_refused
from tests.support.kinds import Quantise
from tests.support.plans import SCOPES, features, first_width

float8 = ml_dtypes.float8_e4m3fn
LARGEST = {np.int8: 127, float8: 448}
both_dtypes = pytest.mark.parametrize("dtype", LARGEST, ids=name_of)


def fetch(device, quantized, dtype):
    values, scale = map(device.get, quantized)
    assert values.dtype == (np.uint8 if device.is_gpu and dtype is float8 else dtype)
    assert scale.dtype == np.float32
    return values.view(dtype), scale


def assert_quantises(device, quantized, x, dtype):
    Quantise("quantize_rows").assert_right(
        fetch(device, quantized, dtype), {"x": x, "dtype": dtype}
    )


@both_dtypes
@pytest.mark.parametrize("given", arrays.FLOATS, ids=name_of)
def test_rows_of_any_size_of_values(device, rng, given, dtype):
    reach = 3 if given == np.float16 else 33
    x = (rng.normal(size=(200, 96)) * np.logspace(-reach, reach, 200)[:, None]).astype(given)
    x[7] = 0

    assert_quantises(device, ck.quantize_rows(device.put(x), dtype), x, dtype)


@both_dtypes
def test_ties_and_their_neighbours_round_as_a_true_division_does(device, rng, dtype):
    levels = np.arange(127, dtype=np.uint8).view(dtype).astype(np.float32)
    ties = rng.choice((levels[1:] + levels[:-1]) / 2, (300, 96)) * rng.choice([-1, 1], 96)
    ties[:, 0] = LARGEST[dtype]
    x = (ties * rng.integers(1, 2**17, (300, 1))).astype(np.float32)
    x = (x.view(np.int32) + rng.integers(-1, 2, x.shape, np.int32)).view(np.float32)

    assert_quantises(device, ck.quantize_rows(device.put(x), dtype), x, dtype)


@both_dtypes
def test_the_ends_of_the_range(device, rng, dtype):
    peaks = np.float32([*(np.array([1, 2, 100, 190, 700, 10**5]) * 2.0**-149), 1e-37, 3.4e38])
    x = (rng.uniform(-1, 1, (8, 96)) * peaks[:, None]).astype(np.float32)
    x[:, 0] = peaks

    values, scale = fetch(device, ck.quantize_rows(device.put(x), dtype), dtype)

    exact = x.astype(np.float64) / scale
    step = 1 if dtype is np.int8 else np.maximum(np.abs(exact) / 8, 2.0**-9)
    assert (np.abs(values.astype(np.float64) - exact) <= step / 2).all()


@both_dtypes
def test_a_row_that_is_not_finite_gets_a_nan_scale(device, dtype):
    x = np.ones((4, 96), np.float32)
    x[:3, 50] = np.nan, np.inf, -np.inf

    values, scale = fetch(device, ck.quantize_rows(device.put(x), dtype), dtype)

    assert np.isnan(scale).ravel().tolist() == [True, True, True, False]
    np.testing.assert_array_equal(values[:3].astype("f4"), 0 if dtype is np.int8 else np.nan)
    assert (values[3].astype("f4") == LARGEST[dtype]).all()


@pytest.mark.parametrize("shape", [(5,), (2, 3, 33), (3, 1001)])
def test_shapes(device, rng, shape):
    x = random(rng, shape, "f2")

    assert_quantises(device, ck.quantize_rows(device.put(x), "int8"), x, np.int8)


@pytest.mark.parametrize("scope", SCOPES)
def test_add_norm_and_quantise_in_one_launch(device, rng, launches, scope):
    width = first_width(scope, 2)
    x, residual, weight = (device.put(random(rng, s, bfloat16)) for s in [(2, width), width, width])

    @ck.fuse
    def block(x, residual, weight):
        total = x + residual
        return ck.quantize_rows(ck.rms_norm(total, weight), np.int8), total

    quantized, total = block(x, residual, weight)

    assert f"Scope::k{scope}" in features(launches)
    assert len(launches) == 1 or scope == "Grid"
    normed, expected_total = ck.add_rms_norm(x, residual, weight, dtype=np.float32)
    assert_quantises(device, (quantized.values, quantized.scale), device.get(normed), np.int8)
    assert device.get(total).tobytes() == device.get(expected_total).tobytes()


def test_swiglu_and_quantise_in_one_launch(device, rng, launches):
    packed = device.put(random(rng, (3, 2560), "f4"))
    x, gate = packed[:, :1280], packed[:, 1280:]

    quantized = ck.fuse(lambda x, gate: ck.quantize_rows(ck.swiglu(x, gate=gate), float8))(x, gate)

    assert len(launches) == 1
    assert_quantises(device, quantized, device.get(ck.swiglu(x, gate=gate)), float8)


def test_pytorch_gets_its_own_float8(device):
    torch = pytest.importorskip("torch")
    x = torch.tensor([[896.0, -3.0]], device="cuda" if device.is_gpu else "cpu")

    values, scale = ck.quantize_rows(x, torch.float8_e4m3fn)

    assert values.dtype == torch.float8_e4m3fn
    assert (values.float().tolist(), scale.tolist()) == ([[448, -1.5]], [[2]])
    with pytest.raises(RuntimeError, match="has no gradient"):
        ck.quantize_rows(x.requires_grad_(), torch.int8)


def test_host_arrays_get_float8_wherever_the_kernel_runs():
    torch = pytest.importorskip("torch")
    x = np.float32([[896, -3]])

    values = ck.quantize_rows(x, float8).values

    assert (values.dtype, values.astype(float).tolist()) == (float8, [[448, -1.5]])
    assert ck.quantize_rows(torch.from_numpy(x), float8).values.dtype == torch.float8_e4m3fn


def test_refusals(device):
    x, point = device.put(np.ones(4)), device.put(np.ones(()))

    assert_refused(TypeError, "expected int8 or float8", lambda: ck.quantize_rows(x, np.uint8))
    assert_refused(TypeError, "dtype is None", lambda: ck.quantize_rows(x, None))
    assert_refused(np.exceptions.AxisError, "axis -1", lambda: ck.quantize_rows(point, np.int8))
