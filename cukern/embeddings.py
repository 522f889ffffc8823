"""Embedding look-ups fused with the norm that follows them."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, reduce
from math import gcd
from typing import Any

import numpy as np

from cukern import _dtypes
from cukern._dispatch import call
from cukern._dynamo import opaque
from cukern._fusion.graph import Graph, Role
from cukern._fusion.recording import find_callback
from cukern._fusion.tracer import refuse_function
from cukern._layout import PACK_BYTES
from cukern._normalise import express_norm, parameter_views
from cukern._plan import Array, ArraySpec, Call, Operation, Plan, Verified
from cukern._program.expression import (
    Input,
    TableLength,
    TableRow,
    Value,
    apply,
    as_floats,
    convert,
    count,
    require,
    walk,
)
from cukern._program.program import program_of
from cukern._skeletons.operands import array_operand, broadcast
from cukern._skeletons.row import plan_rows
from cukern._skeletons.row_kernel import Frame

MOST_TABLES = 16
_SEQUENCES = (tuple, list)
_PARAMETERS = ("weight", "bias", "eps", "weight_offset")


def _express(centred: bool, n: int, combine: Graph | None, *operands: Any) -> Value:
    weight, bias, eps, weight_offset, *constants, _waits, dtype = operands[2 * n :]
    rows = {}
    for table, ids in zip(operands[:n], operands[n:]):
        require(ids, _dtypes.INTEGERS, "integers", ids.name)
        rows[table.name] = TableRow(table.dtype, table.slot, ids)
    if combine:
        total = _combined(combine, rows, constants)
    else:
        terms = as_floats(**rows)
        if dtype is _dtypes.FLOAT64:
            terms = tuple([convert(term, dtype) for term in terms])
        total = reduce(partial(apply, "arithmetic", "add"), terms)
    return express_norm(
        centred, total, weight, bias, eps, weight_offset, dtype=dtype or total.dtype
    )


def _combined(combine: Graph, rows: dict[str, TableRow], constants: Sequence[Value]) -> Value:
    for step in combine.steps:
        if step.role is not Role.ELEMENTWISE:
            raise ValueError(f"combine uses {step.operation.name}; expected elementwise work alone")
    total = combine.express([*rows.values(), *constants])[combine.results[0]]
    used = walk([total])
    for name, row in rows.items():
        if row not in used:  # Its ids would go unchecked.
            raise ValueError(f"combine does not use the row of {name}; leave that table out")
    return as_floats(combine=total)[0]


@cache
def _count_missing(n: int) -> Callable[..., Value]:
    def express(*operands: Input) -> Value:
        lengths = [TableLength(_dtypes.INT64, table.slot) for table in operands[:n]]
        missing = (
            apply("embeddings", "is_missing", ids, length, dtype=_dtypes.BOOL)
            for ids, length in zip(operands[n:], lengths)
        )
        return count(reduce(partial(apply, "bitwise", "bitwise_or"), missing))

    return express


def _plan(n: int, call: Call) -> Plan:
    names = call.operation.operands
    tables = [array_operand(call, slot) for slot in range(n)]
    ids = {slot: array_operand(call, slot) for slot in range(n, 2 * n)}
    for table, name in zip(tables, names):
        if len(table.shape) != 2 or table.shape[1] != tables[0].shape[1]:
            width = tables[0].shape[1] if table is not tables[0] else "width"
            raise ValueError(f"{name} has shape {table.shape}; expected (rows, {width})")
    program = program_of(call)
    positions = broadcast(call, ids)
    shape, axes = (*positions, tables[0].shape[1]), (len(positions),)

    views = {slot: _row_view(table) for slot, table in enumerate(tables)}
    for slot, spec in ids.items():
        views[slot] = spec._replace(shape=(*spec.shape, 1), strides=(*spec.strides, 0))
    views |= parameter_views(call, shape, axes, "the result")
    views = {slot: views[slot] for slot in program.arrays}
    plan = plan_rows(call, program, shape, axes, views, order=range(len(shape))[::-1])
    waits, _ = call.options
    if not waits or 0 in positions:
        return plan._replace(in_place=())

    # The ids are checked first, by a count whose result is the mailbox. The host then waits for
    # that alone, while the look-up runs.
    counting = partial(
        plan_rows,
        call._replace(outs=()),
        program_of(call, _count_missing(n)),
        positions,
        tuple(range(len(positions))),
        ids,
    )
    check = counting(Frame(before_scratch=len(plan.scratch), after_results=1))
    frame = Frame(before_results=len(check.scratch) + 1)
    plan = plan_rows(call, program, shape, axes, views, frame, range(len(shape))[::-1])
    explain = partial(_explain, names, [table.shape[0] for table in tables])
    return plan._replace(
        launches=check.launches + plan.launches,
        scratch=plan.scratch + check.scratch,
        in_place=(),
        wait=Verified(explain, 'mode="fill"'),
    )


def _row_view(table: ArraySpec) -> ArraySpec:
    """Any one row of `table`."""
    pitch = table.strides[0] * table.dtype.itemsize if table.shape[0] > 1 else 0
    misalignment = gcd(table.misalignment, pitch, PACK_BYTES) % PACK_BYTES
    return ArraySpec(table.dtype, table.shape[1:], table.strides[1:], misalignment)


def _explain(
    names: Sequence[str], lengths: Sequence[int], fetch: Callable[[int], Any]
) -> Exception:
    for table, length in enumerate(lengths):
        slot = len(lengths) + table
        ids = fetch(slot)
        for position in map(tuple, np.argwhere((ids < 0) | (ids >= length))[:1].tolist()):
            return IndexError(
                f"{names[slot]} has the id {ids[position]} at position {position}, but "
                f"{names[table]} has {length} rows; expected 0 <= id < {length}"
            )
    return IndexError("an id was outside its table, and has since been overwritten")


@lru_cache(maxsize=1024)
def _operation(centred: bool, n: int, combine: Graph | None) -> Operation:
    name = "embedding_layer_norm" if centred else "embedding_rms_norm"
    arrays = [f"{kind}[{index}]" for kind in ("tables", "indices") for index in range(n)]
    operands = (*arrays, *_PARAMETERS)
    if combine:  # Under another name, because the gradient of a sum would be wrong for it.
        name, operands = f"{name}_with_combine", operands + combine.operands[n:]
    return Operation(name, operands, partial(_plan, n), partial(_express, centred, n, combine))


def _trace(combine: Callable[..., Any], tables: tuple[Any, ...]) -> tuple[Graph, tuple[Any, ...]]:
    """What `combine` does with a row of each table, and its constants."""
    if not callable(combine):
        raise TypeError(f"combine has type {type(combine).__name__}; expected a callable")
    recording, operands = find_callback(combine, tables)
    if recording is None:
        refuse_function("an embedding")
    if recording.arrange or len(recording.graph.results) != 1:
        raise ValueError("combine must return one array, by elementwise work on the rows")
    return recording.graph, operands[len(tables) :]


@opaque
def _embed(
    centred: bool,
    tables: Any,
    indices: Any,
    parameters: tuple[Any, ...],
    combine: Callable[..., Any] | None,
    mode: str,
    dtype: Any,
    out: Array | None,
) -> Array:
    if not isinstance(tables, _SEQUENCES):
        tables, indices = (tables,), (indices,)
    n = len(tables)
    if not 1 <= n <= MOST_TABLES:
        raise ValueError(f"tables has {n} entries; expected 1 to {MOST_TABLES}")
    if not isinstance(indices, _SEQUENCES):
        indices = (indices,)
    if len(indices) != n:
        raise ValueError(f"indices has {len(indices)} array(s); expected {n}, one for each table")
    if mode != "raise" and mode != "fill":
        raise ValueError(f"mode is {mode!r}; expected 'raise' or 'fill'")
    dtype = None if dtype is None else _dtypes.parse(dtype, "dtype", _dtypes.FLOATS)
    operands = (*tables, *indices, *parameters)
    graph = None
    if combine is not None:
        graph, constants = _trace(combine, tuple(tables))
        operands += constants
    return call(_operation(centred, n, graph), operands, out, (mode == "raise", dtype))


def embedding_layer_norm(
    tables: Array | Sequence[Array],
    indices: Array | Sequence[Array],
    /,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    combine: Callable[..., Any] | None = None,
    mode: str = "raise",
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Sum a row from each table, unrounded, and take the `layer_norm` of that, in one pass.

    Parameters
    ----------
    tables : array or sequence of arrays
        1 to 16 tables of shape ``(rows_i, width)``.
    indices : array or sequence of arrays
        Integer ids for each table. They broadcast together.
    weight, bias, eps, weight_offset
        As for `layer_norm`.
    combine : callable, optional
        Replaces the sum. It takes a row of each table, and is traced as in `fuse`.
    mode : {"raise", "fill"}
        An id outside its table is never read, and its row of the result is NaN. "raise" also
        raises IndexError, for which it must wait for the GPU.
    dtype : dtype, optional
        Of the result. By default the one that the tables promote to.
    out : array, optional
        Receives the result.

    Returns
    -------
    array
        Of the ids' broadcast shape, followed by ``width``.

    Examples
    --------
    >>> tokens = np.array([[0.0, 2.0], [5.0, -3.0]])
    >>> positions = np.array([[-2.0, 0.0], [-1.0, -1.0]])
    >>> ck.embedding_layer_norm([tokens, positions], [np.array([0, 1]), np.arange(2)], eps=0)
    array([[-1.,  1.],
           [ 1., -1.]])
    """
    return _embed(
        True, tables, indices, (weight, bias, eps, weight_offset), combine, mode, dtype, out
    )


def embedding_rms_norm(
    tables: Array | Sequence[Array],
    indices: Array | Sequence[Array],
    /,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    combine: Callable[..., Any] | None = None,
    mode: str = "raise",
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Sum a row from each table, unrounded, and take the `rms_norm` of that, in one pass.

    Parameters
    ----------
    tables : array or sequence of arrays
        1 to 16 tables of shape ``(rows_i, width)``.
    indices : array or sequence of arrays
        Integer ids for each table. They broadcast together.
    weight, bias, eps, weight_offset
        As for `rms_norm`.
    combine : callable, optional
        Replaces the sum. It takes a row of each table, and is traced as in `fuse`.
    mode : {"raise", "fill"}
        An id outside its table is never read, and its row of the result is NaN. "raise" also
        raises IndexError, for which it must wait for the GPU.
    dtype : dtype, optional
        Of the result. By default the one that the tables promote to.
    out : array, optional
        Receives the result.

    Returns
    -------
    array
        Of the ids' broadcast shape, followed by ``width``.

    Examples
    --------
    >>> tokens = np.array([[0.0, 2.0], [5.0, -3.0]])
    >>> positions = np.array([[-2.0, 0.0], [-1.0, -1.0]])
    >>> ck.embedding_rms_norm([tokens, positions], [np.array([0, 1]), np.arange(2)], eps=0)
    array([[-1.,  1.],
           [ 1., -1.]])
    """
    return _embed(
        False, tables, indices, (weight, bias, eps, weight_offset), combine, mode, dtype, out
    )
