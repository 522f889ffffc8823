"""The kinds of row in the table of operations: the arguments of each, and its right results."""

import inspect
import math

import ml_dtypes
import numpy as np

import cukern as ck
from tests.support.accuracy import Expected, underflow
from tests.support.arrays import BITS, FLOATS, INTEGERS, NUMBERS, random, special_values
from tests.support.norms import expected_norm, gathered_sum

FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)
ANY_FLOAT = (FLOAT32, *FLOATS)
MOSTLY_FLOATS = (*ANY_FLOAT * 4, *map(np.dtype, ["?", "i1", "u2", "i8"]))


def each_array(function, value):
    """`value` with `function` applied to the NumPy arrays in it."""
    if isinstance(value, dict):
        return {name: each_array(function, item) for name, item in value.items()}
    if isinstance(value, list):
        return [each_array(function, item) for item in value]
    return function(value) if isinstance(value, np.ndarray) else value


def flattened(result):
    return (
        [x for item in result for x in flattened(item)] if isinstance(result, tuple) else [result]
    )


def as_float(*dtypes):
    """The dtype of a float function's result."""
    widths = {dtype if dtype in FLOATS else np.result_type(dtype, "f2") for dtype in dtypes}
    return widths.pop() if len(widths) == 1 else max(FLOAT32, *widths, key=lambda d: d.itemsize)


class Operation:
    """A public function. `arguments(draws)` makes a call, as a dict by the parameters' names, and
    `expected(**arguments)` lists its results.
    """

    forms = 1  # How many sets of fixed choices the quick profile tries.
    least_rank = 0
    keeps_order = True  # Whether a result's axes lie in memory as the first argument's do.
    refused_dtype = np.complex64

    def __init__(self, name):
        self.name, self.function = name, getattr(ck, name)
        self.parameters = inspect.signature(self.function).parameters

    def __repr__(self):
        return self.name

    def __call__(self, arguments):
        named = dict(arguments)
        leading = [n for n, p in self.parameters.items() if p.kind is p.POSITIONAL_ONLY]
        return self.function(*[named.pop(name) for name in leading], **named)

    def run(self, device, arguments):
        """The results, fetched from a call on the device."""
        return [*map(device.get, flattened(self(each_array(device.put, arguments))))]

    def check(self, device, arguments):
        self.assert_right(self.run(device, arguments), arguments)

    def assert_right(self, results, arguments):
        for actual, expected in zip(results, self.right_results(arguments), strict=True):
            expected.assert_met_by(actual)

    def right_results(self, arguments):
        with np.errstate(all="ignore"):
            return self.expected(**arguments)


class Activation(Operation):
    def __init__(self, name, definition, limits):
        super().__init__(name)
        self.definition = definition
        self._limits = limits if isinstance(limits, dict) else {(): limits}
        self.settings = [dict(zip([*self.parameters][1:], values)) for values in self._limits]

    def arguments(self, draws):
        x = draws.values(draws.shape(), draws.fixed(MOSTLY_FLOATS))
        return {"x": draws.array(x), **draws.free(self.settings)}

    def exact(self, x, evaluate=None, **setting):
        """The values at `x`, with the parameters as its compute type holds them.

        `evaluate(definition, x)` may stand in for NumPy's arithmetic.
        """
        held = np.float64 if x.dtype == np.float64 else np.float32
        numbers = {k: v if isinstance(v, str) else float(held(v)) for k, v in setting.items()}
        low, high = self._limits[tuple(setting.values())]
        wide = x.astype(np.float64).ravel()
        finite = np.where(np.isfinite(wide), wide, 0)
        if evaluate:
            values = evaluate(lambda x: self.definition(x, **numbers), finite)
        else:
            precise = np.longdouble if x.dtype == np.float64 else np.float64
            values = self.definition(finite.astype(precise), **numbers)
        ends = [wide == -math.inf, wide == math.inf, np.isnan(wide)]
        return np.select(ends, [low, high, math.nan], values).reshape(x.shape)

    def expected(self, x, times=1.0, **setting):
        """Of `times * f(x)`, to the accuracy that the documentation promises."""
        x = x.astype(as_float(x.dtype))
        exact = times * self.exact(x, **setting)
        gain = np.fmax(abs(times), 1)  # Of what underflow loses.
        slack = (gain - 1) * math.ulp(0.0) if x.itemsize == 8 else gain * underflow(x.dtype)
        if x.itemsize == 2:
            return [Expected(exact, x.dtype, 1, None, slack)]
        most = np.finfo(x.dtype).max
        nearby = [np.asarray(np.nextafter(x, end)) for end in (-most, most)]
        moves = [abs(times * self.exact(each, **setting) - exact) for each in nearby]
        moved = np.where(np.isfinite(x), np.maximum(*np.nan_to_num(moves, posinf=0)), 0)
        return [Expected(exact, x.dtype, 8, None, slack + moved)]


class PiecewiseLinear(Activation):
    """It only compares, or rounds once, so that its results are exact."""


class Gated(Operation):
    forms = 2

    def __init__(self, name, activation):
        super().__init__(name)
        self.activation, self.settings = activation, activation.settings

    def arguments(self, draws):
        shape, dtype = draws.shape(), draws.fixed(ANY_FLOAT)
        x = random(draws.rng, shape, draws.fixed([dtype, dtype, draws.fixed(FLOATS)]))
        gate = draws.values(draws.partner(shape), dtype)
        return {"x": draws.array(x), "gate": draws.array(gate), **draws.fixed(self.settings)}

    def expected(self, x, gate, **setting):
        gate = gate.astype(as_float(x.dtype, gate.dtype))
        return self.activation.expected(gate, x.astype(np.float64), **setting)


class Bitwise(Operation):
    forms = 2
    refused_dtype = np.float32

    def arguments(self, draws):
        shape, dtype = draws.shape(), draws.fixed([INT32, *BITS])
        first = draws.array(draws.values(shape, dtype))
        if "x" in self.parameters:
            return {"x": first}
        joinable = [other for other in BITS if np.result_type(dtype, other).kind != "f"]
        other = draws.values(draws.partner(shape), draws.fixed([dtype, draws.fixed(joinable)]))
        if "shift" in self.name:  # Nearly every random count is out of range.
            chosen = random(draws.rng, other.shape, bool)
            other[chosen] = other[chosen] % (8 * dtype.itemsize)
        scalar = draws.free(special_values(dtype))
        second = draws.fixed([*[draws.array(other)] * 6, scalar, scalar.item()])
        return dict(zip(draws.fixed(["ab", "ab", "ba"]), (first, second)))

    def expected(self, **operands):
        return [Expected(getattr(np, self.name)(*[operands[name] for name in sorted(operands)]))]


class Norm(Operation):
    forms = 4
    least_rank = 1

    def arguments(self, draws):
        (shape, axes), dtype = draws.rows(any_axes=True), draws.fixed(MOSTLY_FLOATS)
        x = draws.values(shape, dtype)
        if dtype in FLOATS:
            x = np.asarray(x + dtype.type(draws.free([0, 0, 3, -1000])), dtype)
        options = self.options(draws, [shape[axis] for axis in axes], as_float(dtype))
        return {"x": draws.array(x), **options, "axis": axes}

    def options(self, draws, sizes, dtype):
        options = {"eps": draws.free([1e-5, 1e-3, 2.0]), "weight_offset": draws.free([0.0, 1.0])}
        for name in draws.fixed([("weight", "bias")] * 2 + [("weight",)] * 2 + [("bias",), ()]):
            values = random(draws.rng, sizes, np.float32)
            options[name] = draws.array(values.astype(draws.fixed([*[dtype] * 8, *FLOATS])))
        return options | {"dtype": draws.fixed([*[None] * 12, *FLOATS])}

    def expected(self, x, dtype, **options):
        return [expected_norm(dtype or as_float(x.dtype), self.name, x, **options)]


class AddNorm(Norm):
    def arguments(self, draws):
        arguments = super().arguments(draws)
        x = arguments["x"]
        dtype = draws.fixed([*[as_float(x.dtype)] * 8, *FLOATS])
        residual = draws.array(draws.values(draws.partner(x.shape), dtype))
        return {"x": x, "residual": residual} | arguments

    def expected(self, x, residual, dtype, **options):
        promoted = as_float(x.dtype, residual.dtype)
        total = x.astype(promoted) + residual.astype(promoted)
        normed = super().expected(total, dtype or as_float(x.dtype), **options)
        return [*normed, Expected(total.astype(np.float64), promoted)]


class Embedding(Norm):
    forms = 3
    keeps_order = False

    def arguments(self, draws):
        (*shape, width), _ = draws.rows()
        dtype, mode = draws.fixed(ANY_FLOAT), draws.fixed(["raise", "fill"])
        tables, indices = [], []
        for index in range(draws.fixed([2, 1, 2, 3, 5])):
            rows = draws.free(range(min(70, 3 + 30_000 // max(width, 1)), 1, -1))
            # Sums of these are exact, or a narrow row's norm would magnify their rounding.
            table = np.round(draws.rng.normal(size=(rows, width)) * 32) / 32
            table[draws.rng.random(table.shape) < draws.free([0, 0, 1e-3])] = np.inf
            tables.append(draws.array(table.astype(dtype)))
            beyond = draws.free([0, 1]) * (mode == "fill")
            sizes = draws.partner(shape) if index else shape
            ids = np.asarray(draws.rng.integers(-beyond, rows + beyond, sizes))
            indices.append(draws.array(ids.astype(draws.fixed([np.int64] * 4 + [*INTEGERS]))))
        options = self.options(draws, [width], dtype)
        return {"tables": tables, "indices": indices, **options, "mode": mode}

    def expected(self, tables, indices, mode, dtype, **options):
        total = gathered_sum(tables, indices).astype(np.float32)
        return super().expected(total, dtype or tables[0].dtype, **options)


class Pad(Operation):
    forms = 10
    refused_dtype = None

    def arguments(self, draws):
        shape = draws.shape(most=6000)
        array = draws.array(draws.values(shape, draws.fixed([FLOAT32, *NUMBERS])))
        mode = draws.fixed(["constant", "edge", "reflect", "symmetric", "wrap"])
        widths, size = [], max(array.size, 1)
        for extent in shape:
            most = min(max(extent * (20_000 // size), 2), 300)
            pair = draws.free(range(1, most)), draws.free(range(most))
            padded = draws.fixed([True, True, False]) and (extent or mode == "constant")
            widths.append(pair[:: draws.free([1, -1])] if padded else (0, 0))
            size += size // max(extent, 1) * sum(widths[-1])
        arguments = {"array": array, "pad_width": tuple(widths) or 1, "mode": mode}
        each_axis = tuple((2 * axis + 1, 2 * axis + 2) for axis in range(len(shape))) or 1
        constants = {"constant_values": draws.free([7, 0, (3, 5), each_axis])}
        return arguments | (constants if mode == "constant" else {})

    def expected(self, **arguments):
        return [Expected(np.pad(**arguments))]


class Search(Operation):
    forms = 3
    keeps_order = False
    refused_dtype = None

    def __init__(self, name):
        super().__init__(name)
        self.least_rank = int(name == "nonzero")

    def sparse(self, draws, shape):
        x = draws.values(shape, draws.fixed([FLOAT32, *[np.dtype(bool)] * 4, *NUMBERS]))
        x[draws.rng.random(shape) >= draws.free([0.5, 0, 1e-3, 0.05, 0.97, 1])] = 0
        return draws.array(x)

    def arguments(self, draws):
        x = self.sparse(draws, draws.shape(self.least_rank, most=100_000))
        return {
            "x": x,
            "size": draws.fixed([None, draws.free(range(x.size + 2))]),
            "fill_value": draws.free([-1, 0, 12345]),
            "dtype": draws.fixed([np.int64, np.int64, np.int32, np.uint32]),
            "return_count": draws.fixed([False, True]),
        }

    def expected(self, x, size=None, fill_value=-1, dtype=np.int64, return_count=False):
        found = flattened(getattr(np, self.name)(x != 0))
        if size is not None:
            found = [np.concatenate([f, np.full((size, *f.shape[1:]), fill_value)]) for f in found]
        counts = [Expected(np.sum(x != 0, dtype=np.int64))] * return_count
        return [*(Expected(indices[:size].astype(dtype)) for indices in found), *counts]


class Count(Search):
    forms = 6

    def arguments(self, draws):
        shape, axes = draws.rows(any_axes=True)
        axis = draws.fixed([axes, axes, None]) if shape else None
        return {"x": self.sparse(draws, shape), "axis": axis, "keepdims": draws.free([False, True])}

    def expected(self, x, axis=None, keepdims=False):
        return [Expected(np.sum(x != 0, axis, np.int64, keepdims=keepdims))]


class Quantise(Operation):
    forms = 3
    least_rank = 1

    def arguments(self, draws):
        x = draws.rng.normal(size=draws.rows()[0]) * draws.free([1, 0, 1e-3, 3000])
        return {"x": draws.array(x.astype(draws.fixed(ANY_FLOAT))), "dtype": np.int8}

    def expected(self, x, dtype):
        """The bits of the definition, in float32."""
        x, whole = x.astype(np.float32), dtype is np.int8
        largest = int((np.iinfo if whole else ml_dtypes.finfo)(dtype).max)
        peak = np.abs(x).max(-1, keepdims=True, initial=0)
        scale = np.where(peak, peak / largest, 1)
        return [
            Expected((np.rint(x / scale) if whole else x / scale).astype(dtype)),
            Expected(scale),
        ]
