"""Random straight-line programs, which run alike on NumPy arrays and inside a fused function."""

import operator
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st


def _astype(dtype):
    def astype(x):
        return x.astype(dtype)

    astype.__name__ = f"astype_{dtype}"
    return astype


# By their number of operands. IEEE 754 or NumPy fixes every bit of these functions' results.
ARITHMETIC = {
    1: [operator.neg, abs, np.square],
    2: [operator.add, operator.sub, operator.mul, np.maximum, np.minimum],
}
EXACT = {
    1: [
        *ARITHMETIC[1],
        *(operator.invert, np.sign, np.floor, np.ceil, np.trunc, np.rint, np.sqrt, np.isnan),
        *(np.logical_not, np.bitwise_count, *map(_astype, ["bool", "float32", "float64"])),
    ],
    2: [
        *ARITHMETIC[2],
        *(operator.truediv, operator.mod, operator.and_, operator.or_, operator.xor),
        *(operator.lshift, operator.rshift, operator.lt, operator.ge, operator.eq, np.logical_or),
    ],
    3: [np.where],
}
ROUNDED = {
    1: [np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sin, np.arctan, _astype("float16")],
    2: [np.hypot, np.arctan2],
}
# Every float dtype holds these exactly.
CONSTANTS = [0, 1, 3, -2, 0.5, -1.25, 6.0, True, np.float32(1.5), np.uint8(5), np.int16(-3)]


class Step(NamedTuple):
    function: object
    operands: tuple  # A one-item list holds the index of an earlier value. Others are constants.

    def __call__(self, values):
        with np.errstate(all="ignore"):
            return self.function(*[values[x[0]] if type(x) is list else x for x in self.operands])

    def __repr__(self):
        return f"{self.function.__name__}{self.operands}"


def run(steps, *inputs):
    """The value of each step."""
    values = list(inputs)
    for step in steps:
        values.append(step(values))
    return values[len(inputs) :]


@st.composite
def programs(draw, dtypes, *families, constants=CONSTANTS, length=10, allow=lambda dtype: True):
    """Steps that NumPy accepts, each of which uses the one before, on inputs of `dtypes`."""
    choices = [(n, f) for family in families for n, functions in family.items() for f in functions]
    values, steps = [np.ones(1, dtype) for dtype in dtypes], []
    for _ in range(length):
        count, function = draw(st.sampled_from(choices))
        earlier = st.integers(0, len(values) - 1).map(lambda index: [index])
        others = [draw(earlier | st.sampled_from(constants)) for _ in range(count - 1)]
        step = Step(function, tuple(draw(st.permutations([[len(values) - 1], *others]))))
        try:
            if function is np.where:  # It wraps a constant that does not fit, where a ufunc raises.
                Step(np.maximum, step.operands[1:])(values)
            value = step(values)
        except (TypeError, OverflowError):
            continue
        if allow(value.dtype):
            values.append(value)
            steps.append(step)
    return steps or [Step(abs, ([0],))]
