"""The order in which the blocks of a row kernel take their tiles: see row_loops.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

from cukern._layout import WARP, Ints, ceil_div
from cukern._program.codegen import Mode, Writer
from cukern._skeletons.row_routes import Rows, Shared
from cukern._skeletons.row_strategy import Strategy

LOOKAHEAD_BYTES = 2 << 20  # What the memory delivers within a microsecond.


class Loop(NamedTuple):
    kind: str
    prefetched: Ints = ()

    def around(self, writer: Writer) -> list[str]:
        """The writer's lines, as the body of this loop."""
        slabs = [name for name, mode in writer.modes.items() if mode.route == "Slab"]
        return [
            *(f"p.{x}_strides.copy_in(p.{x}, p.geometry);" for x in slabs if x[0] == "x"),
            "p.loop.run<Tile>(p.geometry, [&](Tile& tile, const Tile& next) {",
            *(f"  next.prefetch(p.x{slot}, p.x{slot}_strides);" for slot in self.prefetched),
            *(f"  {line}" for line in writer.lines[1:]),
            "});",
            *(f"p.{y}_strides.copy_out(p.{y}, p.geometry);" for y in slabs if y[0] == "y"),
        ]


class Grid(NamedTuple):
    blocks: int
    loop: Loop | None = None
    fields: Ints = ()  # The loop's.


def unlooped(height: int, strategy: Strategy, rows_per_pack: int = 1) -> Grid:
    return Grid(ceil_div(height, strategy.tile_rows * rows_per_pack) * strategy.chunks)


def choose(rows: Rows, modes: Sequence[Mode], shared: Shared) -> Grid:
    strategy = rows.strategy
    if shared.slabs:
        each = shared.slab_rows // strategy.tile_rows
        return Grid(ceil_div(rows.height, shared.slab_rows), Loop("SlabTiles"), (each,))
    grid = unlooped(rows.height, strategy)
    if rows.program.tables:  # Where a later row lies is not known until its id is read.
        return grid
    # Short rows of whole packs are summed too quickly to gain from it.
    is_slow = strategy.members == WARP or strategy.lanes == 1
    if is_slow and strategy.scope != "Grid" and rows.program.statistics[0].passes > 1:
        return _looking_ahead(rows, modes, grid)
    return grid


def _looking_ahead(rows: Rows, modes: Sequence[Mode], plain: Grid) -> Grid:
    itemsizes = {
        slot: rows.arrays[i].dtype.itemsize
        for i, (slot, (access, route)) in enumerate(zip(rows.program.arrays, modes))
        if access in ("Aligned", "Shifted") and route != "Unravelled"
        if any(rows.strides[i]) and rows.is_one_span(i)
    }
    strategy = rows.strategy
    # A thread with so many packs of several arrays has no registers for it.
    if not itemsizes or (len(itemsizes) > 1 and strategy.scope == "Cluster" and strategy.packs > 8):
        return plain
    tile_bytes = strategy.tile_rows * rows.width * sum(itemsizes.values())
    distance = ceil_div(LOOKAHEAD_BYTES * strategy.chunks, tile_bytes)
    return Grid(plain.blocks, Loop("Lookahead", tuple(itemsizes)), (distance,))
