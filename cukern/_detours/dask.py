"""Dask arrays: each chunk of the result is a task that calls cukern on NumPy or CuPy chunks."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import isnan, nan, prod
from typing import Any

import dask.array as da
import numpy as np

from cukern import _dtypes, padding, search
from cukern._arguments import sorted_axes
from cukern._arrays import dense_spec, describe, spec_of
from cukern._arrays.library import Detour
from cukern._detours.families import ANY_TARGET, BY_NAME, Family, family_of
from cukern._dispatch import call
from cukern._dtypes import DType
from cukern._layout import Ints
from cukern._plan import Array, Call, Operation, Options, Plan


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    if BY_NAME.get(operation.name) is not operation:
        raise TypeError(
            f"{operation.name} does not take Dask arrays; compute them first, or use map_blocks"
        )
    if outs:
        raise TypeError("out cannot be used with Dask arrays, which are lazy; leave it out")
    operands = _as_dask(operation, operands)
    family = family_of(operation)
    plan = _plan(operation, operands, options)
    x = operands[0]
    if family is Family.PAD:
        results = [_pad(x, *padding.pad_arguments(options[0]))]  # type: ignore[arg-type]
    elif family is Family.COUNT:
        results = [_count(x, *options)]
    elif family is Family.SEARCH:
        results = _search(operation.name, x, *options)
    else:
        results = _blockwise(operation, operands, options, plan)
    return results[0] if len(results) == 1 else tuple(results)


def _as_dask(operation: Operation, operands: Sequence[Any]) -> list[Any]:
    """Scalars as they are, and arrays as Dask's, whose chunks must all be in one kind of place."""
    converted = []
    places: dict[bool, str] = {}
    for operand, name in zip(operands, operation.operands):
        if not isinstance(describe(operand)[0], type):
            if isinstance(operand, list | tuple):
                operand = np.asarray(operand)
            is_lazy = isinstance(operand, da.Array)
            chunk = da.utils.meta_from_array(operand) if is_lazy else operand
            signature = describe(chunk)[0]
            on_gpu = not isinstance(signature, Detour) and type(chunk).__module__ == "cupy"
            if not (on_gpu or isinstance(chunk, np.ndarray)):
                raise TypeError(
                    f"{name} holds {type(chunk).__name__} data; with Dask, expected NumPy or CuPy"
                )
            places.setdefault(on_gpu, name)
            if not is_lazy:
                operand = da.from_array(operand, chunks=-1, asarray=False)
            operand = _without_empty_chunks(operand)
        converted.append(operand)
    if len(places) > 1:
        raise ValueError(
            f"{places[False]} is on the host but {places[True]} is on a GPU; "
            "move them to the same place"
        )
    return converted


def _without_empty_chunks(x: Array) -> Array:
    """Dask's broadcasting and reshaping go wrong on them."""
    axes = [axis for axis, sizes in enumerate(x.chunks) if 0 in sizes and not isnan(x.shape[axis])]
    return x.rechunk({axis: tuple(filter(None, x.chunks[axis])) or (0,) for axis in axes})


def _plan(operation: Operation, operands: Sequence[Any], options: Options) -> Plan:
    """The plan for the whole arrays, which raises now what each task would raise later."""
    specs, values = [], []
    for operand, name in zip(operands, operation.operands):
        signature, value = describe(operand)
        values.append(value)
        if signature is Detour.DASK:
            shape = tuple([1 if isnan(extent) else int(extent) for extent in operand.shape])
            specs.append(dense_spec(operand.dtype, shape, name))
        else:
            specs.append(spec_of(signature, name))  # type: ignore[arg-type]
    plan = operation.plan(Call(operation, tuple(specs), (), options, ANY_TARGET))
    for check in plan.checks:
        check(values)
    return plan


def _meta(like: Array, rank: int, dtype: Any) -> Array:
    return da.utils.meta_from_array(like, rank, dtype)


def _require_known(x: Array, axes: Sequence[int]) -> None:
    if any(isnan(x.shape[axis]) for axis in axes):
        raise ValueError(
            "the array's chunk sizes are unknown; call its compute_chunk_sizes() first"
        )


@dataclass(frozen=True)
class _Task:
    """An operation and its options, in the terms that pickle can send to another process."""

    name: str
    options: tuple[Any, ...]  # With NumPy's dtypes.

    def __call__(self, *operands: Any) -> Any:
        options = [_dtypes.BY_NAME[o.name] if isinstance(o, np.dtype) else o for o in self.options]
        return call(BY_NAME[self.name], operands, None, tuple(options))


def _blockwise(
    operation: Operation, operands: Sequence[Any], options: Any, plan: Plan
) -> list[Array]:
    """An elementwise function, or a norm, for which the normalised axes become whole."""
    rank = len(plan.results[0].shape)
    whole: Ints = ()
    if family_of(operation) is Family.NORM:
        whole = sorted_axes(options[0], rank)
        _require_known(operands[0], whole)
    arguments: list[Any] = []
    for operand, name in zip(operands, operation.operands):
        axes: Ints | None = None
        if isinstance(operand, da.Array):
            axes = whole if name in ("weight", "bias") else tuple(range(rank - operand.ndim, rank))
            operand = operand.rechunk({i: -1 for i, axis in enumerate(axes) if axis in whole})
        arguments += [operand, axes]

    like = next(operand for operand in operands if isinstance(operand, da.Array))
    metas = [_meta(like, rank, spec.dtype.numpy) for spec in plan.results]
    task = _Task(operation.name, tuple([o.numpy if isinstance(o, DType) else o for o in options]))
    blocks = da.blockwise(task, tuple(range(rank)), *arguments, token=operation.name, meta=metas[0])
    if len(metas) == 1:
        return [blocks]
    return [blocks.map_blocks(operator.itemgetter(i), meta=meta) for i, meta in enumerate(metas)]


def _pad(x: Array, pad_width: Any, mode: str, constant_values: Any) -> Array:
    """The chunks at the ends of an axis pad themselves, once they hold all that this reads."""
    widths = padding.widths_of(pad_width, x.ndim)
    padded = [axis for axis, pair in enumerate(widths) if any(pair)]
    _require_known(x, padded)
    for axis in padded:
        (before, after), length = widths[axis], x.shape[axis]
        if mode == "wrap" and x.numblocks[axis] > 1 and max(before, after) <= length:
            lead = (slice(None),) * axis
            parts = [x[(*lead, slice(length - before, None))], x, x[(*lead, slice(after))]]
            x = da.concatenate([part for part in parts if part.shape[axis]], axis)
            widths[axis] = (0, 0)
        elif mode == "wrap":
            x = x.rechunk({axis: -1})
        elif mode != "constant":
            sizes = x.chunks[axis]
            for width in (before, after):
                read = {"edge": 1, "reflect": width + 1, "symmetric": width}[mode] if width else 0
                sizes = _grow_first(sizes, read)[::-1]
            x = x.rechunk({axis: sizes})

    chunks = [list(sizes) for sizes in x.chunks]
    for sizes, (before, after) in zip(chunks, widths):
        sizes[0] += before
        sizes[-1] += after
    task = partial(_pad_chunk, widths, x.numblocks, mode, constant_values)
    meta = _meta(x, x.ndim, x.dtype)
    return x.map_blocks(task, token="pad", chunks=tuple(map(tuple, chunks)), meta=meta)


def _grow_first(sizes: Ints, least: int) -> Ints:
    """Merges chunks into the first until it has `least` elements, or all."""
    count = int(np.searchsorted(np.cumsum(sizes), least)) + 1
    return (sum(sizes[:count]), *sizes[count:])


def _pad_chunk(
    widths: Sequence[Ints], counts: Ints, mode: str, values: Any, chunk: Array, block_id: Ints = ()
) -> Array:
    own = [
        (before * (index == 0), after * (index == count - 1))
        for (before, after), index, count in zip(widths, block_id, counts)
    ]
    return padding.pad(chunk, own, mode, constant_values=values) if any(map(any, own)) else chunk


def _count(x: Array, axis: Any = None, keepdims: Any = False) -> Array:
    axes = tuple(range(x.ndim)) if axis is None else sorted_axes(axis, x.ndim)
    chunks = tuple([(1,) * len(sizes) if i in axes else sizes for i, sizes in enumerate(x.chunks)])
    task = partial(search.count_nonzero, axis=axes, keepdims=True)
    counts = x.map_blocks(task, chunks=chunks, meta=_meta(x, x.ndim, np.int64))
    return counts.sum(axes, keepdims=keepdims)


def _search(name: str, x: Array, *options: Any) -> list[Array]:
    """Searches the flattened array, whose chunks follow one another in C order."""
    dtype, size, _, with_count = options
    if size is not None:
        raise TypeError("size cannot be used with Dask arrays; leave it out")
    _require_known(x, range(x.ndim))
    flat = (x if x.size else x.rechunk(-1)).ravel()  # Dask cannot reshape several empty chunks.
    unknown = (nan,) * flat.numblocks[0]
    found = flat.map_blocks(_find, chunks=(unknown,), meta=_meta(x, 1, np.int64))
    if name == "flatnonzero":
        results = [found.astype(dtype.numpy)]
    elif name == "nonzero":
        meta = _meta(x, 1, dtype.numpy)
        results = [
            found.map_blocks(_coordinates, x.shape, axis, dtype.numpy, meta=meta)
            for axis in range(x.ndim)
        ]
    else:
        meta = _meta(x, 2, dtype.numpy)
        shape = {"chunks": (unknown, (x.ndim,)), "new_axis": 1}
        results = [found.map_blocks(_points, x.shape, dtype.numpy, meta=meta, **shape)]
    return [*results, *[_count(x)] * with_count]


def _find(chunk: Array, block_info: Any = None) -> Array:
    ((start, _),) = block_info[0]["array-location"]
    return search.flatnonzero(chunk) + start


def _coordinates(flat: Array, shape: Ints, axis: int, dtype: Any) -> Array:
    return (flat // max(prod(shape[axis + 1 :]), 1) % max(shape[axis], 1)).astype(dtype, copy=False)


def _points(flat: Array, shape: Ints, dtype: Any) -> Array:
    points = np.empty_like(flat, dtype, shape=(len(flat), len(shape)))
    for axis in range(len(shape)):
        points[:, axis] = _coordinates(flat, shape, axis, dtype)
    return points
