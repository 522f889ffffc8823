"""The suites: tables of cases, with the speed that each should reach."""

import math
import random
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks import costs
from benchmarks.arrays import DTYPES, LAYOUTS, Shape
from benchmarks.cases import (
    ACTIVATIONS,
    CHAINS,
    GATED,
    Case,
    activation,
    bitwise,
    embedding,
    fused,
    gated,
    norm,
    pad,
    replayed,
    search,
    trained,
)
from benchmarks.costs import Probe
from benchmarks.results import OURS, PEERS

FLOATS = ("f16", "bf16", "f32", "f64")
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
LEVEL = 1 / 1.03  # To lose by 3% or less.
LEVEL_WITH_ALL = dict.fromkeys(PEERS, LEVEL)


@dataclass(frozen=True)
class Settings:
    contenders: tuple[str, ...]
    pattern: str = ""
    smoke: bool = False
    seed: int = 0
    draws: int = 300


def _rows(dtype: str, width: int, nbytes: int = 2**28) -> Shape:
    return nbytes // DTYPES[dtype].itemsize // width, width


def _log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def large(settings: Settings) -> Iterable[Case]:
    table = [
        (0.95, norm("rms_norm", "bf16", (32768, 4096))),
        (0.95, norm("rms_norm", "bf16", (1048576, 128))),
        (0.95, norm("rms_norm", "bf16", (2048, 65536))),
        (0.95, norm("layer_norm", "f16", (131072, 768))),
        (0.88, norm("layer_norm", "f16", (16384, 5001))),
        (0.95, norm("layer_norm", "f32", (16384, 4096))),
        (0.95, norm("layer_norm", "f32", (4194304, 24))),
        (0.88, norm("layer_norm", "f16", (128, 256, 56, 56), axis=1)),
        (0.95, norm("add_rms_norm", "bf16", (16384, 8192))),
        (0.95, norm("add_layer_norm", "f16", (65536, 1024))),
        (0.88, embedding("f16", (131072, 768), "raise").aiming({"compile": 1.4})),
        (0.88, embedding("f16", (131072, 768), "fill").aiming({"compile": 1.4})),
        (0.95, pad("reflect", "f32", (256, 80, 3000), (200,))),
        (0.95, pad("reflect", "f16", (64, 512, 4097), (3,))),
        (0.95, pad("reflect", "f16", (32, 64, 256, 256), (1, 1))),
        (0.88, pad("reflect", "u8", (64, 3, 1024, 1024), (5, 5))),
        (0.95, activation("gelu", "f16", (16384, 8192))),
        (0.95, activation("silu", "bf16", (16384, 8192))),
        (0.95, activation("mish", "f16", (16384, 8192))),
        (0.95, activation("gelu", "f32", (8192, 8192))),
        (0.95, activation("gelu", "f64", (4096, 8192))),
        (0.88, activation("silu", "f16", (16384, 8191), "sliced")),
        (0.95, gated("swiglu", "bf16", (8192, 14336))),
        (0.70, search("argwhere", "bool", (268435456,), 0.01)),
        (0.70, search("argwhere", "bool", (67108864,), 0.5)),
        (0.70, search("argwhere", "f32", (8192, 8192), 0.1)),
        (0.70, search("argwhere", "u8", (512, 512, 512), 0.05)),
        (0.95, search("count_nonzero", "bool", (268435456,))),
        (0.95, search("count_nonzero", "f16", (134217728,))),
        (0.95, bitwise("bitwise_and", "u8", (268435456,))),
        (0.95, bitwise("bitwise_xor", "u8", (16384, 16384), "row")),
        (0.95, bitwise("left_shift", "i32", (67108864,), 3)),
    ]
    return [case.aiming({"copy": share} | LEVEL_WITH_ALL | case.targets) for share, case in table]


def small(settings: Settings) -> Iterable[Case]:
    table = [
        (1.2, norm("rms_norm", "bf16", (32, 4096))),
        (1.2, norm("layer_norm", "f16", (128, 768))),
        (2.0, norm("add_rms_norm", "bf16", (1, 4096))),
        (3.0, embedding("f16", (128, 768), "raise")),
        (3.0, embedding("f16", (128, 768), "fill")),
        (0.95, pad("reflect", "f32", (1, 480000), (200,))),
        (0.95, activation("relu", "f32", (4096,))),
        (2.0, gated("swiglu", "bf16", (8, 14336))),
        (1.5, search("argwhere", "f32", (10000,), 0.1)),
        (0.95, bitwise("bitwise_and", "i32", (4096,))),
    ]
    return [case.aiming({"torch": ratio}) for ratio, case in table]


def activations(settings: Settings) -> Iterable[Case]:
    for name in (*ACTIVATIONS, *GATED):
        for dtype in FLOATS:
            case = (gated if name in GATED else activation)(name, dtype, _rows(dtype, 8192))
            # Arithmetic, not memory, may limit float64.
            yield case.aiming({"torch": LEVEL} if dtype == "f64" else {"copy": 0.95})


def layouts(settings: Settings) -> Iterable[Case]:
    images = (32, 64, 256, 256)
    table = [
        (0.80, bitwise("bitwise_and", "u8", (16384, 16384), "transposed")),
        (0.80, bitwise("bitwise_and", "i32", (8192, 8192), "transposed")),
        (0.95, bitwise("bitwise_or", "i32", (8192, 8192), "row")),
        (0.95, bitwise("bitwise_or", "i32", (8192, 8192), "column")),
        (0.88, bitwise("bitwise_xor", "u8", (16384, 16383), "row")),
        (0.88, bitwise("bitwise_xor", "u8", (16384, 16383), "column")),
        (0.88, bitwise("bitwise_and", "u8", (268435456,), "misaligned")),
        (0.88, activation("gelu", "f16", (134217728,), "misaligned")),
        (0.88, activation("relu", "f32", (65536, 1023), "sliced")),
        (0.95, activation("silu", "bf16", (16384, 8192), "transposed")),
        (0.88, gated("swiglu", "bf16", (32768, 3420))),
        *[(0.95, pad(mode, "f16", images, (1, 1))) for mode in PAD_MODES if mode != "reflect"],
        (0.95, pad("reflect", "f32", (1, 67108864), (200,))),
        (0.88, pad("reflect", "f32", (2, 16, 128, 128, 128), (1, 1, 1))),
        (0.88, pad("reflect", "f16", (32, 256, 256, 64), (1, 1, 0))),
        (0.88, pad("reflect", "u8", (64, 1024, 1024, 3), (5, 5, 0))),
        (0.88, pad("edge", "f32", (8388608, 6), (1,))),
        (0.88, pad("constant", "f16", (4194304, 24), (4,))),
        (0.88, pad("wrap", "f32", (8192, 8191), (16,), "sliced")),
        *[(0.70, search("argwhere", "bool", (134217728,), d)) for d in (0, 0.001, 0.1, 0.9, 1)],
        (0.70, search("nonzero", "f16", (8192, 16384), 0.1)),
        (0.70, search("argwhere", "f32", (8192, 8191), 0.1, "sliced")),
        (None, search("argwhere", "f32", (8192, 8192), 0.1, "transposed")),
        *[(0.88, search("count_nonzero", "f32", (8192, 8192), axis=axis)) for axis in (0, 1)],
        (0.88, search("count_nonzero", "bool", (512, 1024, 512), axis=1)),
        (0.88, search("count_nonzero", "f16", (8388608, 16), axis=1)),
        (0.88, norm("rms_norm", "bf16", (32768, 32, 128), "of QKV")),
        (0.88, norm("rms_norm", "bf16", (32768, 4096), "misaligned")),
        (0.88, norm("layer_norm", "f32", (64, 96, 112, 112), axis=1)),
        (None, norm("rms_norm", "f32", (8192, 8192), "transposed")),
        # A row that no cluster holds is read twice, and its parameters are as long as it is.
        (None, norm("layer_norm", "f32", (16, 4194304))),
        (None, norm("rms_norm", "bf16", (4, 33554432))),
        (0.95, norm("rms_norm", "bf16", (32768, 4096), mixed=True)),
        (0.95, norm("layer_norm", "f16", (131072, 1024), mixed=True)),
        (0.95, norm("add_rms_norm", "bf16", (16384, 4096), mixed=True)),
    ]
    return [
        case.aiming(LEVEL_WITH_ALL | ({"copy": share} if share else {})) for share, case in table
    ]


def widths(settings: Settings) -> Iterable[Case]:
    powers = [2**n for n in range(3, 19)]
    of_models = [96, 384, 576, 768, 896, 1152, 1536, 2560, 2880, 3584, 5120, 7168, 12288, 18432]
    rng = random.Random(0)
    odd = [_log_uniform(rng, low, min(2 * low, 262143)) | 1 for low in powers[:-1]]
    return [
        norm(function, dtype, _rows(dtype, width)).aiming({"copy": 0.85})
        for function in ("rms_norm", "layer_norm")
        for dtype in ("bf16", "f32")
        for width in sorted(powers + of_models + odd)
    ]


def backward(settings: Settings) -> Iterable[Case]:
    for case in [
        norm("rms_norm", "bf16", (32768, 4096)),
        norm("rms_norm", "bf16", (1048576, 128)),
        norm("rms_norm", "bf16", (8192, 16384)),
        norm("layer_norm", "f16", (131072, 768)),
        norm("layer_norm", "f16", (16384, 5001)),
        norm("layer_norm", "f32", (16384, 4096)),
        norm("add_rms_norm", "bf16", (16384, 8192)),
        norm("add_layer_norm", "f16", (65536, 1024)),
        activation("gelu", "f16", (16384, 8192)),
        activation("silu", "bf16", (16384, 8192)),
        activation("mish", "f16", (16384, 8192)),
        activation("gelu", "f32", (8192, 8192)),
        gated("swiglu", "bf16", (8192, 14336), halves=False),
        gated("geglu", "bf16", (8192, 14336), halves=False),
    ]:
        yield trained(case, with_forward=False).aiming({"copy": 0.88})
        yield trained(case, with_forward=True).aiming(LEVEL_WITH_ALL)
    for case in [
        norm("rms_norm", "bf16", (32, 4096)),
        norm("layer_norm", "f16", (128, 768)),
        activation("gelu", "f16", (128, 768)),
        gated("swiglu", "bf16", (8, 14336), halves=False),
    ]:
        yield trained(case, with_forward=True).aiming({"torch": 1 / 1.1})


def fusion(settings: Settings) -> Iterable[Case | Probe]:
    for name in CHAINS:
        share = 0.70 if "argwhere" in name else 0.90
        for rows, targets in [(8, {"compile": 3.0}), (1024, {}), (32768, {"copy": share})]:
            case = fused(name, "bf16", (rows, 4096))
            yield case.aiming({"torch": 2.0, "compile": LEVEL} | targets)
    yield Probe("first call of a chain", costs.first_fused_calls)


def graphs(settings: Settings) -> Iterable[Case]:
    table = [
        (32, activation("relu", "f32", (4096,))),
        (32, activation("sigmoid", "bf16", (32, 4096))),
        (32, bitwise("bitwise_xor", "i32", (4096,))),
        # In float32, so that rounding does not build up along the chain and fail the check.
        (16, norm("rms_norm", "f32", (32, 4096))),
        (16, norm("layer_norm", "f32", (128, 768))),
        (16, norm("add_rms_norm", "f32", (1, 4096))),
        (16, gated("swiglu", "f32", (8, 14336), halves=False)),
    ]
    return [replayed(case, links).aiming({"torch": 1.0}) for links, case in table]


def other_costs(settings: Settings) -> Iterable[Probe]:
    return [
        Probe("import", costs.importing),
        Probe("first calls", costs.first_calls),
        Probe("new shapes", costs.new_shapes),
        Probe("scratch memory", costs.scratch_memory),
        Probe("many calls", costs.many_calls),
    ]


def drawn(settings: Settings) -> Iterable[Case]:
    rng = random.Random(settings.seed)
    for _ in range(settings.draws):
        ours = rng.choices(list(OURS), weights=(45, 45, 5, 5))[0]
        case = _draw(rng, ours)
        if ours not in settings.contenders:
            ours = "ck/torch"
        case = case.lacking("compile", "jax", "liger").entering(ours)
        yield case.aiming({"torch": 1 / 1.1, "cupy": 1 / 1.1})


def _draw(rng: random.Random, ours: str) -> Case:
    # JAX has no views and never returns memory; host arrays cross the bus.
    plain = ours in ("ck/jax", "ck/numpy")
    size = _log_uniform(rng, 1e3, 2e7 if plain else 5e8)
    layout = "dense" if plain or rng.random() < 0.6 else rng.choice(list(LAYOUTS)[1:])
    real = rng.choice(FLOATS if size <= 2e8 else FLOATS[:3])
    integer = rng.choice(("u8", "i16", "i32", "i64")[: 4 if size <= 2e8 else 3])

    def shape(narrowest: int = 8, widest: int = 65536) -> Shape:
        width = _log_uniform(rng, narrowest, min(widest, size // 8))
        width = width if rng.random() < 0.5 else 1 << round(math.log2(width))
        rows = max(size // width, 8)
        if rows < 64 or rng.random() < 0.5:
            return rows, width
        middle = _log_uniform(rng, 8, min(rows // 2, 1024))
        return rows // middle, middle, width

    def a_norm() -> Case:
        function = rng.choice(("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"))
        if function.startswith("add_"):  # On narrow rows, the sum's rounding would fail the check.
            return norm(function, real, shape(32), layout)
        extents = shape()
        axis = len(extents) - 2 if rng.random() < 0.25 else -1
        return norm(function, real, extents, layout, axis=axis)

    def an_activation() -> Case:
        if rng.random() < 0.2:
            return gated(rng.choice(list(GATED)), real, shape(), halves=rng.random() < 0.5)
        return activation(rng.choice(list(ACTIVATIONS)), real, shape(), layout)

    def a_pad() -> Case:
        extents = shape()
        margins = tuple(rng.randint(1, 7) for _ in range(rng.randint(1, len(extents) - 1)))
        return pad(rng.choice(PAD_MODES), rng.choice((real, integer)), extents, margins, layout)

    def a_search() -> Case:
        dtype, extents = rng.choice(("bool", real, integer)), shape()
        if rng.random() < 0.4:
            axis = rng.choice((None, *range(len(extents))))
            return search("count_nonzero", dtype, extents, 0.5, layout, axis=axis)
        density = rng.choice((0.001, 0.01, 0.1, 0.5, 0.9)[: 5 if size <= 1e8 else 3])
        return search(rng.choice(("argwhere", "nonzero")), dtype, extents, density, layout)

    def a_bitwise() -> Case:
        function = rng.choice(("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift"))
        others = ("", "", "row", "column", *(() if plain else ("transposed",)))
        other = 3 if function == "left_shift" else rng.choice(others)
        return bitwise(function, integer, shape(), other, layout)

    def an_embedding() -> Case:
        width = rng.choice((128, 384, 768, 1024))
        tokens = max(size // width, 1)
        tokens -= tokens % min(tokens, 512)
        return embedding(real, (tokens, width), rng.choice(("raise", "fill")))

    def a_chain() -> Case:
        return fused(rng.choice(list(CHAINS)), real, shape(64, 16384))

    def a_backward_pass() -> Case:
        return trained(rng.choice((a_norm, an_activation))(), with_forward=True)

    kinds = {a_norm: 5, an_activation: 4, a_pad: 3, a_search: 3, a_bitwise: 2, an_embedding: 1}
    kinds |= {a_chain: 2, a_backward_pass: 5 if ours == "ck/torch" else 0}
    return rng.choices(list(kinds), weights=list(kinds.values()))[0]()


SUITES: dict[str, Callable[[Settings], Iterable[Case | Probe]]] = {
    "large": large,
    "small": small,
    "activations": activations,
    "layouts": layouts,
    "widths": widths,
    "backward": backward,
    "fused": fusion,
    "graphs": graphs,
    "costs": other_costs,
    "random": drawn,
}


def jobs(suite: str, settings: Settings) -> list[Case | Probe]:
    """The same list in every process."""
    return [job for job in SUITES[suite](settings) if re.search(settings.pattern, job.name)]
