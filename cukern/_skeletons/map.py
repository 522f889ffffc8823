"""Plans for the map skeleton."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from cukern._layout import PACK_BYTES, Ints, ceil_div, memory_order, merge_axes, shape_fields
from cukern._plan import ArraySpec, Call, Kernel, Launch, Plan
from cukern._program.codegen import Mode, Writer, operand_slots
from cukern._program.kernel import cuda_bool, make_kernel, pack_layout
from cukern._program.program import Program, program_of
from cukern._skeletons.operands import (
    array_operand,
    broadcast,
    index_bits,
    mode_of,
    result_specs,
    strides_in,
)

THREADS = 256
_SQUARES = 16  # TransposingTile::kSide
_MOST_SQUARE_LANES = 8  # A square of 16 by 16 bytes would take 64 registers for each operand.
_LEAST_TRANSPOSED = 16  # Along a shorter axis, the L1 cache already joins up strided reads.


class Walk(NamedTuple):
    """A tile, and the way it walks some arrays."""

    tile: str
    modes: tuple[Mode, ...]
    fields: Ints  # The tile's geometry, then each array's strides.
    blocks: int


def plan_elementwise(call: Call) -> Plan:
    """The plan of an operation whose `express` is elementwise."""
    return plan_map(call, program_of(call))


def plan_map(call: Call, program: Program) -> Plan:
    inputs = [array_operand(call, slot) for slot in program.arrays]
    shape = broadcast(call, program.arrays)
    strides = strides_in(shape, inputs)
    order = memory_order(len(shape), strides_in(shape, call.outs) or strides)
    results = result_specs(call.outs, [(value.dtype, shape) for value in program.results], order)
    if 0 in shape:
        return Plan(results, checks=program.checks)

    arrays = [*inputs, *results]
    extents, strides = merge_axes(order, shape, strides + strides_in(shape, results))
    bits = index_bits(prod(shape), arrays)
    lanes = PACK_BYTES // max([array.dtype.itemsize for array in arrays])
    if axis := transposed_axis(extents, strides[:-1]):
        walk = _transposing_walk(arrays, extents, strides, axis, lanes, bits)
    else:
        # Each thread keeps 16 bytes of loads in flight, even where the results are wider.
        widest_input = max([array.dtype.itemsize for array in inputs], default=PACK_BYTES)
        packs = min(max(PACK_BYTES // (lanes * widest_input), 1), 4)
        walk = flat_walk(arrays, extents, strides, lanes, packs, bits)
    kernel = _kernel(program, walk.tile, walk.modes, bits)
    launch = Launch(kernel, pack_layout(walk.fields, bits), walk.blocks, THREADS)
    return Plan(results, (launch,), checks=program.checks, in_place=tuple(program.arrays))


def flat_walk(
    arrays: Sequence[ArraySpec],
    extents: Ints,
    strides: Sequence[Ints],
    lanes: int,
    packs: int,
    bits: int,
) -> Walk:
    fields = shape_fields(extents, bits)
    for steps in strides:
        fields += (*steps, 0)
    return Walk(
        f"FlatTile<{THREADS}, {lanes}, {packs}, {len(extents)}>",
        tuple([mode_of(array, lanes, extents, steps) for array, steps in zip(arrays, strides)]),
        fields,
        ceil_div(fields[0], THREADS * lanes * packs),
    )


def transposed_axis(extents: Ints, inputs: Sequence[Ints]) -> int:
    """The axis along which an input is contiguous, if that is worth a transposition; else 0."""
    if len(extents) > 1 and extents[0] >= _LEAST_TRANSPOSED:
        for steps in inputs:
            if abs(steps[0]) > 1 and 1 in steps and extents[steps.index(1)] >= _LEAST_TRANSPOSED:
                return steps.index(1)
    return 0


def _transposing_walk(
    arrays: Sequence[ArraySpec],
    extents: Ints,
    strides: Sequence[Ints],
    axis: int,
    lanes: int,
    bits: int,
) -> Walk:
    lanes = min(lanes, _MOST_SQUARE_LANES)
    width, height = extents[0], extents[axis]
    others = [i for i in range(1, len(extents)) if i != axis]
    side = _SQUARES * lanes
    grid = (ceil_div(width, side), ceil_div(height, side), *(extents[i] for i in others))
    fields = (*shape_fields((width,), bits), height, *shape_fields(grid, bits))
    modes: list[Mode] = []
    for array, steps in zip(arrays, strides):
        along, down, rest = steps[0], steps[axis], tuple(steps[i] for i in others)
        fields += (along, down, *rest)
        if down == 1 and abs(along) > 1 and len(modes) < len(arrays) - 1:
            access = mode_of(array, lanes, (height,), (down,), (along, *rest)).access
            modes.append(Mode(access, "Transposed"))
        else:
            modes.append(mode_of(array, lanes, (width,), (along,), (down, *rest)))
    ragged = cuda_bool(width % lanes != 0 or height % lanes != 0)
    tile = f"TransposingTile<{lanes}, {len(extents) - 1}, {ragged}>"
    return Walk(tile, tuple(modes), fields, prod(grid))


@lru_cache(maxsize=1024)
def _kernel(program: Program, tile: str, modes: tuple[Mode, ...], bits: int) -> Kernel:
    writer = Writer(program, modes)
    writer.compute_and_store()
    return make_kernel(
        program.name,
        headers=["skeletons/map.cuh", *writer.headers()],
        bits=bits,
        types=[f"using Tile = {tile};"],
        layout=writer.layout(),
        slots=[*operand_slots(program), *writer.result_slots()],
        bounds=f"{THREADS}",
        body=writer.lines,
    )
