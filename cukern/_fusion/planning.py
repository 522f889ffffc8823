"""Plans for graphs, by way of the skeletons' own."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from cukern._dispatch import call
from cukern._fusion.graph import Graph, Node, Role, Step, shapes_of
from cukern._layout import Ints
from cukern._plan import ArraySpec, Call, Counted, Launch, Operation, Plan
from cukern._program.expression import Input, walk
from cukern._program.program import Kinds, Program, kinds_of, operand_values
from cukern._skeletons.map import plan_map
from cukern._skeletons.operands import array_operand
from cukern._skeletons.row import plan_rows
from cukern._skeletons.row_kernel import Frame
from cukern._skeletons.select import Form, plan_select
from cukern.search import plan_count

_NAME = "fused"  # It enters the source, and so is never the user's.
_MOST_EARLY_BYTES = 32 << 10  # A longer row alone takes half of its threads' registers.
ARRANGEMENTS = {"nonzero": "axes", "argwhere": "points", "flatnonzero": "flat"}


@lru_cache(maxsize=1024)
def operation_of(graph: Graph) -> Operation:
    return Operation(_NAME, graph.operands, partial(_plan, graph))


class _Described(Exception):
    pass


def _interrupt(call: Call) -> Plan:
    raise _Described(call)


def describe_call(names: tuple[str, ...], operands: tuple[Any, ...]) -> Call:
    """What a plan would be told of `operands`, from whichever library they come."""
    try:
        call(Operation(_NAME, names, _interrupt), operands)
    except _Described as described:
        return described.args[0]
    raise AssertionError("no plan was asked for")


def source_of(operation: Operation, operands: tuple[Any, ...]) -> str:
    plan = operation.plan(describe_call(operation.operands, operands))
    finish = [plan.wait.finish] if isinstance(plan.wait, Counted) else []
    return "\n".join([launch.kernel.source for launch in (*plan.launches, *finish)])


def _plan(graph: Graph, call: Call) -> Plan:
    given = [spec.shape if isinstance(spec, ArraySpec) else () for spec in call.operands]
    shapes = shapes_of(graph.steps, given)
    for step in graph.steps:
        if step.role is Role.SEARCH:
            return _plan_search(graph, call, step)

    # A kernel walks one shape, so each run of results of one shape has its own.
    parts = [
        partial(_plan_part, graph, call, shapes, tuple(results))
        for _, results in groupby(graph.results, shapes.get)
    ]
    plans = [part(Frame()) for part in parts]
    if len(plans) == 1:
        return plans[0]
    plans = [part(_frame(plans[:i], plans[i + 1 :])) for i, part in enumerate(parts)]
    return Plan(
        tuple([result for plan in plans for result in plan.results]),
        tuple([launch for plan in plans for launch in plan.launches]),
        tuple([size for plan in plans for size in plan.scratch]),
        tuple([check for plan in plans for check in plan.checks]),
    )


def _plan_search(graph: Graph, call: Call, step: Step) -> Plan:
    program = _program(graph, kinds_of(call), tuple(step.results))
    options: Any = step.options
    if step.operation.name in ARRANGEMENTS:
        return plan_select(call, program, Form(ARRANGEMENTS[step.operation.name], *options))
    return plan_count(call, program, *options)


def _plan_part(
    graph: Graph, call: Call, shapes: Mapping[Node, Ints], results: tuple[Node, ...], frame: Frame
) -> Plan:
    kinds, shape = kinds_of(call), shapes[results[0]]
    program = _program(graph, kinds, results)
    if program.statistics:
        views = {slot: array_operand(call, slot) for slot in program.arrays}
        if early := _early_slots(program, views, shape):
            program = _program(graph, kinds, results, early=early)
        return plan_rows(call, program, shape, (len(shape) - 1,), views, frame)

    # To a map, the slots before its results are operands that it does not read.
    skipped = frame.before_scratch + frame.before_results
    plan = plan_map(call, _program(graph, kinds, results, skipped) if skipped else program)
    return plan._replace(launches=tuple([_padded(launch, frame) for launch in plan.launches]))


def _early_slots(program: Program, views: Mapping[int, ArraySpec], shape: Ints) -> Ints:
    """An array, such as a gate, to load with the row though it is used after the first statistic.

    A thread then waits for memory once. Smaller arrays are in the cache, and registers have room
    for one at most, beside a row that is held as narrow as it is stored.
    """
    row = program.statistics[0].args[0]
    itemsize = row.dtype.itemsize
    if program.held_dtype(row) is not row.dtype or shape[-1] * itemsize > _MOST_EARLY_BYTES:
        return ()
    loaded = [value.slot for value in walk([row]) if isinstance(value, Input)]
    late = [(slot, view) for slot, view in views.items() if slot not in loaded]
    whole = [(slot, view) for slot, view in late if view.shape == shape and len(shape) > 1]
    return tuple([slot for slot, view in whole if view.dtype.itemsize <= itemsize][:1])


def _frame(before: Sequence[Plan], after: Sequence[Plan]) -> Frame:
    return Frame(
        before_scratch=sum([len(plan.scratch) for plan in before]),
        before_results=sum([len(p.scratch) for p in after] + [len(p.results) for p in before]),
        after_results=sum([len(plan.results) for plan in after]),
    )


def _padded(launch: Launch, frame: Frame) -> Launch:
    """The launch, given further slots past the end of its kernel's parameters."""
    slots = launch.kernel.slots + "Q" * frame.after_results
    return launch._replace(kernel=launch.kernel._replace(slots=slots))


@lru_cache(maxsize=1024)
def _program(
    graph: Graph, kinds: Kinds, results: tuple[Node, ...], skipped: int = 0, early: Ints = ()
) -> Program:
    values = graph.express(operand_values(kinds, graph.operands))
    rounded = [values[node] for node in graph.rounded]
    inputs = [values[~slot] for slot in early]
    return Program(_NAME, [values[node] for node in results], len(kinds) + skipped, rounded, inputs)
