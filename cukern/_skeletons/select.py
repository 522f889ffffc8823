"""Plans for the select skeleton."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from cukern._dtypes import INT64, DType
from cukern._layout import PACK_BYTES, Ints, ceil_div, dense_strides, merge_axes, shape_fields
from cukern._plan import ArraySpec, Call, Counted, Kernel, Launch, Plan
from cukern._program.codegen import Mode, Writer, operand_slots
from cukern._program.kernel import Slot, cuda_bool, make_kernel, pack_layout, unread
from cukern._program.program import Program
from cukern._skeletons.map import flat_walk
from cukern._skeletons.operands import array_operand, broadcast, index_bits, strides_in

TILE = 32768  # kSelectTile
_THREADS = 256  # kSelectThreads
_SCAN_THREADS = 1024
_FILLED_PER_BLOCK = 8192
_BYTES_IN_FLIGHT = 128  # For each thread.


class Form(NamedTuple):
    """What a search returns."""

    arrangement: str  # "axes": an array for each. "points": one (count, ndim) array. Or "flat".
    dtype: DType
    size: int | None
    fill: int
    with_count: bool


def plan_select(call: Call, program: Program, form: Form) -> Plan:
    """Finds where the one result of `program`, a bool, holds."""
    inputs = [array_operand(call, slot) for slot in program.arrays]
    shape = broadcast(call, program.arrays)
    if not shape and form.arrangement == "axes":
        raise ValueError("x is 0-d and so has no axes; use flatnonzero, or reshape it to (1,)")
    size = prod(shape)
    indexed = (size,) if form.arrangement == "flat" else shape
    if size and max(indexed, default=0) - 1 > form.dtype.bounds[1]:
        raise OverflowError(
            f"dtype is {form.dtype}, but indices reach {max(indexed) - 1}; expected int64"
        )
    bits = index_bits(max([size, form.size or 0, *shape]), inputs)
    tiles = max(ceil_div(size, TILE), 1)
    waits = form.size is None

    itemsize = max([array.dtype.itemsize for array in inputs])
    lanes = max(PACK_BYTES // itemsize, 8)  # A pack's marks fill whole bytes.
    extents, strides = merge_axes(range(len(shape))[::-1], shape, strides_in(shape, inputs))
    walk = flat_walk(inputs, extents, strides, lanes, 1, bits)
    batch = max(_BYTES_IN_FLIGHT // (lanes * itemsize), 1)
    arrays = len(shape) if form.arrangement == "axes" else 1
    results = _result_slots(form.dtype, arrays, form.with_count)
    early = () if waits else results
    tile = f"MarkingTile<{lanes}, {len(extents)}>"
    mark = _mark_kernel(program, tile, walk.modes, batch, bits, waits, early)
    launches = [Launch(mark, pack_layout(walk.fields, bits), tiles, _THREADS)]
    if tiles > 1:
        scan = _scan_kernel(len(call.operands), bits, waits, early)
        launches.append(Launch(scan, pack_layout([tiles], bits), 1, _SCAN_THREADS))

    # The points of a 0-d array have no coordinates, so none is written.
    written = 0 if not indexed else -1 if form.size is None else form.size
    points = indexed[::-1] or (1,)
    stacked = form.arrangement == "points"
    layout = pack_layout([*shape_fields(points, bits), tiles, written], bits)
    layout += (form.fill % 2**64).to_bytes(16, "little")
    kernel = _write_kernel(
        len(call.operands), form.dtype, len(points), stacked, bits, waits, results
    )
    blocks = max(tiles, ceil_div(written * len(points), _FILLED_PER_BLOCK))
    write = Launch(kernel, layout, blocks, _THREADS)

    result_shape: Ints = (form.size or 0, len(shape)) if stacked else (form.size or 0,)
    specs = (ArraySpec(form.dtype, result_shape, dense_strides(result_shape)),) * arrays
    specs += (ArraySpec(INT64, (), ()),) * form.with_count
    scratch = (tiles * TILE // 8, tiles * INT64.itemsize)
    if waits:
        wait = Counted(arrays, write, "size=")
        return Plan(specs, tuple(launches), scratch, program.checks, wait=wait)
    return Plan(specs, (*launches, write), scratch, program.checks)


@lru_cache(maxsize=256)
def _result_slots(dtype: DType, arrays: int, with_count: bool) -> tuple[Slot, ...]:
    indices = [Slot(f"{dtype.cuda}* y{index}") for index in range(arrays)]
    return (*indices, *[Slot("int64* count")] * with_count)


def _slots(waits: bool, results: tuple[Slot, ...]) -> list[Slot]:
    scratch = [Slot("uint32* marks"), Slot("int64* ends"), *[Slot("int64* mailbox")] * waits]
    return [*scratch, *results]


def _mailbox(waits: bool) -> str:
    return "p.mailbox" if waits else "nullptr"


@lru_cache(maxsize=256)
def _mark_kernel(
    program: Program,
    tile: str,
    modes: tuple[Mode, ...],
    batch: int,
    bits: int,
    waits: bool,
    results: tuple[Slot, ...],
) -> Kernel:
    writer = Writer(program, modes)
    closing = f", p.marks, p.ends, {_mailbox(waits)});"
    writer.call(f"tile.mark<{batch}>(", program.results[0], closing)
    return make_kernel(
        "mark",
        headers=["skeletons/select.cuh", *writer.headers()],
        bits=bits,
        types=[f"using Tile = {tile};"],
        layout=writer.layout(),
        slots=[*operand_slots(program), *_slots(waits, results)],
        bounds=f"{_THREADS}",
        body=writer.lines,
    )


@lru_cache(maxsize=256)
def _scan_kernel(operands: int, bits: int, waits: bool, results: tuple[Slot, ...]) -> Kernel:
    return make_kernel(
        "scan",
        headers=["skeletons/select.cuh"],
        bits=bits,
        layout=["Index tiles"],
        slots=[*map(unread, range(operands)), *_slots(waits, results)],
        bounds=f"{_SCAN_THREADS}",
        body=[f"scan(p.ends, p.tiles, {_mailbox(waits)});"],
    )


@lru_cache(maxsize=256)
def _write_kernel(
    operands: int,
    dtype: DType,
    rank: int,
    stacked: bool,
    bits: int,
    waits: bool,
    results: tuple[Slot, ...],
) -> Kernel:
    arrays = ", ".join(f"p.y{index}" for index in range(1 if stacked else rank))
    count = "p.count" if results[-1].declaration.endswith("count") else "nullptr"
    return make_kernel(
        "expand",
        headers=["skeletons/select.cuh"],
        bits=bits,
        types=[f"using Result = Indices<{dtype.cuda}, {rank}, {cuda_bool(stacked)}>;"],
        layout=[f"Shape<{rank}> shape", "Index tiles, size", f"alignas(16) {dtype.cuda} fill"],
        slots=[*map(unread, range(operands)), *_slots(waits, results)],
        bounds=f"{_THREADS}",
        body=[
            f"const Result result = {{{{{arrays}}}, p.shape}};",
            f"write_result(p.marks, p.ends, p.tiles, p.size, p.fill, result, {count});",
        ],
    )
