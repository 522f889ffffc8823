"""Host operands: they become plain NumPy arrays, which the simulator takes or a GPU is sent."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from cukern import _dtypes
from cukern._arrays import describe
from cukern._arrays.library import Detour
from cukern._arrays.numpy import NUMPY, is_plain, simulates
from cukern._dispatch import argument_names, call, planned_results
from cukern._layout import dense_strides, span
from cukern._plan import Array, Operation, Options

Host = np.ndarray[Any, Any]


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    names = argument_names(operation, len(outs))
    inputs = [_as_numpy(operand, name) for operand, name in zip(operands, names)]
    first = next((operand for operand in (*operands, *outs) if not _is_scalar(operand)), None)
    if first is None:
        _make_one_an_array(inputs, names)
    targets = []
    for out, name in zip(outs, names[len(operands) :]):
        if _is_tensor(out):
            _torch().prepare_to_write(out, name)
        elif _is_on_host(out) and not isinstance(out, np.ndarray):
            raise TypeError(f"{name} has type {type(out).__name__}; expected an array")
        targets.append(_as_numpy(out, name))
    for array, name in zip((*inputs, *targets), names):
        if isinstance(array, np.ndarray):
            _dtypes.parse(array.dtype, f"the dtype of {name}", _dtypes.NUMBERS)

    if not all(_is_scalar(x) or isinstance(x, np.ndarray) for x in (*inputs, *targets)):
        # A device array among them, which `call` refuses in the same words wherever it meets one.
        return call(operation, tuple(map(_plain, inputs)), tuple(map(_plain, targets)), options)
    results = _run(operation, inputs, targets, names[len(operands) :], options)
    if outs:
        results = list(outs)
    elif _is_tensor(first):
        results = [_torch().from_numpy(result) for result in results]
    return results[0] if len(results) == 1 else tuple(results)


def _make_one_an_array(scalars: list[Any], names: Sequence[str]) -> None:
    """A kernel needs an array. A NumPy scalar among the data can be one and promote as before."""
    slot = int(names[1:2] in (("b",), ("gate",)) and isinstance(scalars[1], np.generic))
    if scalars[slot] is None:
        raise TypeError(f"{names[slot]} is None; expected an array")
    scalars[slot] = np.asarray(scalars[slot])


def _run(
    operation: Operation,
    inputs: Sequence[Any],
    targets: Sequence[Host],
    target_names: Sequence[str],
    options: Options,
) -> list[Host]:
    for target, name in zip(targets, target_names):
        NUMPY.prepare_to_write(target, name)
    if len(targets) == 2 and np.shares_memory(targets[0], targets[1]):
        raise ValueError("the arrays of out share memory; expected separate ones")
    fetch: Callable[[Array], Host]
    if simulates():
        send, fetch = _plain, np.asarray
    else:
        send, fetch = _upload, _download
    operands, sent = tuple(map(send, inputs)), tuple(map(send, targets))

    def write_back() -> None:
        for target, written in zip(targets, sent):
            if written is not target:
                np.copyto(target, fetch(written))

    try:
        results = call(operation, operands, sent, options)
    except IndexError:  # A bad id still leaves its mark in `out`.
        write_back()
        raise
    write_back()
    if targets:
        return []
    results = results if isinstance(results, tuple) else [results]
    specs = planned_results(operation, operands, options)  # CuPy holds float8 as uint8.
    return [fetch(result).view(spec.dtype.numpy) for result, spec in zip(results, specs)]


def _torch() -> Any:
    return import_module("cukern._arrays.torch").TORCH


def _is_tensor(operand: Any) -> bool:
    return isinstance(operand, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_scalar(operand: Any) -> bool:
    return operand is None or isinstance(operand, int | float | np.generic)


def _is_on_host(operand: Any) -> bool:
    return describe(operand)[0] is Detour.HOST


def _as_numpy(operand: Any, name: str) -> Any:
    """A host array as a NumPy one, in the same memory where it has any. Anything else as it is."""
    if not _is_on_host(operand):
        return operand
    if isinstance(operand, str):
        raise TypeError(f"{name} is the text {operand!r}; expected an array or a number")
    if not _is_tensor(operand):
        return np.asarray(operand)
    if not operand.is_cpu:
        raise TypeError(f"{name} is on the {operand.device} device; expected a CUDA or CPU tensor")
    _dtypes.parse(operand.dtype, f"the dtype of {name}", _dtypes.NUMBERS)
    return _torch().to_numpy(operand)


def _plain(operand: Any) -> Any:
    if not isinstance(operand, np.ndarray) or is_plain(operand):
        return operand
    return operand.astype(operand.dtype.newbyteorder("="))


def _upload(operand: Any) -> Any:
    """A CuPy array with the same strides, unless they leave more gaps than data."""
    import cupy

    if not isinstance(operand, np.ndarray):
        return operand
    array = _plain(operand)
    low, high = span(array.shape, array.strides)
    if high - low > 2 * array.nbytes:
        array = array.copy(order="K")
        low, high = span(array.shape, array.strides)
    if array.size == 0:
        return cupy.ndarray(array.shape, array.dtype)
    size = high - low - 1 + array.itemsize
    memory = cupy.cuda.alloc(size)
    stream = cupy.cuda.get_current_stream()
    memory.copy_from_host_async(array.ctypes.data + low, size, stream)
    stream.synchronize()  # The array may be a temporary, or pinned and about to change.
    return cupy.ndarray(array.shape, array.dtype, memory + -low, array.strides)


def _download(array: Array) -> Host:
    """A NumPy array with the same strides as one that `_upload` or a kernel made."""
    import cupy

    if array.size == 0:
        strides = [step * array.itemsize for step in dense_strides(array.shape)]
        return np.ndarray(array.shape, array.dtype, bytearray(1), 0, strides)
    low, high = span(array.shape, array.strides)
    memory = cupy.ndarray((high - low - 1 + array.itemsize,), np.uint8, array.data + low).get()
    return np.ndarray(array.shape, array.dtype, memory, -low, array.strides)
