"""A chain of operations in one kernel, and the quantisation that often ends one."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, Protocol, cast

from cukern import _dtypes
from cukern._arguments import sorted_axes
from cukern._dispatch import call
from cukern._dtypes import FLOAT8, FLOAT32, INT8, DType
from cukern._dynamo import opaque
from cukern._fusion.planning import source_of
from cukern._fusion.recording import Recordings
from cukern._fusion.trace import inlined
from cukern._plan import Array, Call, Operation, Plan
from cukern._program.expression import Apply, Statistic, Value, as_floats, convert
from cukern._program.program import program_of
from cukern._skeletons.operands import array_operand
from cukern._skeletons.row import plan_rows


class Fused(Protocol):
    """What `fuse` returns."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def source(self, *args: Any, **kwargs: Any) -> str:
        """The CUDA source that a call with these arguments would run."""


class Quantized(NamedTuple):
    """The result of `quantize_rows`."""

    values: Array
    scale: Array


@opaque
def _run_fused(find: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs:
        recording, operands = find(function, (*args, *kwargs.values()), tuple(kwargs))
    else:
        recording, operands = find(function, args)
    if recording is None:
        return inlined(function(*args, **kwargs))
    results = call(recording.operation, operands)
    if recording.arrange is None:
        return results
    return recording.arrange(results if isinstance(results, tuple) else (results,))


def fuse(function: Callable[..., Any], /) -> Fused:
    """Make a function of arrays and numbers run as one kernel.

    The function is traced once for each combination of dtypes. Numbers, whether arguments or
    constants, reach the kernel at run time, so a new value compiles nothing.

    Parameters
    ----------
    function : callable
        It may use operators, ``.astype``, NumPy's common ufuncs and `numpy.where`, and cukern's
        activations and bitwise functions. Around those it may hold one norm over the last axis and
        end in `quantize_rows`, or it may end in a search such as `argwhere`. Dtypes follow NumPy.
        16-bit values are kept in float32, except those that it returns.

    Returns
    -------
    callable
        It takes the same arguments. Its ``source(*args)`` gives the generated CUDA source.

    Examples
    --------
    >>> @ck.fuse
    ... def gated(x, gate, shift):
    ...     return ck.rms_norm(x, eps=0) * ck.relu(gate) + shift
    >>> gated(np.array([4.0, -4.0]), np.array([2.0, -1.0]), 0.5)
    array([2.5, 0.5])
    """
    if not callable(function):
        raise TypeError(f"function has type {type(function).__name__}; expected a callable")
    find = Recordings().find

    @wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return _run_fused(find, function, args, kwargs)

    def source(*args: Any, **kwargs: Any) -> str:
        recording, operands = find(function, (*args, *kwargs.values()), tuple(kwargs))
        if recording is None:
            raise TypeError("source was called inside a fused function; expected real arrays")
        return source_of(recording.operation, operands)

    fused.source = source  # type: ignore[attr-defined]
    return cast(Fused, fused)


def _express_quantised(x: Value, dtype: DType) -> tuple[Value, Value]:
    (x,) = as_floats(x=x)
    x = x if x.dtype.compute is FLOAT32 else convert(x, FLOAT32)
    header = "ops/quantisation.cuh"
    row = Statistic(FLOAT32, header, f"Quantisation<{dtype.cuda}>", 4, passes=2, args=(x,))
    values = Apply(dtype, header, "quantise", args=(row, x))
    return values, Apply(FLOAT32, header, "scale_of", args=(row,))


def _plan_quantised(call: Call) -> Plan:
    x = array_operand(call, 0)
    return plan_rows(call, program_of(call), x.shape, sorted_axes(-1, len(x.shape)), {0: x})


_QUANTIZE_ROWS = Operation("quantize_rows", ("x",), _plan_quantised, _express_quantised)


def quantize_rows(x: Array, /, dtype: Any) -> Quantized:
    """Quantise each row of the last axis with a scale of its own, so that ``values * scale ≈ x``.

    Parameters
    ----------
    x : array
        The input. It is taken in float32.
    dtype : dtype
        int8 or float8_e4m3fn. CuPy has no float8, and gets those bits as uint8.

    Returns
    -------
    Quantized
        ``(values, scale)``. `scale` is float32, of shape ``x.shape[:-1] + (1,)``: a row's largest
        magnitude over 127 or 448, or 1 for a row of zeros. `values` is ``x / scale``, rounded to
        nearest with ties to even. A row with a NaN or an infinity gets a NaN scale, and values of
        0 in int8 and NaN in float8.

    Examples
    --------
    >>> ck.quantize_rows(np.array([254.0, -5.0, 0.9]), np.int8)
    Quantized(values=array([127,  -2,   0], dtype=int8), scale=array([2.], dtype=float32))
    """
    options = (_dtypes.parse(dtype, "dtype", (INT8, FLOAT8)),)
    return tuple.__new__(Quantized, call(_QUANTIZE_ROWS, (x,), None, options))
