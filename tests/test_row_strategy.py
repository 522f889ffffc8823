"""The choice of strategy for rows: its invariants, and right results on both sides of each switch.

The thresholds are found by scanning, so these tests follow any retuning.
"""

from functools import partial

import numpy as np
import pytest

import cukern as ck
from cukern._layout import PACK_BYTES, WARP
from cukern._skeletons.row_strategy import MOST_WARPS, across, alone, along
from tests.support.arrays import bfloat16, random
from tests.support.norms import assert_is_norm
from tests.support.plans import SCOPES, thresholds

WIDTHS = sorted({*range(3000), *(int(1.01**n) for n in range(1900))})


def assert_is_legal(strategy, width, cluster_blocks, lanes_along):
    assert strategy.scope in SCOPES
    assert strategy.members in (1, 2, 4, 8, 16, 32)
    assert 1 <= strategy.warps <= MOST_WARPS
    assert strategy.chunks == 1 or strategy.scope in ("Cluster", "Grid")
    assert strategy.scope != "Cluster" or 1 < strategy.chunks <= cluster_blocks
    threads = strategy.members * (1 if strategy.scope == "Warp" else strategy.warps)
    chunk = threads * strategy.packs * lanes_along
    assert chunk * strategy.chunks >= width
    assert chunk * (strategy.chunks - 1) < max(width, 1), "the last chunk is empty"


@pytest.mark.parametrize("cluster_blocks", [1, 8, 16])
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
def test_strategies_along_a_row_cover_it_with_a_legal_launch(itemsize, cluster_blocks):
    for width in WIDTHS:
        strategy = along(width, itemsize, cluster_blocks)

        assert_is_legal(strategy, width, cluster_blocks, strategy.lanes)
        assert strategy.lanes * itemsize <= PACK_BYTES
        assert strategy.scope == "Warp" or strategy.members == WARP


@pytest.mark.parametrize("rows", [1, 2, 3, 17, 64, 1001, 10**6])
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("held", [False, True])
def test_strategies_across_rows_cover_them_with_a_legal_launch(itemsize, rows, held):
    for width in WIDTHS:
        strategy = across(width, rows, itemsize, held, run=rows)

        assert_is_legal(strategy, width, 1, 1)
        assert strategy.lanes * itemsize <= PACK_BYTES


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
def test_one_row_of_any_width_takes_one_of_two_kernels(itemsize):
    for width in WIDTHS:
        strategy = alone(width, itemsize)

        assert_is_legal(strategy, width, 1, strategy.lanes)
    assert len({kind(alone(width, itemsize)) for width in WIDTHS}) == 2


@pytest.mark.parametrize("itemsize", [2, 4])
def test_a_row_of_16384_stays_on_chip_without_clusters(itemsize):
    assert all(along(width, itemsize, 1).scope != "Grid" for width in range(16384 + 1))


def kind(strategy):
    """What makes a different kernel."""
    return strategy.scope, strategy.lanes, strategy.packs, strategy.members


def both_sides(choose, widths):
    return sorted({w for pair in thresholds(lambda w: kind(choose(w)), widths) for w in pair})


WHOLE_PACKS = both_sides(lambda width: along(width, 2, 16), range(8, 600_000, 8))
ODD = both_sides(lambda width: along(width, 2, 16), range(1, 2000, 2))
LONG_ODD = both_sides(lambda width: along(width, 2, 16), range(140_001, 240_000, 2))
ACROSS = [
    (width, rows)
    for rows, most in [(72, 5000), (71, 520)]
    for width in both_sides(partial(across, rows=rows, itemsize=2, run=rows), range(1, most))
]


@pytest.mark.parametrize("width", WHOLE_PACKS + ODD + LONG_ODD)
def test_rows_are_right_on_both_sides_of_each_threshold(device, rng, width):
    x = random(rng, (131 if width < 1000 else 2, width), bfloat16)

    assert_is_norm(device.get(ck.layer_norm(device.put(x))), "layer_norm", x)


@pytest.mark.parametrize("shape", ACROSS, ids=str)
def test_columns_are_right_on_both_sides_of_each_threshold(device, rng, shape):
    x = random(rng, shape, np.float16)

    assert_is_norm(device.get(ck.layer_norm(device.put(x), axis=0)), "layer_norm", x, axis=0)
