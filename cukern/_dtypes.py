"""The dtypes that kernels handle, whatever the array library, and their promotion."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cukern._dynamo import constant


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str  # As NumPy, ml_dtypes and PyTorch all spell it.
    kind: str  # NumPy's letter.
    itemsize: int
    cuda: str

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        if self in (BFLOAT16, FLOAT8):
            import ml_dtypes  # It can take half a second, so only on need.

            return np.dtype(getattr(ml_dtypes, self.name))
        return np.dtype(self.name)

    @property
    def compute(self) -> "DType":
        """The dtype in which this one's values are computed."""
        return FLOAT32 if self.kind == "f" and self.itemsize < 4 else self

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of an integer dtype."""
        span = 1 << 8 * self.itemsize
        return (-span // 2, span // 2 - 1) if self.kind == "i" else (0, span - 1)


BOOL = DType("bool", "b", 1, "bool")
INT8, INT16, INT32, INT64 = (DType(f"int{n}", "i", n // 8, f"int{n}") for n in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (
    DType(f"uint{n}", "u", n // 8, f"uint{n}") for n in (8, 16, 32, 64)
)
FLOAT8 = DType("float8_e4m3fn", "f", 1, "Float8")  # Only ever a result.
FLOAT16 = DType("float16", "f", 2, "Half")
BFLOAT16 = DType("bfloat16", "f", 2, "BFloat16")
FLOAT32 = DType("float32", "f", 4, "float")
FLOAT64 = DType("float64", "f", 8, "double")
COMPLEX64 = DType("complex64", "c", 8, "Complex<float>")
COMPLEX128 = DType("complex128", "c", 16, "Complex<double>")

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
NUMBERS = (BOOL, *INTEGERS, *FLOATS, COMPLEX64, COMPLEX128)
BY_NAME = {dtype.name: dtype for dtype in (*NUMBERS, FLOAT8)}


@constant
@cache
def name_of(dtype: Any) -> str:
    """The name of anything that NumPy, PyTorch or JAX takes for a dtype."""
    name = str(dtype).removeprefix("torch.")
    return name if name in BY_NAME or str(dtype) != name else np.dtype(dtype).name


def parse(dtype: Any, argument: str, allowed: tuple[DType, ...]) -> DType:
    """The `DType` that a user's `dtype` names, which must be among `allowed`."""
    try:
        name = "None" if dtype is None else name_of(dtype)  # NumPy would take None for float64.
    except TypeError:
        name = repr(dtype)
    found = BY_NAME.get(name)
    if found is None or found not in allowed:
        raise TypeError(f"{argument} is {name}; expected {spell(allowed)}")
    return found


def spell(dtypes: tuple[DType, ...]) -> str:
    *most, last = (dtype.name for dtype in dtypes)
    return f"{', '.join(most)} or {last}" if most else last


def promote(strong: tuple[DType, ...], weak: tuple[DType, ...] = ()) -> DType:
    """NumPy's promotion (NEP 50), in which `weak` dtypes, of Python scalars, count only by kind.

    bfloat16 promotes as float16 does, and the two together give float32.
    """
    if FLOAT16 in strong and BFLOAT16 in strong:
        strong = (*strong, FLOAT32)
    dtypes = [np.float16 if dtype is BFLOAT16 else dtype.numpy for dtype in strong]
    result = BY_NAME[np.result_type(*dtypes, *(dtype.numpy.type().item() for dtype in weak)).name]
    return BFLOAT16 if result is FLOAT16 and BFLOAT16 in strong else result


def as_float(dtype: DType) -> DType:
    """The dtype in which a float function takes operands of `dtype`."""
    return dtype if dtype.kind == "f" else promote((dtype, FLOAT16))
