"""How threads share the rows of the row skeleton.

Along a row the choice depends on width, dtype and device alone, and so do the bits of a row's sums.
"""

from typing import NamedTuple

from cukern._layout import PACK_BYTES, WARP, ceil_div, ceil_pow2

MOST_WARPS = 16
SHARED_BLOCK_WARPS = 4  # In a block whose warps have rows of their own.
CHUNK_WARPS = 8
ELEMENT_PACKS = 24  # What a thread holds of a row that it takes an element at a time.
PORTABLE_CLUSTER = 8


class Strategy(NamedTuple):
    scope: str  # A `Scope` of row.cuh.
    lanes: int
    packs: int  # For each thread.
    members: int  # The threads of one warp that share a row.
    warps: int  # In a block.
    chunks: int = 1  # The blocks that share a row.
    rounds: int = 1  # The most tiles that a block takes in turn, reusing the weights.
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
        packs = ELEMENT_PACKS // 2 if width <= ELEMENT_PACKS // 2 else ELEMENT_PACKS
        return Strategy(
            "Warp", 1, packs, ceil_pow2(ceil_div(width, packs)), SHARED_BLOCK_WARPS, 1, 8
        )

    count = max(ceil_div(width, lanes), 1)
    if count <= 4 * WARP:
        # Two neighbouring members cover a whole 32-byte sector.
        members = min(max(ceil_pow2(ceil_div(count, 3)), 2), count, WARP)
        return Strategy("Warp", lanes, ceil_div(count, members), members, SHARED_BLOCK_WARPS)
    if count <= 8 * WARP * MOST_WARPS:
        fitting = [packs for packs in (4, 3) if count <= packs * WARP * MOST_WARPS] or [8]
        packs = min(fitting, key=lambda packs: -count % (packs * WARP))
        return Strategy("Block", lanes, packs, WARP, ceil_div(count, packs * WARP))

    warps = ceil_div(count, 8 * WARP)
    if warps > MOST_WARPS * cluster_blocks:
        return Strategy("Grid", lanes, 8, WARP, CHUNK_WARPS, ceil_div(warps, CHUNK_WARPS))
    chunks = min(ceil_div(warps, CHUNK_WARPS), max(PORTABLE_CLUSTER, ceil_div(warps, MOST_WARPS)))
    block_warps = ceil_div(warps, chunks)
    return Strategy("Cluster", lanes, 8, WARP, block_warps, ceil_div(warps, block_warps), 4)


def alone(width: int, itemsize: int) -> Strategy:
    """For one row and a sum in any order. Two kernels serve every width."""
    lanes = PACK_BYTES // itemsize
    warps = max(ceil_div(width, lanes * 4 * WARP), 1)
    if warps <= MOST_WARPS:
        return Strategy("Block", lanes, 4, WARP, warps, ragged=True)
    return Strategy("Grid", lanes, 8, WARP, CHUNK_WARPS, ceil_div(warps, 2 * CHUNK_WARPS))


def across(width: int, rows: int, itemsize: int) -> Strategy:
    """For packs that hold one column of several rows, where those lie side by side in memory."""
    lanes = min(PACK_BYTES // itemsize, ceil_pow2(rows))
    packs = 4 if width <= 4 else 8
    threads = max(ceil_div(width, packs), 1)  # For each row.
    # The fewer members, the longer the runs that a warp reads: 128 bytes for 4, 32 bytes for 16.
    fewest = max(WARP // ceil_pow2(ceil_div(rows, lanes)), 4)
    if threads <= fewest:
        return Strategy("Warp", lanes, packs, ceil_pow2(threads), SHARED_BLOCK_WARPS)
    for members, most_warps in ((4, CHUNK_WARPS), (8, MOST_WARPS), (16, MOST_WARPS)):
        members = max(members, fewest)
        if threads <= members * most_warps:
            return Strategy("Block", lanes, packs, members, ceil_div(threads, members))
    return Strategy(
        "Grid", lanes, packs, fewest, CHUNK_WARPS, ceil_div(threads, fewest * CHUNK_WARPS)
    )
