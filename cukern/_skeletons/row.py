"""Plans for the row skeleton."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from cukern._layout import (
    PACK_BYTES,
    WARP,
    Ints,
    ceil_div,
    divisor,
    memory_order,
    merge_axes,
    shape_fields,
)
from cukern._plan import ArraySpec, Call, Kernel, Launch, Plan
from cukern._program.codegen import Mode, Writer, operand_slots
from cukern._program.kernel import Slot, cuda_bool, make_kernel, pack_layout, unread
from cukern._program.program import Program
from cukern._skeletons import row_strategy
from cukern._skeletons.operands import array_operand, index_bits, mode_of, result_specs, strides_in
from cukern._skeletons.row_strategy import MOST_WARPS, Strategy

_STATIC_SHARED_BYTES = 8 << 10  # More than any row kernel declares.
_MERGE_THREADS = 512
_LEAST_WARPS = 128  # For each multiprocessor, before a block takes several tiles.


class Config(NamedTuple):
    """The `Config` of a RowTile."""

    scope: str
    lanes: int
    packs: int
    members: int
    across: bool
    ragged: bool
    packed_rank: int
    outer_rank: int
    most_threads: int
    staging_bytes: int  # For each warp.

    def declarations(self, measuring: int = -1) -> list[str]:
        """With Scope::kGrid, a launch takes the statistic `measuring`, or for -1 stores."""
        return [
            "struct Config {",
            f"  static constexpr Scope kScope = Scope::k{self.scope};",
            f"  static constexpr int kLanes = {self.lanes}, kPacks = {self.packs};",
            f"  static constexpr int kMembers = {self.members};",
            f"  static constexpr int kMostThreads = {self.most_threads};",
            f"  static constexpr int kPackedRank = {self.packed_rank};",
            f"  static constexpr int kOuterRank = {self.outer_rank};",
            f"  static constexpr int kStagingBytes = {self.staging_bytes};",
            f"  static constexpr int kMeasuring = {measuring};",
            f"  static constexpr bool kAcross = {cuda_bool(self.across)};",
            f"  static constexpr bool kRagged = {cuda_bool(self.ragged)};",
            "};",
            "using Tile = RowTile<Config>;",
        ]


class _Loop(NamedTuple):
    """What a block that takes several tiles does with its inputs, by slot."""

    kept: Ints  # Read once, into registers.
    prefetched: Ints


class Frame(NamedTuple):
    """The slots that a plan has besides the program's own, when it shares them with another."""

    before_scratch: int = 0
    before_results: int = 0
    after_results: int = 0


def plan_rows(
    call: Call,
    program: Program,
    shape: Ints,
    axes: Ints,
    views: Mapping[int, ArraySpec],
    frame: Frame = Frame(),  # noqa: B008
    order: Sequence[int] | None = None,
) -> Plan:
    """Runs `program` on the rows of `shape` that lie along `axes`.

    `views` gives each of its arrays, in order, as one that broadcasts to `shape`. A result that is
    one value for each row has extents of 1 along `axes`. New results lie in memory as the inputs
    do, or in `order`.
    """
    inputs = list(views.values())
    strides = strides_in(shape, inputs)
    if order is None:
        leaders = [steps for view, steps in zip(inputs, strides) if view.shape == shape]
        order = memory_order(len(shape), leaders[:1])
    row_shape = tuple([1 if axis in axes else extent for axis, extent in enumerate(shape)])
    wanted = [
        (value.dtype, row_shape if per_row else shape)
        for value, per_row in zip(program.results, program.per_row)
    ]
    results = result_specs(call.outs, wanted, order)
    if all(0 in result.shape for result in results):
        return Plan(results, checks=program.checks)

    arrays = [*inputs, *results]
    strides += strides_in(shape, results)
    rows = merge_axes([axis for axis in order if axis not in axes], shape, strides)
    columns = merge_axes([axis for axis in order if axis in axes], shape, strides)
    height, width = prod(rows[0]), prod(columns[0])

    itemsize = _itemsize(program)
    across = _runs_across(program, shape, axes, order, rows[0], itemsize)
    if across:
        strategy = row_strategy.across(width, height, itemsize)
    else:
        held = program.statistics[0].passes > 1  # A row that is read once has no use for a cluster.
        strategy = row_strategy.along(width, itemsize, call.target.cluster_blocks if held else 1)
    (packed_extents, packed), (outer_extents, outer) = (
        (rows, columns) if across else (columns, rows)
    )

    modes = [
        mode_of(array, strategy.lanes, packed_extents, packed[i], outer[i])
        for i, array in enumerate(arrays)
    ]
    for i, per_row in enumerate(program.per_row, len(inputs)):
        if per_row:
            modes[i] = Mode("Strided", "PerRow")
    staging_bytes = 0
    if not across:
        staging_bytes = _stage(modes, len(inputs), arrays, outer, width, strategy, call)

    tables = [array_operand(call, slot) for slot in program.tables]
    most = max([height * max(width, 1), *(table.shape[0] for table in tables)])
    bits = index_bits(most, [*arrays, *tables])
    fields = shape_fields(packed_extents, bits) + shape_fields(outer_extents, bits)
    fields += divisor(strategy.chunks, bits)
    for i in range(len(arrays)):
        fields += packed[i] + outer[i]
    for table in tables:
        fields += (table.shape[0], table.strides[0] if table.shape[0] > 1 else 0)

    scope, lanes, packs, members, warps, chunks, rounds = strategy
    config = Config(
        *(scope, lanes, packs, members, across, prod(packed_extents) % lanes != 0),
        *(len(packed_extents), len(outer_extents)),
        WARP * (warps if scope in ("Warp", "Grid") else MOST_WARPS),
        staging_bytes,
    )
    block_rows = WARP // members * (lanes if across else 1) * (warps if scope == "Warp" else 1)

    groups = ceil_div(height, block_rows)
    loop = None
    if rounds > 1:
        loop = _loop(program, modes, outer, width, strategy)
        fields += (groups * chunks,)
        # Enough blocks must remain to fill the chip several times over.
        warps_each = groups * chunks * warps // call.target.multiprocessors
        groups = ceil_div(groups, max(min(rounds, warps_each // _LEAST_WARPS), 1))

    def launch(measuring: int = -1) -> Launch:
        return Launch(
            _kernel(program, config, tuple(modes), bits, frame, measuring, loop),
            pack_layout(fields, bits),
            groups * chunks,
            warps * WARP,
            chunks if scope == "Cluster" else 1,
            warps * staging_bytes,
        )

    in_place = tuple([slot for slot in views if slot not in program.tables])
    if scope != "Grid":
        return Plan(results, (launch(),), (), program.checks, in_place)

    launches = []
    merge_threads = min(ceil_div(chunks, WARP) * WARP, _MERGE_THREADS)
    for index in range(len(program.statistics)):
        merge = _merge_kernel(program, index, bits, frame)
        launches += [
            launch(index),
            Launch(merge, pack_layout([chunks], bits), height, merge_threads),
        ]
    if not _is_bare_statistic(program):
        launches.append(launch())
    scratch = [height * chunks * max(s.partial_bytes for s in program.statistics)]
    scratch += [height * statistic.partial_bytes for statistic in program.statistics]
    return Plan(results, tuple(launches), tuple(scratch), program.checks, in_place)


def _itemsize(program: Program) -> int:
    """The element size that sets the lanes of a pack."""
    first = program.statistics[0]
    if first.passes > 1:
        return first.args[0].dtype.itemsize
    return max([dtype.itemsize for dtype in program.arrays.values()], default=PACK_BYTES)


def _is_bare_statistic(program: Program) -> bool:
    """Whether the only result is a row's merged partial, so that the merge can write it."""
    return program.results == (program.statistics[-1],)


def _runs_across(
    program: Program, shape: Ints, axes: Ints, order: Sequence[int], rows: Ints, itemsize: int
) -> bool:
    """Whether packs should run across rows, because that is how the data lie."""
    if axes == (len(shape) - 1,) and program.statistics[0].dtype.kind == "f":
        return False  # The order of these sums may not depend on the number of rows.
    innermost = next((axis for axis in order if shape[axis] > 1), None)
    if innermost is None or innermost in axes:
        return False
    return len(rows) == 1 or rows[0] * itemsize >= PACK_BYTES


def _is_one_span(row_strides: Ints, width: int, strategy: Strategy) -> bool:
    """Whether all that a warp holds of an array with contiguous rows is contiguous."""
    return strategy.members == WARP or row_strides == (width,)


def _loop(
    program: Program,
    modes: Sequence[Mode],
    row_strides: Sequence[Ints],
    width: int,
    strategy: Strategy,
) -> _Loop:
    kept, prefetched = [], []
    for slot, mode, steps in zip(program.arrays, modes, row_strides):
        contiguous = mode.access in ("Aligned", "Shifted") and mode.route != "Unravelled"
        if contiguous and any(steps) and _is_one_span(steps, width, strategy):
            prefetched.append(slot)
        elif not any(steps) and strategy.lanes == 1 and slot not in program.tables:
            kept.append(slot)
    return _Loop(tuple(kept[:2]), tuple(prefetched))


def _looped(lines: Sequence[str], loop: _Loop) -> list[str]:
    """A writer's lines as the body of a loop over tiles."""
    first, *body = lines
    before = []
    for slot in loop.kept:
        opening = f"const auto x{slot} = "
        for line in [line for line in body if line.startswith(opening)]:
            before.append(f"{opening}tile.hold({line.removeprefix(opening).rstrip(';')});")
            body.remove(line)
    ahead = [f"next.prefetch(p.x{slot}, p.x{slot}_strides);" for slot in loop.prefetched]
    return [
        first,
        *before,
        "Tile::for_each_round(p.geometry, p.tiles, [&](Tile& tile, const Tile& next) {",
        *(f"  {line}" for line in (*ahead, *body)),
        "});",
    ]


def _stage(
    modes: list[Mode],
    input_count: int,
    arrays: Sequence[ArraySpec],
    row_strides: Sequence[Ints],
    width: int,
    strategy: Strategy,
    call: Call,
) -> int:
    """Stages the arrays whose accesses that widens, and returns the bytes that a warp needs."""
    needed = 0
    for i, (array, steps) in enumerate(zip(arrays, row_strides)):
        if strategy.lanes == 1 and array.dtype.itemsize < PACK_BYTES:
            narrow = modes[i] == ("Aligned", "Linear") and any(steps)
        else:
            shifted = modes[i] == ("Shifted", "Linear")
            narrow = shifted and i >= input_count and strategy.members == WARP
        size = WARP * strategy.packs * strategy.lanes * array.dtype.itemsize
        size += -size % PACK_BYTES + PACK_BYTES
        fits = size * strategy.warps + _STATIC_SHARED_BYTES <= call.target.shared_bytes
        if narrow and fits and _is_one_span(steps, width, strategy):
            modes[i] = Mode(modes[i].access, "Staged")
            needed = max(needed, size)
    return needed


def _slots(program: Program, grid: bool, frame: Frame) -> list[Slot]:
    def skip(count: int) -> list[Slot]:
        return [unread(len(slots) + i) for i in range(count)]

    slots = operand_slots(program)
    slots += skip(frame.before_scratch)
    if grid:
        slots += [Slot("void* chunk_partials")]
        slots += [Slot(f"void* row_partials{i}") for i in range(len(program.statistics))]
    slots += skip(frame.before_results)
    slots += [Slot(f"{v.dtype.cuda}* y{index}") for index, v in enumerate(program.results)]
    return slots + skip(frame.after_results)


@lru_cache(maxsize=1024)
def _kernel(
    program: Program,
    config: Config,
    modes: tuple[Mode, ...],
    bits: int,
    frame: Frame,
    measuring: int,
    loop: _Loop | None,
) -> Kernel:
    grid = config.scope == "Grid"
    writer = Writer(program, modes)
    scratch = [f"p.chunk_partials, p.row_partials{i}" for i in range(len(program.statistics))]
    writer.compute_and_store(scratch if grid else ())
    lines = _looped(writer.lines, loop) if loop else writer.lines
    # A row's phases (load, sum, store) overlap only with another block's, so leave room for two.
    held_bytes = config.lanes * program.held_dtype(program.statistics[0].args[0]).itemsize
    crowded = config.most_threads == WARP * MOST_WARPS and not config.across
    return make_kernel(
        program.name,
        headers=["skeletons/row.cuh", *writer.headers()],
        bits=bits,
        types=config.declarations(measuring),
        layout=[*writer.layout(), *["Index tiles"] * bool(loop)],
        slots=_slots(program, grid, frame),
        bounds=f"{config.most_threads}, {2 if crowded and held_bytes * config.packs <= 128 else 1}",
        body=[*["Cluster::open();"] * (config.scope == "Cluster"), *lines],
    )


@lru_cache(maxsize=256)
def _merge_kernel(program: Program, index: int, bits: int, frame: Frame) -> Kernel:
    statistic = program.statistics[index]
    target = "p.y0" if _is_bare_statistic(program) else f"p.row_partials{index}"
    return make_kernel(
        f"{program.name}_merge",
        headers=["skeletons/row.cuh", statistic.header],
        bits=bits,
        layout=["Index chunks"],
        slots=_slots(program, True, frame),
        bounds=f"{_MERGE_THREADS}",
        body=[f"merge_chunks<{statistic.kind}>(p.chunk_partials, p.chunks, {target});"],
    )
