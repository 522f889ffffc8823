"""Plans for the row skeleton."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from math import prod
from typing import NamedTuple

from cukern._layout import (
    PACK_BYTES,
    WARP,
    Ints,
    Merged,
    ceil_div,
    divisor,
    memory_order,
    merge_axes,
    shape_fields,
)
from cukern._plan import ArraySpec, Call, Launch, Plan, Target
from cukern._program.codegen import Mode
from cukern._program.kernel import pack_layout
from cukern._program.program import Program
from cukern._skeletons import row_loops, row_routes, row_strategy
from cukern._skeletons.operands import array_operand, index_bits, mode_of, result_specs, strides_in
from cukern._skeletons.row_kernel import (
    Config,
    Frame,
    is_bare_statistic,
    merge_launch,
    row_kernel,
)
from cukern._skeletons.row_routes import Rows
from cukern._skeletons.row_strategy import MOST_WARPS, Strategy


class _Work(NamedTuple):
    """What the launches of one plan have in common."""

    program: Program
    frame: Frame
    target: Target
    arrays: list[ArraySpec]  # The inputs, then the results.
    tables: list[ArraySpec]
    rows: Merged
    columns: Merged
    bits: int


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
    row_axes = [axis for axis in order if axis not in axes]
    if program.tables:  # Neighbouring rows then share a table's row, which stays in the L1 cache.
        ids = [steps for slot, steps in zip(views, strides) if slot in program.ids.values()]
        row_axes.sort(key=lambda axis: all([steps[axis] for steps in ids]))
    rows = merge_axes(row_axes, shape, strides)
    columns = merge_axes([axis for axis in order if axis in axes], shape, strides)
    height, width = prod(rows[0]), prod(columns[0])
    tables = [array_operand(call, slot) for slot in program.tables]
    most = max([height * max(width, 1), *[table.shape[0] for table in tables]])
    bits = index_bits(most, arrays + tables)
    launch = partial(
        _launch, _Work(program, frame, call.target, arrays, tables, rows, columns, bits)
    )

    itemsize = _itemsize(program)
    run = _run_across(program, shape, axes, order, height, itemsize)
    across, strategy = run > 0, _strategy(call, program, run, height, width, itemsize)
    # Stores need not follow the order of the sums, if they have a launch of their own.
    crosses = not (across or tables) and row_routes.would_scatter(rows, columns, itemsize)
    # The first of two results may be stored before the weights are read.
    in_place = tuple(views) if len(results) == 1 else program.measured
    if strategy.scope != "Grid" and not crosses:
        return Plan(results, (launch(strategy, across),), (), program.checks, in_place)

    launches = []
    chunks = strategy.chunks
    if strategy.scope == "Grid":
        for index in range(len(program.statistics)):
            launches.append(launch(strategy, across, index))
            launches.append(merge_launch(program, index, height, chunks, bits, frame))
    else:
        launches.append(launch(strategy, across, 0))
    if crosses:
        launches.append(launch(row_strategy.storing_across(width, height, itemsize), True))
    elif not is_bare_statistic(program):
        launches.append(launch(strategy, across))
    scratch = [height * chunks * max(s.partial_bytes for s in program.statistics)]
    scratch += [height * statistic.partial_bytes for statistic in program.statistics]
    return Plan(results, tuple(launches), tuple(scratch), program.checks, in_place)


def _launch(work: _Work, strategy: Strategy, across: bool, measuring: int = -1) -> Launch:
    program, frame, target, arrays, tables, rows, columns, bits = work
    scope, lanes, packs, members, warps, chunks, ragged = strategy
    height, width = prod(rows[0]), prod(columns[0])
    (packed_extents, packed), (outer_extents, outer) = (
        (rows, columns) if across else (columns, rows)
    )
    modes = [mode_of(a, lanes, packed_extents, p, o) for a, p, o in zip(arrays, packed, outer)]
    for i, per_row in enumerate(program.per_row, len(program.arrays)):
        if per_row:
            modes[i] = Mode("Strided", "PerRow")
        elif measuring >= 0:  # Nothing is stored, so nothing needs shared memory.
            modes[i] = Mode("Uniform", "Linear")

    if across:
        shared, grid = row_routes.UNSHARED, row_loops.unlooped(height, strategy, lanes)
    else:
        described = Rows(program, arrays, outer, height, width, strategy, target)
        shared = row_routes.reroute(described, modes)
        grid = row_loops.choose(described, modes, shared)

    fields = shape_fields(packed_extents, bits) + shape_fields(outer_extents, bits)
    fields += divisor(chunks, bits)
    for i in range(len(arrays)):
        fields += packed[i] + outer[i]
        if i in shared.slabs:
            fields += shared.slabs[i] + divisor(shared.slab_rows, bits)
    for table in tables:
        fields += (table.shape[0], table.strides[0] if table.shape[0] > 1 else 0)
    layout = pack_layout(fields + grid.fields, bits)
    config = Config(
        *(scope, lanes, packs, members, across, ragged or prod(packed_extents) % lanes != 0),
        *(len(packed_extents), len(outer_extents)),
        WARP * _most_warps(strategy, across),
        shared.staging_bytes,
    )
    kernel = row_kernel(program, config, tuple(modes), bits, frame, measuring, grid.loop)
    cluster_blocks = chunks if scope == "Cluster" else 1
    return Launch(kernel, layout, grid.blocks, warps * WARP, cluster_blocks, shared.bytes)


def _strategy(
    call: Call, program: Program, run: int, height: int, width: int, itemsize: int
) -> Strategy:
    first = program.statistics[0]
    if run:
        return row_strategy.across(width, height, itemsize, first.passes > 1, run)
    if height == 1 and first.dtype.kind != "f":
        return row_strategy.alone(width, itemsize)
    # A row that is read once has no use for a cluster.
    return row_strategy.along(
        width, itemsize, call.target.cluster_blocks if first.passes > 1 else 1
    )


def _most_warps(strategy: Strategy, across: bool) -> int:
    """The largest block that the kernel must allow for. Across rows, each warp costs more."""
    if strategy.scope in ("Warp", "Grid"):
        return strategy.warps
    return ceil_div(strategy.warps, 4) * 4 if across else MOST_WARPS


def _itemsize(program: Program) -> int:
    """The element size that sets the lanes of a pack."""
    first = program.statistics[0]
    if first.passes > 1:
        return first.args[0].dtype.itemsize
    return max([dtype.itemsize for dtype in program.arrays.values()], default=PACK_BYTES)


def _run_across(
    program: Program, shape: Ints, axes: Ints, order: Sequence[int], height: int, itemsize: int
) -> int:
    """How many rows lie side by side, if packs should run across them; otherwise 0.

    It looks at no strides, so that a residual's layout has no say in the order of the sums.
    """
    if axes == (len(shape) - 1,) and program.statistics[0].dtype.kind == "f":
        return 0  # The order of these sums may not depend on the number of rows.
    inner = takewhile(lambda axis: axis not in axes or shape[axis] <= 1, order)
    run = prod([shape[axis] for axis in inner if axis not in axes])
    return run if run > 1 and (run == height or run * itemsize >= PACK_BYTES) else 0
