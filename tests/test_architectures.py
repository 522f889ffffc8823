"""Every skeleton and strategy builds with NVRTC, as planned for each architecture. Nothing runs."""

import re
import struct
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import cukern as ck
from cukern._plan import Target
from cukern._runtime import simulator, source
from tests.support.plans import features

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
compiler = pytest.importorskip("cukern._runtime.compiler")

pytestmark = pytest.mark.no_gpu

TARGETS = {
    "sm_75": Target(cluster_blocks=1, shared_bytes=64 << 10, multiprocessors=40),  # T4
    "sm_80": Target(cluster_blocks=1, shared_bytes=163 << 10, multiprocessors=108),  # A100
    "sm_90": Target(cluster_blocks=16, shared_bytes=227 << 10, multiprocessors=132),  # H100
    "sm_120": Target(cluster_blocks=8, shared_bytes=99 << 10, multiprocessors=170),  # RTX 5090
}
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


def zeros(dtype, *shape):
    return np.zeros(shape, dtype)


bf16, f16, f32, f64, u8 = (
    partial(zeros, dtype) for dtype in (ml_dtypes.bfloat16, "f2", "f4", "f8", "u1")
)


def build(kernel, architecture, assertion):
    """The compiler's log."""
    text = f"{source.assemble(kernel.source)}static_assert({assertion});\n"
    options = (*compiler.OPTIONS, *ADDED_BY_CUPY, f"-arch={architecture}", "--ptxas-options=-v")
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"generated.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    return log.decode()


@pytest.fixture(params=TARGETS)
def assert_builds(request, runtime, monkeypatch):
    """Builds the kernels of the calls made since it was last used. They must have `reached`."""
    target, planned = TARGETS[request.param], []
    monkeypatch.setattr(runtime, "target", target)
    monkeypatch.setattr(runtime, "launcher", lambda one: planned.append(one) or (lambda *_: None))
    monkeypatch.setattr(simulator._Mailbox, "wait", lambda *_: 0)

    def check(*reached):
        if target.cluster_blocks == 1:
            reached = [name.replace("kCluster", "kGrid") for name in reached]
        assert planned
        assert set(reached) <= features(planned)
        while planned:
            launch = planned.pop()
            packed = len(launch.layout) + struct.calcsize(f"={launch.kernel.slots}")
            whole = f"sizeof(cukern::Parameters) == {packed + -packed % 16}"
            log = build(launch.kernel, request.param, whole)
            assert "warning" not in log.lower(), log
            static = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
            assert static + launch.shared_bytes <= target.shared_bytes
            assert launch.cluster_blocks <= target.cluster_blocks

    return check


def test_map(assert_builds):
    ck.gelu(f16(4096))
    ck.swiglu(bf16(9, 200)[:, 1:], gate=bf16(9, 1))
    ck.mish(f64(100)[::-1])
    ck.left_shift(u8(100)[::2], 3)
    ck.geglu(f32(70, 70), gate=f32(70, 70).T)

    accesses = ("Aligned", "Shifted", "Uniform", "Reversed", "Strided")
    assert_builds("FlatTile", "TransposingTile", *[f"Access::k{access}" for access in accesses])


def test_rows_in_one_block(assert_builds):
    ck.layer_norm(f16(9, 768), f16(768), f16(768))
    ck.rms_norm(f64(9, 101))
    assert_builds("Scope::kWarp")

    ck.add_rms_norm(bf16(2, 5001), f32(2, 5001), bf16(5001))
    assert_builds("Scope::kBlock", "Route::kStaged")

    ck.rms_norm(f16(96, 999).T)
    ck.embedding_rms_norm(f16(30, 768), zeros(int, 30), mode="fill")
    ck.rms_norm(f32(2048, 16).T)
    assert_builds("Route::kSlab", "kMeasuring = 0", "cukern_embedding_rms_norm")


def test_rows_in_many_blocks(assert_builds):
    ck.rms_norm(bf16(2, 65537))
    assert_builds("Scope::kCluster")

    ck.layer_norm(f32(1, 300_000))
    ck.count_nonzero(u8(10**6))
    assert_builds("Scope::kGrid")


def test_across_rows(assert_builds):
    ck.count_nonzero(f32(7, 300), axis=0)
    ck.layer_norm(f32(256, 64), axis=0)
    ck.count_nonzero(f64(20_000, 16), axis=0)

    assert_builds("kAcross = true", "Scope::kWarp", "Scope::kBlock", "Scope::kGrid")


def test_embeddings(assert_builds):
    ck.embedding_layer_norm([f16(9, 384), f16(5, 384)], [zeros("i8", 2, 5), zeros("i4", 5)])

    assert_builds("RowTile")


def test_pad(assert_builds):
    ck.pad(u8(9, 100), 3)
    ck.pad(u8(9, 9, 3), ((1, 1), (1, 1), (0, 0)), "edge")
    ck.pad(f16(9, 100), ((0, 0), (3, 3)), "reflect")
    ck.pad(f32(100)[::-1], 3, "symmetric")
    ck.pad(zeros("c16", 100)[::2], 3, "wrap")

    modes = ("Constant", "Edge", "Reflect", "Symmetric", "Wrap")
    assert_builds("gather_packs", "move_packs", *[f"PadMode::k{mode}" for mode in modes])


def test_select(assert_builds):
    ck.argwhere(zeros(bool, 300, 400))
    ck.nonzero(bf16(9, 50)[:, 1:], size=5, dtype=np.int32, return_count=True)
    ck.flatnonzero(f32(300, 400).T)

    assert_builds("MarkingTile", "CrossMarkingTile", "cukern_scan", "cukern_expand")


def test_fusion_and_quantisation(assert_builds):
    @ck.fuse
    def block(x, residual, weight, scale):
        total = x + residual
        modulated = ck.rms_norm(total, weight) * (1 + scale)
        return *ck.quantize_rows(modulated, ml_dtypes.float8_e4m3fn), total

    block(bf16(2, 4096), bf16(2, 4096), bf16(4096), 0.5)
    ck.quantize_rows(f16(9, 256), np.int8)

    assert_builds("Route::kPerRow", "Scope::kWarp", "Scope::kBlock")


def test_backward(assert_builds):
    torch = pytest.importorskip("torch")

    def leaf(dtype, *shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    half, brain = torch.float16, torch.bfloat16
    for result in (
        ck.layer_norm(leaf(half, 9, 256), leaf(half, 256), leaf(half, 256)),
        ck.rms_norm(leaf(brain, 2, 8192), leaf(brain, 8192)),
        ck.geglu(leaf(half, 4096), gate=leaf(half, 4096)),
        ck.pad(leaf(half, 9, 100), 3, "reflect"),
    ):
        result.backward(torch.ones_like(result))

    names = ("layer_norm", "rms_norm", "geglu", "pad")
    assert_builds(*[f"cukern_{name}_backward" for name in names], "cukern_norm_backward_sum")


@pytest.mark.usefixtures("wide_indices")
def test_64_bit_indices(assert_builds):
    x = f32(9, 400)[:, 4:]

    ck.relu(x)
    ck.rms_norm(x)
    ck.pad(x, 1, "reflect")
    ck.argwhere(x)

    assert_builds("Index = long long")
