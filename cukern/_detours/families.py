"""How an operation treats its axes, for the detours that add axes or split them."""

import enum
from functools import partial

from cukern import activations, bitwise, embeddings, norms, padding, search
from cukern._fusion.graph import Graph, Role
from cukern._normalise import plan_norm
from cukern._plan import Operation, Target
from cukern._skeletons.map import plan_elementwise

# For a plan of which only the results and the errors matter: they are the same on every device.
ANY_TARGET = Target(cluster_blocks=16, shared_bytes=227 << 10)

# The operations that every process has. Those of embeddings and fused functions are made on demand.
BY_NAME = {
    value.name: value
    for module in (activations, bitwise, norms, padding, search)
    for value in vars(module).values()
    if isinstance(value, Operation)
}


class Family(enum.Enum):
    ELEMENTWISE = enum.auto()
    NORM = enum.auto()  # Its first option is the axis.
    COUNT = enum.auto()  # Likewise, or None for all.
    SEARCH = enum.auto()
    PAD = enum.auto()
    EMBEDDING = enum.auto()
    ROWS = enum.auto()  # Any other that broadcasts its arrays and reduces only the last axis.


def family_of(operation: Operation) -> Family | None:
    plan = operation.plan
    if plan is plan_elementwise:
        return Family.ELEMENTWISE
    if plan is plan_norm:
        return Family.NORM
    if BY_NAME.get(operation.name) is operation:
        return {"pad": Family.PAD, "count_nonzero": Family.COUNT}.get(operation.name, Family.SEARCH)
    if isinstance(plan, partial) and plan.func.__module__ == embeddings.__name__:
        return Family.EMBEDDING
    if isinstance(plan, partial) and isinstance(graph := plan.args[0], Graph):
        return Family.SEARCH if any(s.role is Role.SEARCH for s in graph.steps) else Family.ROWS
    return Family.ROWS if operation.name == "quantize_rows" else None
