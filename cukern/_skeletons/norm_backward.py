"""Plans for the one-pass backward kernel of the norms."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import NamedTuple

from cukern._dtypes import DType
from cukern._layout import (
    PACK_BYTES,
    WARP,
    Ints,
    ceil_div,
    ceil_pow2,
    dense_strides,
    divisor,
    memory_order,
    merge_axes,
    shape_fields,
)
from cukern._plan import ArraySpec, Kernel, Launch, Plan, Target
from cukern._program.codegen import Mode
from cukern._program.kernel import Slot, cuda_bool, make_kernel, pack_layout, unread
from cukern._skeletons.operands import index_bits, mode_of, strides_in
from cukern._skeletons.row_kernel import Config
from cukern._skeletons.row_routes import room_in, staging_bytes


class Share(NamedTuple):
    """What a thread holds of a row."""

    packs: int
    threads: int  # How many such threads a multiprocessor has registers for.
    roomy: bool  # See norm_backward.cuh.
    merit: float = 1  # Its worth, where its threads are all in use.


SHARES = (
    Share(4, 256, True),
    Share(3, 384, True),
    Share(2, 512, True),
    Share(2, 640, False, 0.75),
    Share(4, 512, False, 0.4),
    Share(8, 512, False, 0.1),
)
SHARED_BLOCK_WARPS = 4  # In a block whose warps have rows of their own.
SUM_THREADS = 256
_SUM_BYTES = 4 * PACK_BYTES  # The columns that a block of `sum_partials` takes.

INPUTS = ("x", "gradient", "carried", "weight", "bias")
RESULTS = ("dx", "copy", "dweight", "dbias")
_WALKED = (*INPUTS[:4], *RESULTS[:2])


def widest_row(itemsize: int) -> int:
    """The most columns that a block holds. A thread has sums for 32 of them at most."""
    lanes = PACK_BYTES // itemsize
    return max([share.packs * share.threads * lanes for share in _shares(lanes)])


def _shares(lanes: int) -> list[Share]:
    return [share for share in SHARES if share.packs * lanes <= 32]


def _choose(count: int, lanes: int) -> tuple[Share, int]:
    """The share that keeps most threads busy on rows of `count` packs, and a row's threads."""

    def threads(share: Share) -> int:
        needed = ceil_div(count, share.packs)
        return ceil_pow2(needed) if needed <= WARP else ceil_div(needed, WARP) * WARP

    def worth(share: Share) -> float:
        return share.threads // threads(share) * count / (share.threads * share.packs) * share.merit

    best = max(_shares(lanes), key=worth)
    return best, threads(best)


def plan_norm_backward(
    centred: bool,
    real: DType,
    axes: Ints,
    inputs: Mapping[str, ArraySpec],
    wanted: Mapping[str, DType],
    target: Target,
) -> Plan:
    """`inputs` broadcast to the shape of x. The plan's operands are `INPUTS`, eps and
    weight_offset, and its results are those of `RESULTS` that are `wanted`."""
    shape = inputs["x"].shape
    order = memory_order(len(shape), strides_in(shape, [inputs["x"]]))
    column_order = [axis for axis in order if axis in axes]
    row_shape = tuple([shape[axis] for axis in axes])
    whole = (shape, dense_strides(shape, order))
    one_row = (row_shape, dense_strides(row_shape, [axes.index(axis) for axis in column_order]))
    results = {n: ArraySpec(d, *(whole if n in _WALKED else one_row)) for n, d in wanted.items()}
    if 0 in row_shape:
        return Plan(tuple(results.values()))

    arrays = {name: spec for name, spec in {**inputs, **results}.items() if name in _WALKED}
    strides = strides_in(shape, arrays.values())
    row_extents, outer = merge_axes([axis for axis in order if axis not in axes], shape, strides)
    column_extents, packed = merge_axes(column_order, shape, strides)
    height, width = prod(row_extents), prod(column_extents)

    lanes = PACK_BYTES // max(inputs["x"].dtype.itemsize, inputs["gradient"].dtype.itemsize)
    share, row_threads = _choose(ceil_div(width, lanes), lanes)
    in_warp = row_threads <= WARP
    threads = SHARED_BLOCK_WARPS * WARP if in_warp else row_threads
    turns = ceil_div(height, threads // row_threads)
    blocks = min(turns, share.threads // threads * target.multiprocessors)
    modes = {
        name: mode_of(array, lanes, column_extents, along, down)
        for (name, array), along, down in zip(arrays.items(), packed, outer)
    }
    shifted = [name for name in results if modes.get(name) == ("Shifted", "Linear")]
    staging = staging_bytes(share.packs * PACK_BYTES)
    if shifted and row_threads >= WARP and staging * threads // WARP <= room_in(target):
        modes |= dict.fromkeys(shifted, Mode("Shifted", "Staged"))
    else:
        staging = 0
    config = Config(
        *("Warp" if in_warp else "Block", lanes, share.packs, min(row_threads, WARP)),
        *(False, width % lanes != 0, len(column_extents), len(row_extents)),
        *(threads if in_warp else share.threads, staging),
    )

    # Tiles look a few turns past the last row.
    beyond = 3 * blocks * threads
    bits = index_bits((height + beyond) * width, arrays.values())
    pitch = width + -width % max(lanes, PACK_BYTES // real.itemsize)
    fields = shape_fields(column_extents, bits) + shape_fields(row_extents, bits) + divisor(1, bits)
    for along, down in zip(packed, outer):
        fields += along + down

    dtypes = tuple((name, spec.dtype) for name, spec in {**inputs, **results}.items())
    launches = []
    if height:
        kernel = _kernel(centred, real, config, share, dtypes, tuple(modes.items()), bits)
        layout = pack_layout((*fields, turns, pitch), bits)
        launches.append(Launch(kernel, layout, blocks, threads, 1, staging * threads // WARP))
    sums = len(results.keys() - arrays.keys())
    if sums:
        each = ceil_div(width * real.itemsize, _SUM_BYTES)
        layout = pack_layout((blocks, pitch, width, each), bits)
        launches.append(Launch(_sum_kernel(real, dtypes, bits), layout, sums * each, SUM_THREADS))
    scratch = (sums * blocks * pitch * real.itemsize,) if sums else ()
    return Plan(tuple(results.values()), tuple(launches), scratch)


def _slots(dtypes: Mapping[str, DType]) -> list[Slot]:
    slots = [
        Slot(f"const {dtypes[name].cuda}* {name}") if name in dtypes else unread(number)
        for number, name in enumerate(INPUTS)
    ]
    slots += [Slot("double eps", "d"), Slot("double weight_offset", "d")]
    if "dweight" in dtypes or "dbias" in dtypes:
        slots.append(Slot("void* partials"))
    return slots + [Slot(f"{dtypes[name].cuda}* {name}") for name in RESULTS if name in dtypes]


@lru_cache(maxsize=256)
def _kernel(
    centred: bool,
    real: DType,
    config: Config,
    share: Share,
    dtypes: tuple[tuple[str, DType], ...],
    modes: tuple[tuple[str, Mode], ...],
    bits: int,
) -> Kernel:
    operands = {name: f"operand<{mode}>(p.{name}, p.{name}_strides)" for name, mode in modes}
    present = dict(dtypes)
    prefetches = not (share.roomy and "carried" in present)  # Three early loads keep memory busy.
    return make_kernel(
        "layer_norm_backward" if centred else "rms_norm_backward",
        headers=["skeletons/norm_backward.cuh"],
        bits=bits,
        types=[
            *config.declarations(),
            "struct Backward : Config {",
            f"  using Real = {real.cuda};",
            f"  static constexpr bool kPrefetches = {cuda_bool(prefetches)};",
            f"  static constexpr bool kRoomy = {cuda_bool(share.roomy)};",
            f"  static constexpr bool kCentred = {cuda_bool(centred)};",
            f"  static constexpr bool kSumsWeight = {cuda_bool('dweight' in present)};",
            f"  static constexpr bool kSumsBias = {cuda_bool('dbias' in present)};",
            "};",
        ],
        layout=[
            "Tile::Geometry geometry",
            *(f"Tile::Strides {name}_strides" for name in operands),
            "Index turns, pitch",
        ],
        slots=_slots(present),
        bounds=f"{config.most_threads}, {share.threads // config.most_threads}",
        body=[
            "norm_backward<Backward, Tile>(",
            *(f"    {operands.get(name, 'Absent{}')}," for name in _WALKED),
            "    p);",
        ],
    )


@lru_cache(maxsize=64)
def _sum_kernel(real: DType, dtypes: tuple[tuple[str, DType], ...], bits: int) -> Kernel:
    names = [name for name, _ in dtypes if name in ("dweight", "dbias")]
    return make_kernel(
        "norm_backward_sum",
        headers=["skeletons/norm_backward.cuh"],
        bits=bits,
        layout=["Index rows, pitch, width, blocks"],
        slots=_slots(dict(dtypes)),
        bounds=f"{SUM_THREADS}",
        body=[
            f"sum_partials<{real.cuda}, {part}>(p, p.{name});" for part, name in enumerate(names)
        ],
    )
