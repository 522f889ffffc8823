"""Whether the blocks of a row kernel take several tiles each, and how: see row_loops.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

from cukern._layout import WARP, Ints, ceil_div, ceil_pow2, divisor
from cukern._plan import ArraySpec
from cukern._program.codegen import Mode, Writer
from cukern._skeletons.row_routes import Rows, Shared
from cukern._skeletons.row_strategy import Strategy

LEAST_WARPS = 128  # For each multiprocessor, before a block takes several rounds.
MOST_SWEEPS = 8
ROWS_PER_SWEEP = 4  # That a group of threads can expect in its batch.
CACHE_SHARE = 4  # A sweep's part of a table may fill a quarter of the L2 cache.


class Loop(NamedTuple):
    kind: str
    kept: Ints = ()  # The slots that are read once, into registers.
    prefetched: Ints = ()
    ids: Ints = ()

    def around(self, writer: Writer) -> list[str]:
        """The writer's lines, as the body of this loop."""
        slabs = [name for name, mode in writer.modes.items() if mode.route == "Slab"]
        ids = "".join(f"p.x{slot}, p.x{slot}_strides, " for slot in self.ids)
        return [
            *writer.lines[: writer.preamble],
            *(f"p.{x}_strides.copy_in(p.{x}, p.geometry);" for x in slabs if x[0] == "x"),
            f"p.loop.run<Tile>(p.geometry, {ids}[&](Tile& tile, const Tile& next) {{",
            *(f"  next.prefetch(p.x{slot}, p.x{slot}_strides);" for slot in self.prefetched),
            *(f"  {line}" for line in writer.lines[writer.preamble :]),
            "});",
            *(f"p.{y}_strides.copy_out(p.{y}, p.geometry);" for y in slabs if y[0] == "y"),
        ]


class Grid(NamedTuple):
    blocks: int
    loop: Loop | None = None
    fields: Ints = ()  # The loop's.


def unlooped(height: int, strategy: Strategy, rows_per_pack: int = 1) -> Grid:
    return Grid(ceil_div(height, strategy.tile_rows * rows_per_pack) * strategy.chunks)


def choose(
    rows: Rows, modes: Sequence[Mode], shared: Shared, tables: Sequence[ArraySpec], bits: int
) -> Grid:
    strategy = rows.strategy
    if shared.slabs:
        each = shared.slab_rows // strategy.tile_rows
        return Grid(ceil_div(rows.height, shared.slab_rows), Loop("SlabTiles"), (each,))
    grid = unlooped(rows.height, strategy)
    if rows.program.ids and strategy.members == WARP and strategy.chunks == 1:
        grid = _in_sweeps(rows, tables, grid, bits)
    if strategy.rounds > 1 and not grid.loop:
        grid = _in_rounds(rows, modes, grid)
    return grid


def _in_rounds(rows: Rows, modes: Sequence[Mode], plain: Grid) -> Grid:
    program, strategy = rows.program, rows.strategy
    kept, prefetched = [], []
    for i, (slot, (access, route)) in enumerate(zip(program.arrays, modes)):
        if any(rows.strides[i]):
            if access in ("Aligned", "Shifted") and route != "Unravelled" and rows.is_one_span(i):
                prefetched.append(slot)
        elif _keeps(strategy) and slot not in (*program.tables, *program.ids.values()):
            kept.append(slot)
    warps = plain.blocks * strategy.warps // rows.target.multiprocessors
    rounds = max(min(strategy.rounds, warps // LEAST_WARPS), 1)
    blocks = ceil_div(plain.blocks // strategy.chunks, rounds) * strategy.chunks
    return Grid(blocks, Loop("Rounds", tuple(kept[:2]), tuple(prefetched)), (plain.blocks,))


def _keeps(strategy: Strategy) -> bool:
    return strategy.lanes == 1


def _in_sweeps(rows: Rows, tables: Sequence[ArraySpec], plain: Grid, bits: int) -> Grid:
    slot, table = max(zip(rows.program.tables, tables), key=lambda pair: pair[1].span_bytes)
    sweeps = ceil_pow2(ceil_div(table.span_bytes * CACHE_SHARE, rows.target.cache_bytes))
    if not 1 < sweeps <= MOST_SWEEPS or rows.height < table.shape[0]:  # Else few ids repeat.
        return plain
    batch = min(sweeps * ROWS_PER_SWEEP, WARP)
    blocks = ceil_div(plain.blocks, batch)
    loop = Loop("Sweeps", ids=(rows.program.ids[slot],))
    return Grid(blocks * sweeps, loop, (*divisor(blocks, bits), sweeps, batch))
