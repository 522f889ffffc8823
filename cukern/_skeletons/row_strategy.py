"""How threads share the rows of the row skeleton.

Along a row the choice depends on width, dtype and device alone, and so do the bits of a row's sums.
"""

from typing import NamedTuple

from cukern._layout import PACK_BYTES, WARP, ceil_div, ceil_pow2

MOST_WARPS = 16
SHARED_BLOCK_WARPS = 4  # In a block whose warps have rows of their own.
CHUNK_WARPS = 8
ELEMENT_PACKS = 24  # What a thread holds of a row that it takes an element at a time.
SMALL = 1 << 21  # Elements that take less time to read than a launch does.
RESIDENT_WARPS = 32  # In a multiprocessor, at 64 registers to a thread.


class Strategy(NamedTuple):
    scope: str  # A `Scope` of row.cuh.
    lanes: int
    packs: int  # For each thread.
    members: int  # The threads of one warp that share a row.
    warps: int  # In a block.
    chunks: int = 1  # The blocks that share a row.
    ragged: bool = False  # Whether the kernel allows for a partly filled pack, at any width.

    @property
    def tile_rows(self) -> int:
        """The rows that a block takes at a time, where packs run along them."""
        return WARP // self.members * (self.warps if self.scope == "Warp" else 1)


def along(width: int, itemsize: int, cluster_blocks: int) -> Strategy:
    """For packs that run along a row."""
    lanes = PACK_BYTES // itemsize
    if width % lanes and width <= ELEMENT_PACKS * WARP:
        # A narrow row would leave too much of its last pack empty.
        if width <= ELEMENT_PACKS:  # RowTile::kWholePacks counts on two thirds being filled.
            packs = min([packs for packs in (1, 2, 4, 8, 12, 16, ELEMENT_PACKS) if packs >= width])
            return Strategy("Warp", 1, packs, 1, 2 * SHARED_BLOCK_WARPS)
        members = ceil_pow2(ceil_div(width, ELEMENT_PACKS))
        return Strategy("Warp", 1, ELEMENT_PACKS, members, SHARED_BLOCK_WARPS)

    count = max(ceil_div(width, lanes), 1)
    if count == 1:  # Blocks start at a limited rate, so none may be tiny.
        return Strategy("Warp", lanes, 1, 1, 2 * SHARED_BLOCK_WARPS)
    if count <= 6 * WARP:
        # The members of a row take whole 32-byte sectors.
        members = 1 if count == 2 else min(max(ceil_pow2(ceil_div(count, 3)), 2), WARP)
        packs = ceil_div(count, members)
        return Strategy("Warp", lanes, 6 if packs == 5 else packs, members, SHARED_BLOCK_WARPS)

    warps = ceil_div(count, 8 * WARP)
    if warps <= MOST_WARPS:
        fitting = [
            Strategy("Block", lanes, packs, WARP, ceil_div(count, packs * WARP))
            for packs, most_warps in ((4, CHUNK_WARPS), (6, MOST_WARPS), (8, MOST_WARPS))
            if count <= packs * WARP * most_warps
        ]
        # A row takes as long as a thread's packs do, and so many rows are resident at a time.
        return min(fitting, key=lambda block: block.packs / (RESIDENT_WARPS // block.warps))
    for blocks in (8, 16):
        # Realigning takes registers, so an odd row does better with half as many threads.
        packs = ceil_div(count, blocks * CHUNK_WARPS * WARP)
        if width % lanes and 10 <= packs <= 14 and blocks <= cluster_blocks:
            chunks = ceil_div(count, packs * CHUNK_WARPS * WARP)
            return Strategy("Cluster", lanes, packs, WARP, CHUNK_WARPS, chunks)
    sizes = [size for size in (8, 4, MOST_WARPS) if warps <= size * cluster_blocks]
    if not sizes:
        return Strategy("Grid", lanes, 8, WARP, CHUNK_WARPS, ceil_div(warps, CHUNK_WARPS))
    size = min(sizes, key=lambda size: -warps % size)
    return Strategy("Cluster", lanes, 8, WARP, size, ceil_div(warps, size))


def alone(width: int, itemsize: int) -> Strategy:
    """For one row and a sum in any order. Two kernels serve every width."""
    lanes = PACK_BYTES // itemsize
    warps = max(ceil_div(width, lanes * 4 * WARP), 1)
    if warps <= MOST_WARPS:
        return Strategy("Block", lanes, 4, WARP, warps, ragged=True)
    return Strategy("Grid", lanes, 8, WARP, CHUNK_WARPS, ceil_div(warps, 2 * CHUNK_WARPS))


def across(width: int, rows: int, itemsize: int, held: bool = True, run: int = 0) -> Strategy:
    """For packs that hold one column of several rows, which lie side by side in each `run`.

    A row that is `held` for a second pass needs registers for its statistics as well.
    """
    lanes = _lanes_across(rows, itemsize, held)
    if held and run % lanes and run > WARP and WARP < width <= 512 and itemsize < 8:
        # Realigning such short packs would cost more than they save.
        members = ceil_div(width, 16 * MOST_WARPS)
        return Strategy("Block", 1, 16, members, ceil_div(width, 16 * members))

    packs = 4 if width <= 4 else 8 if width <= 32 or (held and itemsize > 2) else 16
    packs = 32 if width > 512 and not held else packs
    threads = max(ceil_div(width, packs), 1)  # For each row.
    least = _least_members(rows, lanes)
    fewest = max(least, 4)
    if threads <= fewest:
        return Strategy("Warp", lanes, packs, ceil_pow2(threads), SHARED_BLOCK_WARPS)
    blocks = [(1, 6), (4, 12 if held else 8)]
    if held or width * rows < SMALL:  # Shorter runs, to save a second read or a second launch.
        blocks += [(8, 16), (lanes * itemsize, 16)]
    for members, most_warps in blocks:
        members = max(members, least)
        if threads <= members * most_warps:
            return Strategy("Block", lanes, packs, members, ceil_div(threads, members))
    return _grid(width, lanes, packs, fewest)


def storing_across(width: int, rows: int, itemsize: int) -> Strategy:
    """For a launch that is given the rows' statistics."""
    lanes = _lanes_across(rows, itemsize, held=True)
    return _grid(width, lanes, 4, _least_members(rows, lanes))


def _lanes_across(rows: int, itemsize: int, held: bool) -> int:
    return min(PACK_BYTES // itemsize, ceil_pow2(rows), 4 if held else PACK_BYTES)


def _least_members(rows: int, lanes: int) -> int:
    """The fewer members, the longer the runs that a warp reads, while it has rows for its seats."""
    return max(WARP // ceil_pow2(ceil_div(rows, lanes)), 1)


def _grid(width: int, lanes: int, packs: int, members: int) -> Strategy:
    chunks = ceil_div(width, packs * members * CHUNK_WARPS)
    return Strategy("Grid", lanes, packs, members, CHUNK_WARPS, chunks)
