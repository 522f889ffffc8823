"""One run of a function on stand-ins."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from cukern import _dtypes
from cukern._arrays import describe, spec_of
from cukern._dtypes import DType
from cukern._fusion.graph import Graph, Node, Role, Step, express, graph_of, shapes_of
from cukern._fusion.planning import ARRANGEMENTS
from cukern._fusion.tracer import (
    Traced,
    TracedArray,
    TracedNumber,
    concrete,
    refuse_capture,
    refuse_function,
)
from cukern._layout import Ints
from cukern._plan import Operation, Options
from cukern._program.expression import Input, Value
from cukern._program.program import operand_value
from cukern._skeletons.map import plan_elementwise

MOST_ARRAYS = 32  # Among the arguments, and again among the results.
MOST_OPERATIONS = 1000
MOST_SLOTS = 256  # A kernel's parameters hold 4 KiB.
_UNSHARED_SLOTS = 64

_ROLES = {
    **dict.fromkeys(["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"], Role.NORM),
    **dict.fromkeys([*ARRANGEMENTS, "count_nonzero"], Role.SEARCH),
    "quantize_rows": Role.QUANTISATION,
}

Pin = tuple[int, str]  # An argument's slot, and what was read: its "value", "shape" or "ndim".
Arrange = Callable[[Sequence[Any]], Any]  # From a call's results to what the function returns.


class Derivation(NamedTuple):
    """Arithmetic on the host: `slot` gets `function` of the `operands` slots."""

    slot: int
    function: Callable[..., Any]
    operands: Ints


class _Last(TracedArray):
    """A result of a step that has to be the last."""

    def __init__(self, trace: "Trace", node: Node, role: Role) -> None:
        super().__init__(trace, node)
        self._role = role


class Trace:
    """The arguments have the first slots. Constants and derived numbers follow as they are met."""

    def __init__(self, names: Sequence[str]) -> None:
        self.operands: list[Any] = [None] * len(names)
        self.derivations: list[Derivation] = []
        self.pins: set[Pin] = set()
        self.rounded: set[Node] = set()
        self._names = list(names)
        self._arrays: list[int] = []
        self._values: dict[Node, Value] = {}
        self._steps: list[Step] = []
        self._roles: set[Role] = set()
        self._is_open = True

    # ---- Operands

    def array(self, slot: int, array: Any) -> TracedArray:
        self._arrays.append(slot)
        if len(self._arrays) > MOST_ARRAYS:
            raise ValueError(f"a fused function takes at most {MOST_ARRAYS} arrays; split it")
        name = self._names[slot]
        dtype = _dtypes.parse(array.dtype, f"the dtype of {name}", _dtypes.NUMBERS)
        self.operands[slot], self._values[~slot] = array, Input(dtype, slot, name=name)
        return TracedArray(self, ~slot)

    def number(self, slot: int, number: Any) -> TracedNumber:
        name = self._names[slot]
        spec: Any = spec_of(describe(number)[0], name)
        value: Any = operand_value(spec, slot, name)
        self.operands[slot], self._values[~slot] = number, value
        return TracedNumber(self, ~slot, frozenset([slot]))

    def derive(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if len(self.operands) >= _UNSHARED_SLOTS:
            return function(*concrete(operands))
        slots = tuple([~self._node_of(operand) for operand in operands])
        slot = self._append(function(*[self.operands[slot] for slot in slots]), "a number")
        self.derivations.append(Derivation(slot, function, slots))
        sources = [x._sources for x in operands if isinstance(x, TracedNumber)]
        return TracedNumber(self, ~slot, frozenset().union(*sources))

    def _append(self, number: Any, name: str) -> int:
        slot = len(self.operands)
        if slot >= MOST_SLOTS:
            raise ValueError(
                f"a fused function holds at most {MOST_SLOTS} arguments and constants; split it"
            )
        self.operands.append(None)
        self._names.append(name)
        self.number(slot, number)
        return slot

    def _constant(self, number: Any) -> int:
        """Each use has its own slot, so that the graph is the same for any values. Once there are
        many, as from a loop, equal ones share."""
        if len(self.operands) >= _UNSHARED_SLOTS:
            for slot, (name, other) in enumerate(zip(self._names, self.operands)):
                if name == "a constant" and other is number:
                    return slot
        return self._append(number, "a constant")

    def _node_of(self, operand: Any) -> Node:
        if isinstance(operand, Traced):
            if operand._trace is not self or not self._is_open:
                raise TypeError("a value from inside a fused function was used outside that call")
            if isinstance(operand, _Last):
                raise TypeError(
                    f"the result of a {operand._role.value} is used further; in a fused function "
                    "it can only be returned"
                )
            return operand._node
        if type(operand) is np.ndarray and not operand.shape:
            operand = operand[()]
        if isinstance(operand, int | float | np.generic):
            return ~self._constant(operand)
        if hasattr(operand, "shape") or isinstance(operand, list | tuple):
            refuse_capture()
        raise TypeError(f"an operand has type {type(operand).__name__}; expected a real number")

    # ---- What the function may ask

    def value_of(self, array: TracedArray) -> Value:
        return self._values[self._node_of(array)]

    def native_dtype(self, dtype: DType) -> Any:
        """`dtype` as the library of the first array has it."""
        torch: Any = sys.modules.get("torch")
        is_tensor = torch and isinstance(self.operands[self._arrays[0]].dtype, torch.dtype)
        return getattr(torch, dtype.name) if is_tensor else dtype.numpy

    def shape_of(self, array: TracedArray, reading: str) -> Ints:
        self.pins.update((slot, reading) for slot in self._arrays)
        given = [tuple(getattr(operand, "shape", ())) for operand in self.operands]
        return shapes_of(self._steps, given)[self._node_of(array)]

    # ---- Steps

    def apply(self, operation: Operation, operands: Sequence[Any], options: Options = ()) -> Any:
        """Records a step, and returns stand-ins for what `call` would."""
        role = self._admit(operation, operands, options)
        nodes = tuple([None if x is None else self._node_of(x) for x in operands])
        values = express(
            operation, [None if n is None else self._values[n] for n in nodes], options
        )
        first = self._steps[-1].results.stop if self._steps else 0
        results = range(first, first + len(values))
        count = self._found_count(operation, operands[0], options) if role is Role.SEARCH else 0
        self._values.update(zip(results, values))
        self._steps.append(Step(operation, role, nodes, options, results))
        self._roles.add(role)
        if role is Role.NORM:
            self.rounded.update(results[1:])  # `add_rms_norm` takes the norm of a rounded sum.

        if role in (Role.ELEMENTWISE, Role.NORM):
            traced = [TracedArray(self, node) for node in results]
        else:  # A search's results are numbered among themselves.
            traced = [_Last(self, node, role) for node in range(count) or results]
        return traced[0] if len(traced) == 1 else tuple(traced)

    def _admit(self, operation: Operation, operands: Sequence[Any], options: Options) -> Role:
        name = operation.name
        if name not in _ROLES and operation.plan is not plan_elementwise:
            refuse_function(name)
        if len(self._steps) == MOST_OPERATIONS:
            raise ValueError(
                f"a fused function holds at most {MOST_OPERATIONS:,} operations; split it"
            )
        role = _ROLES.get(name, Role.ELEMENTWISE)
        if role is Role.ELEMENTWISE:
            return role
        if not isinstance(operands[0], TracedArray):
            self._node_of(operands[0])
            raise TypeError(f"x of {name} is a scalar; expected an array")
        for other in self._roles - {Role.ELEMENTWISE}:
            if other is role or Role.SEARCH in (other, role):
                raise ValueError(
                    f"{name} follows a {other.value}, and one kernel cannot do both; put it in a "
                    "second fused function"
                )
        if role is Role.NORM and (axis := options[0]) not in (-1, (-1,)):
            last = operands[0].ndim - 1
            if axis not in (last, (last,)):
                raise ValueError(f"axis is {axis}; in a fused function, expected the last axis")
        return role

    def _found_count(self, search: Operation, x: TracedArray, options: Options) -> int:
        """How many arrays a search gives."""
        if search.name not in ARRANGEMENTS:
            return 1
        return (max(x.ndim, 1) if search.name == "nonzero" else 1) + bool(options[-1])

    # ---- The end

    def finish(self, returned: Any) -> tuple[Graph, Arrange | None]:
        """The graph, and how to arrange its results unless `call` returns them just so."""
        searches = Role.SEARCH in self._roles
        results: dict[Node, int] = {}

        def place(array: TracedArray) -> int:
            if not isinstance(array, _Last) or array._trace is not self:
                self._node_of(array)
                if searches:
                    raise ValueError("a fused function with a search can return nothing else")
            index = results.setdefault(array._node, len(results))
            return array._node if searches else index

        arrange = _arranger(returned, place)
        self._is_open = False
        if not 1 <= len(results) <= MOST_ARRAYS:
            raise ValueError(
                f"a fused function returned {len(results)} arrays; expected 1 to {MOST_ARRAYS}"
            )
        nodes = () if searches else tuple(results)
        graph = graph_of(
            tuple(self._names), tuple(self._steps), nodes, frozenset(self.rounded.union(nodes))
        )
        is_flat = type(returned) is tuple and all(isinstance(x, TracedArray) for x in returned)
        is_plain = isinstance(returned, TracedArray) or (
            is_flat and 1 < len(returned) == len(nodes)
        )
        return graph, None if is_plain and not searches else arrange


def inlined(returned: Any) -> Any:
    """What a fused function returns to another that is being traced: the same, but rounded."""

    def mark(array: TracedArray) -> int:
        if not isinstance(array, _Last):
            array._trace.rounded.add(array._node)
        return 0

    _arranger(returned, mark)
    return returned


def _arranger(returned: Any, place: Callable[[TracedArray], int]) -> Arrange:
    """What rebuilds `returned`, where each of its arrays is the result that `place` numbers."""
    kind: Any = type(returned)
    if isinstance(returned, TracedArray):
        return itemgetter(place(returned))
    if kind is dict:
        keys, values = concrete(list(returned)), _arranger(list(returned.values()), place)
        return lambda results: dict(zip(keys, values(results)))
    if kind in (tuple, list) or (isinstance(returned, tuple) and hasattr(kind, "_make")):
        make = partial(tuple.__new__, kind) if hasattr(kind, "_make") else kind
        if len(returned) > 1 and all(isinstance(part, TracedArray) for part in returned):
            pick = itemgetter(*map(place, returned))
            return lambda results: make(pick(results))
        parts = [_arranger(part, place) for part in returned]
        return lambda results: make([part(results) for part in parts])
    if returned is None:
        return lambda results: None
    if getattr(returned, "shape", ()):
        refuse_capture()
    raise TypeError(
        f"a fused function's result has type {returned.__class__.__name__}; expected arrays that "
        "follow from its arguments, alone or in tuples, lists or dicts"
    )
