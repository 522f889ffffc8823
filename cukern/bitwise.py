"""Bitwise operations on bool and integer arrays, with NumPy's results."""

from typing import Any

from cukern._dispatch import call
from cukern._dtypes import BOOL, INT8, INTEGERS, UINT8, DType
from cukern._plan import Array, Operation
from cukern._program.expression import Value, apply, convert, require, result_type
from cukern._skeletons.map import plan_elementwise


def _operation(
    name: str, *operands: str, for_bool: DType = BOOL, result: DType | None = None
) -> Operation:
    """`for_bool` is the dtype in which bools are taken."""

    def express(*values: Value) -> Value:
        for value, operand in zip(values, operands):
            require(value, (BOOL, *INTEGERS), "bool or integers", operand)
        dtype = result_type(*values)
        if dtype.kind == "f":
            a, b = values
            raise TypeError(
                f"a has dtype {a.dtype} and b has dtype {b.dtype}, and no integer dtype holds "
                "both; convert one to the other's"
            )
        dtype = for_bool if dtype is BOOL else dtype
        return apply("bitwise", name, *(convert(value, dtype) for value in values), dtype=result)

    return Operation(name, operands, plan_elementwise, express)


_AND = _operation("bitwise_and", "a", "b")
_OR = _operation("bitwise_or", "a", "b")
_XOR = _operation("bitwise_xor", "a", "b")
_LEFT_SHIFT = _operation("left_shift", "a", "b", for_bool=INT8)
_RIGHT_SHIFT = _operation("right_shift", "a", "b", for_bool=INT8)
_INVERT = _operation("invert", "x")
_COUNT = _operation("bitwise_count", "x", for_bool=INT8, result=UINT8)


def bitwise_and(a: Any, b: Any, /, *, out: Array | None = None) -> Array:
    """Compute ``a & b``.

    Parameters
    ----------
    a, b : array or scalar
        Bool or integers. They broadcast together and promote as in NumPy.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.bitwise_and(np.array([12, 10]), 6)
    array([4, 2])
    """
    return call(_AND, (a, b), out)


def bitwise_or(a: Any, b: Any, /, *, out: Array | None = None) -> Array:
    """Compute ``a | b``.

    Parameters
    ----------
    a, b : array or scalar
        Bool or integers. They broadcast together and promote as in NumPy.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.bitwise_or(np.array([12, 10]), 6)
    array([14, 14])
    """
    return call(_OR, (a, b), out)


def bitwise_xor(a: Any, b: Any, /, *, out: Array | None = None) -> Array:
    """Compute ``a ^ b``.

    Parameters
    ----------
    a, b : array or scalar
        Bool or integers. They broadcast together and promote as in NumPy.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.bitwise_xor(np.array([12, 10]), 6)
    array([10, 12])
    """
    return call(_XOR, (a, b), out)


def left_shift(a: Any, b: Any, /, *, out: Array | None = None) -> Array:
    """Compute ``a << b``. A count that is negative or past the width gives 0.

    Parameters
    ----------
    a, b : array or scalar
        Bool or integers. They broadcast together and promote as in NumPy.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.left_shift(1, np.array([3, 64]))
    array([8, 0])
    """
    return call(_LEFT_SHIFT, (a, b), out)


def right_shift(a: Any, b: Any, /, *, out: Array | None = None) -> Array:
    """Compute ``a >> b``. A count that is negative or past the width leaves only the sign.

    Parameters
    ----------
    a, b : array or scalar
        Bool or integers. They broadcast together and promote as in NumPy.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.right_shift(-8, np.array([1, 64]))
    array([-4, -1])
    """
    return call(_RIGHT_SHIFT, (a, b), out)


def invert(x: Array, /, *, out: Array | None = None) -> Array:
    """Compute ``~x``, which for bool is logical negation.

    Parameters
    ----------
    x : array
        Bool or integers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.invert(np.array([0, 5], np.uint8))
    array([255, 250], dtype=uint8)
    """
    return call(_INVERT, (x,), out)


def bitwise_count(x: Array, /, *, out: Array | None = None) -> Array:
    """Count the set bits of ``abs(x)``, as uint8.

    Parameters
    ----------
    x : array
        Bool or integers.
    out : array, optional
        Receives the result.

    Examples
    --------
    >>> ck.bitwise_count(np.array([7, -1]))
    array([3, 1], dtype=uint8)
    """
    return call(_COUNT, (x,), out)


# The array API standard's names.
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift
bitwise_invert = invert
