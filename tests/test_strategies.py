"""A few calls that between them take every path through the kernels, and check that they did.

compute-sanitizer runs these, so they launch no kernel but cukern's.
"""

import re
from pathlib import Path

import numpy as np
import pytest

import cukern as ck
from cukern._skeletons.row_routes import SLAB_WIDTH
from tests.support.accuracy import assert_identical
from tests.support.arrays import flipped, laid_out, random, shifted, sliced, stepped, transposed
from tests.support.norms import assert_is_norm, gathered_sum
from tests.support.plans import features, first_width

pytestmark = pytest.mark.strategies

aligned = np.array
REACHED = set()


def cases(names, *rows):
    """Parametrises a test. Each row starts with the features that its call must reach."""
    REACHED.update(word for row in rows for word in row[0].split(", "))
    ids = [re.sub(r"\w+::k| = \w+", "", row[0]).replace(", ", "-") for row in rows]
    return pytest.mark.parametrize(f"reaches, {names}", rows, ids=ids)


def assert_reached(launches, reaches):
    assert set(reaches.split(", ")) <= features(launches)


def first_row(values):
    return values[0].copy()


def first_column(values):
    return values[:, :1].copy()


def transposed_inside(values):
    return laid_out(values, order=(0, 2, 1), offset=1)


@cases(
    "shape, lay_b, lay_out",
    ("FlatTile, Access::kAligned, Route::kLinear", (5003,), aligned, aligned),
    ("Access::kShifted", (5003,), shifted, shifted),
    ("Access::kReversed", (5003,), flipped, flipped),
    ("Access::kStrided", (5003,), stepped, stepped),
    ("Access::kUniform", (37, 131), first_column, aligned),
    ("Route::kUnravelled, Access::kAligned", (37, 128), first_row, aligned),
    ("Route::kUnravelled, Access::kShifted", (37, 131), sliced, sliced),
    ("Route::kUnravelled", (700, 3), sliced, sliced),
    ("TransposingTile, Route::kTransposed", (136, 264), transposed, aligned),
    ("TransposingTile, Access::kShifted", (2, 131, 45), transposed_inside, sliced),
)
def test_map(device, rng, launches, reaches, shape, lay_b, lay_out):
    a, b = random(rng, shape, np.int16), lay_b(random(rng, shape, np.int16))
    out = device.put(lay_out(np.zeros_like(a)))

    ck.bitwise_xor(device.put(a), device.put(b), out=out)

    assert_identical(device.get(out), a ^ b)
    assert_reached(launches, reaches)


def along(scope, extra=0):
    return (37 if scope == "Warp" else 2, first_width(scope, 4) + extra), -1


def across(scope, rows):
    return (first_width(scope, 4, rows_across=rows) + 1, rows), 0


def check_add_layer_norm(device, rng, shape, axis, lay=aligned):
    x, residual = (lay(random(rng, shape, np.float32)) for _ in range(2))
    x[0] *= 1e30  # Takes the path that rescales.
    weight, bias = (random(rng, shape[axis], np.float32) for _ in range(2))

    normed, total = ck.add_layer_norm(*map(device.put, (x, residual, weight, bias)), axis=axis)

    assert_identical(device.get(total), x + residual)
    assert_is_norm(device.get(normed), "layer_norm", x + residual, weight, bias, axis=axis)


@cases(
    "shape, axis, lay",
    ("RowTile, Scope::kWarp", *along("Warp"), aligned),
    ("Scope::kWarp, Route::kStaged", *along("Warp", 1), aligned),
    ("Scope::kWarp, Access::kStrided", *along("Warp"), stepped),
    ("Scope::kBlock, Lookahead", *along("Block"), aligned),
    ("Scope::kBlock, Route::kStaged", *along("Block", 1001), shifted),
    ("Scope::kBlock, Access::kReversed", *along("Block", 1001), flipped),
    ("Scope::kWarp, Route::kSlab, SlabTiles", (301, 101), -1, transposed),
    ("Scope::kBlock, Route::kSlab", (301, first_width("Block", 4) + 1), -1, transposed),
    ("Route::kSlab, kMeasuring = 0, kAcross = true", (301, SLAB_WIDTH + 1), -1, transposed),
    ("Scope::kWarp, Lookahead", (2001, 13), -1, aligned),
    ("Scope::kGrid, WholeBlock", (2, 600_001), -1, aligned),
    ("Scope::kWarp, kAcross = true", (7, 300), 0, aligned),
    ("Scope::kBlock, kAcross = true", *across("Block", 44), aligned),
    ("kLanes = 1, kAcross = true", (2, 300, 49), 1, aligned),
    ("Scope::kGrid, kAcross = true, QuarterWarp", *across("Grid", 20), aligned),
)
def test_rows(device, rng, launches, reaches, shape, axis, lay):
    check_add_layer_norm(device, rng, shape, axis, lay)

    assert_reached(launches, reaches)


def test_a_block_stores_its_rows_through_a_slab(device, rng, launches):
    x = transposed(random(rng, (301, first_width("Block", 4) + 1), np.float32))

    assert_is_norm(device.get(ck.layer_norm(device.put(x))), "layer_norm", x)

    assert len(launches) == 1
    assert_reached(launches, "Scope::kBlock, Route::kSlab")


@cases(
    "shape, axis",
    ("Scope::kCluster", *along("Cluster")),
    ("Scope::kCluster, Route::kStaged", *along("Cluster", 1)),
    ("Scope::kCluster, Access::kShifted", (2, 100_001), -1),  # With more packs to a thread.
)
def test_rows_in_clusters(device, rng, runtime, launches, reaches, shape, axis):
    if runtime.target.cluster_blocks == 1:
        pytest.skip("needs sm_90 or later")

    check_add_layer_norm(device, rng, shape, axis)

    assert_reached(launches, reaches)


@pytest.mark.usefixtures("without_clusters")
def test_long_rows_without_clusters(device, rng, launches):
    check_add_layer_norm(device, rng, *along("Cluster", 1))

    assert_reached(launches, "Scope::kGrid")
    assert all(launch.cluster_blocks == 1 for launch in launches)
    assert all(launch.shared_bytes <= 64 << 10 for launch in launches)


@cases("width", ("Scope::kWarp", 96), ("Scope::kBlock", first_width("Block", 2) + 1001))
def test_embeddings(device, rng, launches, reaches, width):
    tables = [random(rng, (rows, width), np.float16) for rows in (10, 5)]
    indices = [np.array([[9, 0, 10, 3, -1]] * 2), np.arange(5, dtype=np.int32)]
    out = device.put(np.zeros((2, 5, width), np.float16))

    with pytest.raises(IndexError):
        ck.embedding_rms_norm([*map(device.put, tables)], [*map(device.put, indices)], out=out)

    assert_is_norm(device.get(out), "rms_norm", gathered_sum(tables, indices))
    assert_reached(launches, reaches)


@cases(
    "shape, axis",
    ("Route::kPerRow, Scope::kWarp", (37, 100), 1),
    ("Route::kPerRow, kAcross = true", (100, 37), 0),
    ("cukern_count_nonzero_merge", (300_001,), None),
)
def test_counts(device, rng, launches, reaches, shape, axis):
    x = random(rng, shape, bool)

    counts = ck.count_nonzero(device.put(x), axis)

    assert_identical(device.get(counts), np.int64(np.count_nonzero(x, axis)))
    assert_reached(launches, reaches)


@cases(
    "mode, shape, widths, lay",
    ("gather_packs", "constant", (301, 6), ((1, 0), (2, 1)), shifted),
    ("PadMode::kConstant, move_packs", "constant", (9, 1001), ((1, 2), (3, 40)), aligned),
    ("PadMode::kEdge", "edge", (20, 30, 3), ((1, 1), (2, 2), (0, 0)), shifted),
    ("PadMode::kReflect, Access::kShifted", "reflect", (9, 1001), ((0, 0), (200, 200)), sliced),
    ("PadMode::kSymmetric, Access::kReversed", "symmetric", (9, 101), ((20, 1), (3, 300)), flipped),
    ("PadMode::kWrap, Access::kStrided", "wrap", (9, 101), ((1, 2), (3, 4)), stepped),
)
def test_pad(device, rng, launches, reaches, mode, shape, widths, lay):
    x = lay(random(rng, shape, np.uint16))

    padded = ck.pad(device.put(x), widths, mode)

    assert_identical(device.get(padded), np.pad(x, widths, mode))
    assert_reached(launches, reaches)


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 1])
@cases(
    "shape, lay",
    ("MarkingTile", (30, 41), aligned),
    ("cukern_scan", (300, 401), aligned),
    ("CrossMarkingTile, cukern_tally_words", (300, 401), transposed),
)
def test_select(device, rng, launches, reaches, shape, lay, density):
    x = lay(rng.random(shape) < density)
    size = x.size // 4

    points = ck.argwhere(device.put(x))
    (rows, _), count = ck.nonzero(device.put(sliced(x)), size=size, return_count=True)

    assert_identical(device.get(points), np.argwhere(x))
    assert_identical(device.get(rows), np.append(np.nonzero(x)[0], [-1] * size)[:size])
    assert device.get(count) == x.sum()
    assert_reached(launches, reaches)


@pytest.mark.usefixtures("wide_indices")
def test_every_skeleton_with_64_bit_indices(device, rng, launches):
    x = sliced(random(rng, (2, 131, 145), np.int16) // 4096)
    on_device, turned = device.put(x), device.put(transposed(x))

    assert_identical(device.get(ck.invert(on_device)), ~x)
    assert_identical(device.get(ck.bitwise_and(on_device, turned)), x)
    assert_identical(device.get(ck.pad(on_device, 3, "reflect")), np.pad(x, 3, "reflect"))
    assert_identical(device.get(ck.argwhere(on_device)), np.argwhere(x))
    assert_identical(device.get(ck.argwhere(turned)), np.argwhere(x))
    assert device.get(ck.count_nonzero(on_device)) == np.count_nonzero(x)
    for shape, axis in (along("Warp", 1), along("Cluster", 1), across("Block", 45)):
        check_add_layer_norm(device, rng, shape, axis)

    assert all("Index = long long" in features([launch]) for launch in launches)


def test_the_cases_above_name_every_strategy():
    folder = Path(__file__).parents[1] / "cuda_src"
    text = re.sub("//.*", "", "".join(path.read_text() for path in folder.rglob("*.cuh")))
    enums = re.findall(r"enum class (Access|Route|Scope|PadMode) \{(.*?)\}", text, re.DOTALL)

    declared = {f"{name}::{value}" for name, body in enums for value in re.findall(r"\w+", body)}

    assert len(enums) == 4
    assert declared <= REACHED
