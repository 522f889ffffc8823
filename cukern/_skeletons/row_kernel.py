"""The source of the row skeleton's kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cukern._plan import Kernel
from cukern._program.codegen import Mode, Writer, operand_slots
from cukern._program.kernel import Slot, cuda_bool, make_kernel, unread
from cukern._program.program import Program
from cukern._skeletons.row_loops import Loop

MERGE_THREADS = 512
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


class Frame(NamedTuple):
    """The slots that a plan has besides the program's own, when it shares them with another."""

    before_scratch: int = 0
    before_results: int = 0
    after_results: int = 0


def is_bare_statistic(program: Program) -> bool:
    """Whether the only result is a row's merged partial, so that the merge can write it."""
    return program.results == (program.statistics[-1],)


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
    else:
        registers = 64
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
    grid = config.scope == "Grid"
    writer = Writer(program, modes)
    scratch = [f"p.chunk_partials, p.row_partials{i}" for i in range(len(program.statistics))]
    writer.compute_and_store(scratch if grid else (), defer=config.lanes > 1 and config.packs > 4)
    body = loop.around(writer) if loop else writer.lines
    return make_kernel(
        program.name,
        headers=["skeletons/row_loops.cuh" if loop else "skeletons/row.cuh", *writer.headers()],
        bits=bits,
        types=config.declarations(measuring),
        layout=[*writer.layout(), *([f"{loop.kind} loop"] if loop else [])],
        slots=_slots(program, grid, frame),
        bounds=_bounds(program, config, modes),
        body=[*["Cluster::open();"] * (config.scope == "Cluster"), *body],
    )


@lru_cache(maxsize=256)
def merge_kernel(program: Program, index: int, bits: int, frame: Frame) -> Kernel:
    statistic = program.statistics[index]
    target = "p.y0" if is_bare_statistic(program) else f"p.row_partials{index}"
    return make_kernel(
        f"{program.name}_merge",
        headers=["skeletons/row.cuh", statistic.header],
        bits=bits,
        layout=["Index chunks"],
        slots=_slots(program, True, frame),
        bounds=f"{MERGE_THREADS}",
        body=[f"merge_chunks<{statistic.kind}>(p.chunk_partials, p.chunks, {target});"],
    )
