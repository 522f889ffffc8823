"""Which arrays of a row kernel pass through shared memory, where packs run along the rows."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from cukern._layout import PACK_BYTES, WARP, Ints, Merged, ceil_div
from cukern._plan import ArraySpec, Target
from cukern._program.codegen import Mode
from cukern._program.program import Program
from cukern._skeletons.row_strategy import Strategy

_STATIC_BYTES = 8 << 10  # More than any row kernel declares.
# A slab has enough rows for runs of RUN_BYTES across them, if slabs then take at most ROOMY_BYTES.
# For runs of LEAST_RUN_BYTES they may take all there is.
RUN_BYTES, LEAST_RUN_BYTES, ROOMY_BYTES = 64, 16, 48 << 10
SECTOR_BYTES = 32
SLAB_WIDTH = ROOMY_BYTES // SECTOR_BYTES


class Rows(NamedTuple):
    """The work of a row kernel."""

    program: Program
    arrays: Sequence[ArraySpec]  # The inputs, then the results.
    strides: Sequence[Ints]  # Each array's, from row to row.
    height: int
    width: int
    strategy: Strategy
    target: Target

    def is_one_span(self, array: int) -> bool:
        """Whether all that a warp holds of an array with contiguous rows is contiguous."""
        return self.strategy.members == WARP or self.strides[array] == (self.width,)


class Shared(NamedTuple):
    """A block's dynamic shared memory."""

    bytes: int
    staging_bytes: int  # For each warp.
    slab_rows: int = 0
    slabs: Mapping[int, Ints] = {}  # An offset and a pitch, by the number of the array.


UNSHARED = Shared(0, 0)


def room_in(target: Target) -> int:
    """The dynamic shared memory that a block can have."""
    return target.shared_bytes - _STATIC_BYTES


def staging_bytes(thread_bytes: int) -> int:
    """The size of a warp's `Staging`."""
    return _whole_packs(WARP * thread_bytes) + PACK_BYTES


def would_scatter(rows: Merged, columns: Merged, itemsize: int) -> bool:
    """Whether the last array is transposed, and its rows so long that a block could write only a
    part of each sector."""
    (heights, downs), (widths, alongs) = rows, columns
    if downs[-1][0] != 1 or alongs[-1][0] <= 1 or heights[0] * itemsize < SECTOR_BYTES:
        return False
    slabs = max([steps[0] for steps in downs].count(1) - 1, 1)  # The last takes over another's.
    return slabs * prod(widths) > SLAB_WIDTH


def reroute(rows: Rows, modes: list[Mode]) -> Shared:
    """Changes the `modes` of the arrays whose accesses shared memory widens."""
    strategy, inputs = rows.strategy, len(rows.program.arrays)
    room = room_in(rows.target)
    staging, transposed = 0, []
    for i, (access, route) in enumerate(modes):
        if route != "Linear" or (access == "Aligned" and strategy.lanes > 1):
            continue
        if access == "Strided" and rows.strides[i][0] == 1 and strategy.chunks == 1:
            transposed.append(i)
            continue
        itemsize = rows.arrays[i].dtype.itemsize
        if strategy.lanes == 1 and itemsize < PACK_BYTES:
            narrow = access == "Aligned" and any(rows.strides[i])
        else:
            narrow = access == "Shifted" and i >= inputs and strategy.members == WARP
        size = staging_bytes(strategy.packs * strategy.lanes * itemsize)
        if narrow and size * strategy.warps <= room and rows.is_one_span(i):
            modes[i] = Mode(access, "Staged")
            staging = max(staging, size)

    shared = Shared(staging * strategy.warps, staging)
    if transposed and all([mode.route != "Unravelled" for mode in modes]):
        slabs = _with_slabs(shared, rows, transposed, room)
        if slabs.slab_rows > 1 and slabs.bytes <= room:
            for i in transposed:
                modes[i] = Mode("Strided", "Slab")
            return slabs
    return shared


def _with_slabs(shared: Shared, rows: Rows, arrays: Sequence[int], room: int) -> Shared:
    program, sizes = rows.program, [array.dtype.itemsize for array in rows.arrays]
    first, inputs = arrays[0], len(program.arrays)
    # When the last result is written the inputs are done with, so it can take over a slab.
    last = inputs + program.results.index(program.values[-1])
    heir = last if first < inputs and last in arrays and sizes[last] == sizes[first] else None

    def laid_out(count: int) -> Shared:
        slabs: dict[int, Ints] = {}
        end = shared.bytes
        for i in arrays:
            unit = max(rows.strategy.lanes, 4 // sizes[i])
            pitch = (ceil_div(rows.width, unit) | 1) * unit
            slabs[i] = slabs[first] if i == heir else (end, pitch)
            end += 0 if i == heir else _whole_packs(count * pitch * sizes[i])
        return Shared(end, shared.staging_bytes, count, slabs)

    count = rows.strategy.tile_rows
    most = min(rows.height // rows.target.multiprocessors, WARP, RUN_BYTES // sizes[first])
    while 2 * count <= most:
        limit = room if count * sizes[first] < LEAST_RUN_BYTES else ROOMY_BYTES
        if laid_out(2 * count).bytes > limit:
            break
        count *= 2
    return laid_out(count)


def _whole_packs(size: int) -> int:
    return size + -size % PACK_BYTES
