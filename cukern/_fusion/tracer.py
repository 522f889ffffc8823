"""The stand-ins that a fused function is run on. They tell a `Trace` what is done to them."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from cukern import _dtypes, search
from cukern._fusion import ufuncs
from cukern._fusion.graph import Node
from cukern._layout import Ints

if TYPE_CHECKING:
    from cukern._fusion.trace import Trace


def refuse_function(name: str) -> NoReturn:
    raise TypeError(
        f"{name} cannot be fused; a fused function may use operators, NumPy's common ufuncs, where "
        "and clip, and cukern's activations, bitwise functions, norms, searches and quantize_rows"
    )


def refuse_capture() -> NoReturn:
    raise TypeError("a fused function uses an array that it was not given; pass it as an argument")


class Traced:
    """A stand-in for an array or a number."""

    def __init__(self, trace: "Trace", node: Node) -> None:
        self._trace = trace
        self._node = node

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if not any(isinstance(operand, TracedArray) for operand in operands):
            return getattr(ufunc, method)(*map(concrete, operands), **options)
        if method != "__call__" or options:
            suffix = f" with {next(iter(options))}=" if method == "__call__" else f".{method}"
            refuse_function(f"numpy.{ufunc.__name__}{suffix}")
        if ufunc in ufuncs.BITWISE:
            return ufuncs.BITWISE[ufunc](*operands)
        if ufunc not in ufuncs.UFUNCS:
            refuse_function(f"the ufunc {ufunc.__name__}")
        exponent = operands[-1]
        if ufunc is np.power and type(exponent) in (int, float):  # noqa: SIM102
            if exponent in ufuncs.SIMPLE_EXPONENTS:
                return self._trace.apply(ufuncs.SIMPLE_POWER, operands, (exponent,))
        return self._trace.apply(ufuncs.UFUNCS[ufunc], operands)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if not any(issubclass(kind, TracedArray) for kind in types):
            return function(*concrete(args), **{k: concrete(v) for k, v in options.items()})
        if function is np.where and len(args) == 3:
            return self._trace.apply(ufuncs.WHERE, args)
        if function not in FUNCTIONS:
            refuse_function(f"numpy.{function.__name__}")
        return FUNCTIONS[function](*args, **options)


class TracedArray(Traced):
    """Stands for an array, whose elements are not known."""

    __hash__ = None  # type: ignore[assignment]

    @property
    def dtype(self) -> Any:
        return self._trace.native_dtype(self._trace.value_of(self).dtype)

    @property
    def shape(self) -> Ints:
        return self._trace.shape_of(self, "shape")

    @property
    def ndim(self) -> int:
        return len(self._trace.shape_of(self, "ndim"))

    def astype(self, dtype: Any, *, copy: bool = True) -> "TracedArray":
        parsed = _dtypes.parse(dtype, "the dtype given to astype", ufuncs.REALS)
        return self._trace.apply(ufuncs.ASTYPE, (self,), (parsed,))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self, min, max)

    def _update(self, ufunc: np.ufunc, other: Any) -> "TracedArray":
        """An operator such as `+=`. It keeps the dtype, and shows under all the array's names."""
        if self._node < 0:
            raise TypeError("a fused function cannot write to an argument; use x = x + y, not +=")
        result = ufunc(self, other)
        own, given = self._trace.value_of(self).dtype, self._trace.value_of(result).dtype
        if "buif".index(given.kind) > "buif".index(own.kind):
            raise TypeError(f"{ufunc.__name__} gives {given}, which an array of {own} cannot hold")
        self._node = (result if given is own else result.astype(own.name))._node
        return self

    def __bool__(self) -> bool:
        raise TypeError(
            "a fused function cannot branch on an array, whose values are not known while it is "
            "traced; use numpy.where, and & | ~ for and, or, not"
        )

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "an array in a fused function has no values to convert; use operators, NumPy's ufuncs "
            "and cukern's functions on it"
        )

    __float__ = __int__ = __index__ = __array__

    def __getitem__(self, *args: Any) -> NoReturn:
        raise TypeError(
            "a fused function cannot index an array; pass a view, which is not copied, instead"
        )

    __setitem__ = __iter__ = __getitem__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"an array in a fused function has no {name}, only astype, clip, dtype, ndim and shape"
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, *args: Any, **options: Any) -> NoReturn:
        if any(not issubclass(kind, Traced) for kind in types) or _has_tensor(*args):
            refuse_capture()
        refuse_function(f"PyTorch's {function.__name__}")

    def __repr__(self) -> str:
        return "<an array in a fused function>"


class TracedNumber(Traced):
    """Stands for a number that was an argument, or follows from some.

    Plain arithmetic on it is replayed at each call. Any other use takes its value, and so ties the
    trace to the values of the arguments in `sources`.
    """

    def __init__(self, trace: "Trace", node: Node, sources: frozenset[int]) -> None:
        super().__init__(trace, node)
        self._sources = sources

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(scale, float)` hold."""
        return type(self._trace.operands[~self._node])

    def __getattr__(self, name: str) -> Any:
        return getattr(concrete(self), name)


def concrete(operand: Any) -> Any:
    """`operand`, with the values of its traced numbers."""
    if type(operand) in (tuple, list):
        return type(operand)(map(concrete, operand))
    if not isinstance(operand, TracedNumber):
        return operand
    operand._trace.pins.update((slot, "value") for slot in operand._sources)
    return operand._trace.operands[~operand._node]


def _has_tensor(args: Any = (), *options: Any) -> bool:
    return any(hasattr(arg, "data_ptr") for arg in args if not isinstance(arg, Traced))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        return np.positive(a)  # A copy, which `+=` on `a` leaves alone.
    if isinstance(a, TracedArray) and (dtype := a._trace.value_of(a).dtype).kind in "iu":
        # As in NumPy, a Python int past the dtype's range clips nothing.
        low = _limited(low, builtins.max, dtype.bounds[0])
        high = _limited(high, builtins.min, dtype.bounds[1])
    raised = a if low is None else np.maximum(a, low)
    return raised if high is None else np.minimum(raised, high)


def _limited(bound: Any, choose: Callable[[int, int], int], limit: int) -> Any:
    if bound.__class__ is not int:
        return bound
    if isinstance(bound, TracedNumber):
        return bound._trace.derive(choose, (bound, limit))
    return choose(bound, limit)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.argwhere: search.argwhere,
    np.astype: TracedArray.astype,
    np.clip: _clip,
    np.count_nonzero: search.count_nonzero,
    np.flatnonzero: search.flatnonzero,
    np.nonzero: search.nonzero,
    np.where: search.nonzero,
}

_UNARY: dict[str, np.ufunc] = {
    "abs": np.absolute,
    "invert": np.invert,
    "neg": np.negative,
    "pos": np.positive,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
# The type that these give does not depend on the values, as it does for `2 ** -1`.
_REPLAYED = {"abs", "neg", "pos", "add", "sub", "mul", "truediv", "floordiv", "mod"}
_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "array": np.asarray,
    "index": operator.index,
    "divmod": divmod,
    "rdivmod": lambda self, other: divmod(other, self),
    **{f.__name__: f for f in (bool, int, float, complex, str, repr, format, hash, round)},
    **{f.__name__: f for f in (math.ceil, math.floor, math.trunc)},
}


def _define_operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> None:
    on_host = getattr(operator, f"__{name}__")

    def for_array(*operands: Any) -> Any:
        return operands[0].__array_ufunc__(ufunc, "__call__", *operands[:: -1 if reflected else 1])

    def for_number(*operands: Any) -> Any:
        if isinstance(operands[-1], TracedArray):
            return NotImplemented
        trace, operands = operands[0]._trace, operands[:: -1 if reflected else 1]
        if name in _REPLAYED and all(isinstance(x, int | float | np.number) for x in operands):
            return trace.derive(on_host, operands)
        return on_host(*concrete(operands))

    method = f"__r{name}__" if reflected else f"__{name}__"
    setattr(TracedArray, method, for_array)
    setattr(TracedNumber, method, for_number)


def _define_methods() -> None:
    for name, ufunc in (_UNARY | _COMPARISONS | _BINARY).items():
        _define_operator(name, ufunc)
    for name, ufunc in _BINARY.items():
        _define_operator(name, ufunc, reflected=True)
        setattr(TracedArray, f"__i{name}__", lambda self, other, f=ufunc: self._update(f, other))
    for name, convert in _CONVERSIONS.items():
        setattr(TracedNumber, f"__{name}__", lambda *a, f=convert, **k: f(*concrete(a), **k))


_define_methods()
