"""Writes a program as calls to a tile. cuda_src/common/tile.cuh shows what they look like."""

from collections.abc import Sequence
from typing import NamedTuple

from cukern._program.expression import (
    Apply,
    Input,
    Scalar,
    Statistic,
    TableLength,
    TableRow,
    Value,
    walk,
)
from cukern._program.kernel import Slot, unread
from cukern._program.program import Program

_SCALAR_TYPES = {"d": "double", "q": "int64", "Q": "uint64"}


class Mode(NamedTuple):
    """How a tile reaches an array: an `Access` of memory.cuh and a `Route` of tile.cuh."""

    access: str
    route: str

    def __str__(self) -> str:
        return f"Access::k{self.access}, Route::k{self.route}"


class Writer:
    """Collects a kernel's body. Arrays are named x<slot>, scalars s<slot> and results y<index>."""

    def __init__(self, program: Program, modes: Sequence[Mode]) -> None:
        """`modes` has one entry for each of the program's arrays, then for each stored result."""
        self.program = program
        self.lines = ["Tile tile(p.geometry);"]
        names = [f"x{slot}" for slot in program.arrays]
        self.modes = dict(zip([*names, *(f"y{i}" for i in range(len(program.results)))], modes))
        self._result_modes = modes[len(program.arrays) :]
        self._numbers = {value: number for number, value in enumerate(program.values)}
        self._held: dict[Value, str] = {}
        self._open()

    def headers(self) -> list[str]:
        return [v.header for v in self.program.values if isinstance(v, Apply | Statistic)]

    def layout(self) -> list[str]:
        """The geometry, the strides of each array and stored result, and the tables' shapes."""
        kinds = {"Slab": "Slab<Tile::Strides>"}
        return [
            "Tile::Geometry geometry",
            *(f"{kinds.get(m.route, 'Tile::Strides')} {x}_strides" for x, m in self.modes.items()),
            *(f"TableShape x{slot}_shape" for slot in self.program.tables),
        ]

    def result_slots(self) -> list[Slot]:
        return [Slot(f"{v.dtype.cuda}* y{index}") for index, v in enumerate(self.program.results)]

    def compute_and_store(self, scratch: Sequence[str] = (), defer: bool = False) -> None:
        """Writes the whole program. `scratch` has further arguments for each statistic.

        Stores wait until after the next statistic, so that all loads can be in flight together.
        With `defer`, the results that follow the last one, and feed nothing, are never held whole.
        """
        program = self.program
        reread = {statistic.args[0] for statistic in program.statistics if statistic.passes > 1}
        unstored = dict(enumerate(program.results[: len(self._result_modes)]))
        for value in program.early:
            self._hold(value)
        for value in program.values:
            if isinstance(value, Statistic):
                index = program.statistics.index(value)
                self._measure(value, index, f", {scratch[index]}" if scratch else "")
                self._store_held(unstored)
            if value not in self._held and (value in reread or value in unstored.values()):
                self._hold(value, defer and self._is_final(value))
        self._store_held(unstored)

    def call(self, opening: str, value: Value, closing: str) -> None:
        """Writes a call that takes `value` as a function of a pack's number and then of a lane."""
        if value in self._held:
            self.lines.append(f"{opening}{self._held[value]}{closing}")
            return
        packs, statements = [], []
        names: dict[Value, str] = {}
        for part in walk([value], stop=lambda v: v in self._held or isinstance(v, Statistic)):
            number = self._numbers[part]
            if part in self._held or isinstance(part, Input | TableRow):
                source = self._held.get(part) or self._source(part)
                packs.append((f"a{number}", source))
                names[part] = f"a{number}(lane)"
            elif isinstance(part, Apply):
                names[part] = f"t{number}"
                args = ", ".join(names[arg] for arg in part.args)
                computed = f"{part.function}({args})"
                if part in self.program.rounded and part is not value:
                    computed = f"rounded<{part.dtype.cuda}>({computed})"
                statements.append(f"const auto t{number} = {computed};")
            else:
                names[part] = self._uniform(part)
        self.lines += [
            f"{opening}[&](int pack) {{",
            *(f"  const auto {name} = {source}(pack);" for name, source in packs),
            f"  return [{', '.join(['&', *(name for name, _ in packs)])}](int lane) {{",
            *(f"    {statement}" for statement in statements),
            f"    return {names[value]};",
            "  };",
            f"}}{closing}",
        ]

    def _is_final(self, value: Value) -> bool:
        """Whether all that is left to do with `value` is one store, of whole rows."""
        program = self.program
        later = program.values[self._numbers[value] + 1 :]
        if any([isinstance(other, Statistic) or value in other.args for other in later]):
            return False
        return (
            program.results.count(value) == 1 and not program.per_row[program.results.index(value)]
        )

    def _open(self) -> None:
        sources = {v.slot: v for v in self.program.values if isinstance(v, Input | TableRow)}
        for slot, value in sources.items():
            array, mode = f"p.x{slot}, p.x{slot}_strides", self.modes[f"x{slot}"]
            if isinstance(value, TableRow):
                ids = f"p.x{value.ids.slot}, p.x{value.ids.slot}_strides"
                call = f"open_table<Access::k{mode.access}>({array}, p.x{slot}_shape, {ids})"
            else:
                call = f"open<{mode}>({array})"
            self.lines.append(f"const auto x{slot} = tile.{call};")

    def _source(self, value: Value) -> str:
        assert isinstance(value, Input | TableRow)
        return f"x{value.slot}"

    def _uniform(self, value: Value) -> str:
        """A value that is the same along a row."""
        if isinstance(value, Scalar):
            return f"convert<{value.dtype.cuda}>(p.s{value.slot})"
        if isinstance(value, TableLength):
            return f"p.x{value.slot}_shape.rows"
        return f"statistic{self._numbers[value]}(lane)"

    def _hold(self, value: Value, defer: bool = False) -> None:
        name = f"v{self._numbers[value]}"
        if isinstance(value, Input):
            self.lines.append(f"const auto {name} = tile.hold({self._source(value)});")
        else:
            dtype = self.program.held_dtype(value)
            method = "defer" if defer else "evaluate"
            self.call(f"const auto {name} = tile.{method}<{dtype.cuda}>(", value, ");")
        self._held[value] = name

    def _measure(self, statistic: Statistic, index: int, scratch: str) -> None:
        row, *parameters = statistic.args
        instance = f"{statistic.kind}{{{', '.join(map(self._uniform, parameters))}}}"
        name = f"statistic{self._numbers[statistic]}"
        self.call(f"const auto {name} = tile.measure<{index}>({instance}, ", row, f"{scratch});")

    def _store_held(self, unstored: dict[int, Value]) -> None:
        for index in [index for index, value in unstored.items() if value in self._held]:
            arguments = f"p.y{index}, p.y{index}_strides, {self._held[unstored.pop(index)]}"
            self.lines.append(f"tile.store<{self._result_modes[index]}>({arguments});")


def operand_slots(program: Program) -> list[Slot]:
    def slot(number: int, format: str) -> Slot:
        if number in program.arrays:
            return Slot(f"const {program.arrays[number].cuda}* x{number}")
        if format == "?":
            return unread(number)
        return Slot(f"{_SCALAR_TYPES[format]} s{number}", format)

    return [slot(number, format) for number, format in enumerate(program.formats)]
