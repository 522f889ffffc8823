"""The source of the row skeleton's kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cukern._layout import WARP, ceil_div
from cukern._plan import Kernel, Launch
from cukern._program.codegen import Mode, Writer, operand_slots
from cukern._program.kernel import Slot, cuda_bool, make_kernel, pack_layout, unread
from cukern._program.program import Program
from cukern._skeletons.row_loops import Loop

MERGE_THREADS = 512
FEW_CHUNKS = 64  # A block for each row would spend longer starting than merging them.
_REGISTERS = 65536  # In a multiprocessor.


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
        """A launch stores if `measuring` is -1. Otherwise it leaves statistics in scratch memory:
        with Scope::kGrid the one of that number, and with any other scope all of them."""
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


class Frame(NamedTuple):
    """The slots that a plan has besides the program's own, when it shares them with another."""

    before_scratch: int = 0
    before_results: int = 0
    after_results: int = 0


def is_bare_statistic(program: Program) -> bool:
    """Whether the only result is a row's merged partial, so that the merge can write it."""
    return program.results == (program.statistics[-1],)


def _slots(program: Program, split: bool, frame: Frame) -> list[Slot]:
    def skip(count: int) -> list[Slot]:
        return [unread(len(slots) + i) for i in range(count)]

    slots = operand_slots(program)
    slots += skip(frame.before_scratch)
    if split:
        slots += [Slot("void* chunk_partials")]
        slots += [Slot(f"void* row_partials{i}") for i in range(len(program.statistics))]
    slots += skip(frame.before_results)
    slots += [Slot(f"{v.dtype.cuda}* y{index}") for index, v in enumerate(program.results)]
    return slots + skip(frame.after_results)


def _bounds(program: Program, config: Config, modes: Sequence[Mode]) -> str:
    """A row's phases (load, sum, store) overlap only with other rows', so threads go without
    registers for the sake of occupancy, unless they would spill or wait for one load at a time."""
    threads, first = config.most_threads, program.statistics[0]
    itemsize = program.held_dtype(first.args[0]).itemsize
    shifted = sum([mode.access == "Shifted" for mode in modes[: len(program.arrays)]])
    if config.scope == "Grid" or (config.across and (threads not in (256, 384) or itemsize == 8)):
        return f"{threads}"
    if config.across:
        registers = 80 if first.passes > 1 else 64
    elif shifted * itemsize > 4 or shifted > 1 or config.packs * config.lanes * itemsize > 128:
        registers = 128
    else:  # A further statistic of several sums, as a gradient takes, has several operands too.
        is_heavy = any([s.partial_bytes > s.dtype.itemsize for s in program.statistics[1:]])
        registers = 128 if is_heavy else 64
    return f"{threads}, {_REGISTERS // (threads * registers)}"


@lru_cache(maxsize=1024)
def row_kernel(
    program: Program,
    config: Config,
    modes: tuple[Mode, ...],
    bits: int,
    frame: Frame,
    measuring: int,
    loop: Loop | None,
) -> Kernel:
    split = config.scope == "Grid" or measuring >= 0
    writer = Writer(program, modes)
    scratch = [f"p.chunk_partials, p.row_partials{i}" for i in range(len(program.statistics))]
    writer.compute_and_store(scratch if split else (), defer=config.lanes > 1 and config.packs > 4)
    body = loop.around(writer) if loop else writer.lines
    return make_kernel(
        program.name,
        headers=["skeletons/row_loops.cuh" if loop else "skeletons/row.cuh", *writer.headers()],
        bits=bits,
        types=config.declarations(measuring),
        layout=[*writer.layout(), *([f"{loop.kind} loop"] if loop else [])],
        slots=_slots(program, split, frame),
        bounds=_bounds(program, config, modes),
        body=[*["Cluster::open();"] * (config.scope == "Cluster"), *body],
    )


def merge_launch(
    program: Program, index: int, rows: int, chunks: int, bits: int, frame: Frame
) -> Launch:
    """Turns each row's partials of a statistic into one."""
    if chunks <= FEW_CHUNKS:
        group, blocks, threads = "QuarterWarp", ceil_div(rows * WARP // 4, 256), 256
    else:
        group, blocks, threads = "WholeBlock", rows, min(chunks + -chunks % WARP, MERGE_THREADS)
    kernel = _merge_kernel(program, index, group, bits, frame)
    return Launch(kernel, pack_layout([rows, chunks], bits), blocks, threads)


@lru_cache(maxsize=256)
def _merge_kernel(program: Program, index: int, group: str, bits: int, frame: Frame) -> Kernel:
    statistic = program.statistics[index]
    target = "p.y0" if is_bare_statistic(program) else f"p.row_partials{index}"
    return make_kernel(
        f"{program.name}_merge",
        headers=["skeletons/row.cuh", statistic.header],
        bits=bits,
        layout=["Index rows, chunks"],
        slots=_slots(program, True, frame),
        bounds=f"{MERGE_THREADS}",
        body=[
            f"merge_chunks<{statistic.kind}, {group}>(",
            f"    p.chunk_partials, p.rows, p.chunks, {target});",
        ],
    )
