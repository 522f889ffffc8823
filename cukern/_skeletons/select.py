"""Plans for the select skeleton."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from cukern._dtypes import INT64, DType
from cukern._layout import (
    PACK_BYTES,
    Ints,
    ceil_div,
    dense_strides,
    divisor,
    merge_axes,
    shape_fields,
)
from cukern._plan import ArraySpec, Call, Counted, Kernel, Launch, Plan
from cukern._program.codegen import Mode, Writer, operand_slots
from cukern._program.kernel import Slot, cuda_bool, make_kernel, pack_layout, unread
from cukern._program.program import Program
from cukern._skeletons.map import flat_walk, transposed_axis
from cukern._skeletons.operands import array_operand, broadcast, index_bits, strides_in

TILE = 32768  # kSelectTile
_THREADS = 256  # kSelectThreads
_MOST_ELEMENTS = TILE * (2**24 - 1)  # Mailbox::kTileBits
_SCAN_THREADS = 1024
_WORD = 32  # The marks in one.
_FILLED_PER_BLOCK = 8192
_BLOCKS_EACH, _MOST_PARTS = 2, 8  # Wanted for each multiprocessor, and allowed for each tile.
_BYTES_IN_FLIGHT = 128  # For each thread.


class Form(NamedTuple):
    """What a search returns."""

    arrangement: str  # "axes": an array for each. "points": one (count, ndim) array. Or "flat".
    dtype: DType
    size: int | None
    fill: int
    with_count: bool


class _Frame(NamedTuple):
    """What the kernels of one search have in common."""

    operands: int
    bits: int
    waits: bool
    results: tuple[Slot, ...]

    def slots(self, program: Program | None = None) -> list[Slot]:
        operands = operand_slots(program) if program else map(unread, range(self.operands))
        scratch = [Slot("uint32* marks"), Slot("int64* ends")]
        mailbox = [Slot("int64* cell"), Slot("uint64* running")] * self.waits
        return [*operands, *scratch, *mailbox, *self.results]

    @property
    def mailbox(self) -> str:
        return "{p.cell, p.running}" if self.waits else "{}"


def plan_select(call: Call, program: Program, form: Form) -> Plan:
    """Finds where the one result of `program`, a bool, holds."""
    inputs = [array_operand(call, slot) for slot in program.arrays]
    shape = broadcast(call, program.arrays)
    if not shape and form.arrangement == "axes":
        raise ValueError("x is 0-d and so has no axes; use flatnonzero, or reshape it to (1,)")
    size = prod(shape)
    if size > _MOST_ELEMENTS:
        raise ValueError(f"x has {size} elements; expected at most {_MOST_ELEMENTS}")
    indexed = (size,) if form.arrangement == "flat" else shape
    if size and max(indexed, default=0) - 1 > form.dtype.bounds[1]:
        raise OverflowError(
            f"dtype is {form.dtype}, but indices reach {max(indexed) - 1}; expected int64"
        )
    bits = index_bits(max([size, form.size or 0, *shape]), inputs)
    tiles = max(ceil_div(size, TILE), 1)
    waits = form.size is None

    arrays = len(shape) if form.arrangement == "axes" else 1
    results = _result_slots(form.dtype, arrays, form.with_count)
    frame = _Frame(len(call.operands), bits, waits, () if waits else results)
    launches = _marking(program, inputs, shape, tiles, frame)
    if tiles > 1:
        scan = _helper_kernel("scan", "p.ends", _SCAN_THREADS, frame)
        launches.append(Launch(scan, pack_layout([tiles], bits), 1, _SCAN_THREADS))

    # The points of a 0-d array have no coordinates, so none is written.
    written = 0 if not indexed else -1 if form.size is None else form.size
    points = indexed[::-1] or (1,)
    stacked = form.arrangement == "points"
    parts = min(ceil_div(_BLOCKS_EACH * call.target.multiprocessors, tiles), _MOST_PARTS)
    layout = pack_layout([*shape_fields(points, bits), *divisor(parts, bits), tiles, written], bits)
    layout += (form.fill % 2**64).to_bytes(16, "little")
    kernel = _write_kernel(form.dtype, len(points), stacked, frame._replace(results=results))
    blocks = max(tiles * parts, ceil_div(written * len(points), _FILLED_PER_BLOCK))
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


def _marking(
    program: Program, inputs: Sequence[ArraySpec], shape: Ints, tiles: int, frame: _Frame
) -> list[Launch]:
    """The launches that leave the marks and each tile's count."""
    extents, strides = merge_axes(range(len(shape))[::-1], shape, strides_in(shape, inputs))
    size, bits = prod(extents), frame.bits
    axis = transposed_axis(extents, strides) if tiles > 1 else 0
    if (width := prod(extents[:axis])) >= 2 * _WORD:
        walk = flat_walk(inputs, extents, strides, 8, 1, bits)
        tile = f"CrossMarkingTile<{len(extents)}>"
        mark = _mark_kernel(program, tile, walk.modes, "mark(", "p.marks", frame)
        threads = (extents[axis], ceil_div(width, _WORD), prod(extents[axis + 1 :]))
        layout = pack_layout((*shape_fields(threads, bits), width, *walk.fields), bits)
        tally = _helper_kernel("tally_words", f"p.marks, p.ends, {frame.mailbox}", _THREADS, frame)
        return [
            Launch(mark, layout, ceil_div(prod(threads), _THREADS), _THREADS),
            Launch(tally, pack_layout([ceil_div(size, _WORD)], bits), tiles, _THREADS),
        ]

    itemsize = max([array.dtype.itemsize for array in inputs])
    lanes = max(PACK_BYTES // itemsize, 8)  # A pack's marks fill whole bytes.
    walk = flat_walk(inputs, extents, strides, lanes, 1, bits)
    tile = f"MarkingTile<{lanes}, {len(extents)}>"
    method = f"mark<{max(_BYTES_IN_FLIGHT // (lanes * itemsize), 1)}>("
    arguments = f"p.marks, p.ends, {frame.mailbox}"
    mark = _mark_kernel(program, tile, walk.modes, method, arguments, frame)
    return [Launch(mark, pack_layout(walk.fields, bits), tiles, _THREADS)]


@lru_cache(maxsize=256)
def _mark_kernel(
    program: Program, tile: str, modes: tuple[Mode, ...], method: str, arguments: str, frame: _Frame
) -> Kernel:
    writer = Writer(program, modes)
    writer.call(f"tile.{method}", program.results[0], f", {arguments});")
    return make_kernel(
        "mark",
        headers=["skeletons/select.cuh", *writer.headers()],
        bits=frame.bits,
        types=[f"using Tile = {tile};"],
        layout=writer.layout(),
        slots=frame.slots(program),
        bounds=f"{_THREADS}",
        body=writer.lines,
    )


@lru_cache(maxsize=256)
def _helper_kernel(function: str, arguments: str, threads: int, frame: _Frame) -> Kernel:
    return make_kernel(
        function,
        headers=["skeletons/select.cuh"],
        bits=frame.bits,
        layout=["Index size"],
        slots=frame.slots(),
        bounds=f"{threads}",
        body=[f"{function}(p.size, {arguments});"],
    )


@lru_cache(maxsize=256)
def _write_kernel(dtype: DType, rank: int, stacked: bool, frame: _Frame) -> Kernel:
    arrays = ", ".join(f"p.y{index}" for index in range(1 if stacked else rank))
    count = "p.count" if frame.results[-1].declaration.endswith("count") else "nullptr"
    return make_kernel(
        "expand",
        headers=["skeletons/select.cuh"],
        bits=frame.bits,
        types=[f"using Result = Indices<{dtype.cuda}, {rank}, {cuda_bool(stacked)}>;"],
        layout=[
            f"Shape<{rank}> shape",
            "Divisor parts",
            "Index tiles, size",
            f"alignas(16) {dtype.cuda} fill",
        ],
        slots=frame.slots(),
        bounds=f"{_THREADS}",
        body=[
            f"const Result result = {{{{{arrays}}}, p.shape}};",
            f"expand(p.marks, p.ends, p.tiles, p.parts, p.size, p.fill, result, {count});",
        ],
    )
