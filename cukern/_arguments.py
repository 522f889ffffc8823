"""Options in a canonical form, so that arguments which compare equal also mean the same."""

import operator
from typing import Any

import numpy as np

from cukern._layout import Ints

Axis = int | tuple[int, ...]


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}; expected an integer")


def axis_option(axis: Any) -> Axis:
    if isinstance(axis, tuple | list):
        return tuple([integer(each, "an entry of axis") for each in axis])
    return integer(axis, "axis")


def sorted_axes(axis: Axis, rank: int) -> Ints:
    if isinstance(axis, int) and -rank <= axis < rank:
        return (axis % rank,)
    return tuple(sorted(np.lib.array_utils.normalize_axis_tuple(axis, rank, "axis")))
