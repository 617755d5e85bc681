"""Runs the CPU's scripts in NumPy, so that a wide search compiles nothing.

It holds each problem to the contract of `core/problems.py`: every slot lies inside its array, and no input
meets a result other than element for element. New memory is poisoned.
"""

import array
import contextlib
import ctypes
import math
from unittest import mock

import numpy as np

from numgemm.core import cache
from numgemm.core.dtypes import BY_NAME, FLOATS, value_range
from numgemm.core.problems import (
    NUMBER_BYTES,
    A,
    Attention,
    B,
    Elementwise,
    Gather,
    Product,
    Rows,
    Scan,
    Selection,
)
from numgemm.core.script import ARENA, Template
from numgemm.core.sizes import Size
from numgemm.cpu.planning import wavefronts
from numgemm.cpu.sites import NumpySite

_CACHE_BYTES = 160  # So few that small time loops are cut into wavefronts.

_FUNCTIONS = {
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"ge": np.greater_equal, "gt": np.greater, "le": np.less_equal, "lt": np.less},
    **{"eq": np.equal, "ne": np.not_equal, "min": np.minimum, "max": np.maximum},
    **{"select": np.where, "numpy_power": np.power, "exp_of_negative": np.exp},
    **dict.fromkeys(("cast", "truncate", "traced", "write"), lambda x: x),
    "swap_bytes": lambda x: x.byteswap(),
    "multiply_add": lambda x, y, z: x * y + z,
    "relu": lambda x, slope=0: np.where(x > 0, x, x * slope),
}


def _function(op):
    return _FUNCTIONS.get(op) or getattr(np, op)


def _stored(x, dtype):
    if dtype in FLOATS or dtype.kind == "b":
        return x
    return np.clip(np.nan_to_num(np.rint(x.astype(np.longdouble))), *value_range(dtype))


def _evaluate(formula, slots, numbers, shape=(), given=None):
    values = []
    for op, name, places, detail in formula:
        dtype, arguments = BY_NAME[name], [values[place] for place in places]
        if op in ("load", "load_row"):
            value = slots(detail)[..., :1] if op == "load_row" else slots(detail)
        elif op == "number":
            value = np.frombuffer(numbers, dtype, 1, NUMBER_BYTES * detail)[0]
        elif op == "constant":
            value = float.fromhex(detail)
            value = value if dtype in FLOATS or dtype.kind == "b" else _stored(np.float64(value), dtype)
        elif op == "reduce":
            start = np.asarray(_stored(np.float64(detail.start), dtype)).astype(dtype)
            whole = np.broadcast_to(arguments[0], shape)
            value = _function(detail.combine).reduce(whole, -1, keepdims=True, initial=start)
        elif op in ("input", "length", "column"):
            value = given if op == "input" else shape[-1] if op == "length" else np.arange(shape[-1])
        else:
            value = _stored(arguments[0], dtype) if op == "store" else _function(op)(*arguments)
        values.append(np.asarray(value).astype(dtype))
    return values


def _span(shape, strides, itemsize):
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + itemsize


class _Slots:
    def __init__(self, problem, homes):
        self._problem, self._homes, self._read = problem, homes, []

    def view(self, slot, shape, strides=None, dtype=None):
        strides = self._problem.strides[slot] if strides is None else strides
        dtype, (home, offset) = dtype or self._problem.dtypes[slot], self._homes[slot]
        if 0 in shape:
            return np.empty(shape, dtype)
        (low, high), bounds = (
            _span(shape, strides, dtype.itemsize),
            _span(home.shape, home.strides, home.itemsize),
        )
        assert home.size and bounds[0] <= offset + low and offset + high <= bounds[1], f"slot {slot} strays"
        memory = (ctypes.c_char * (high - low)).from_address(home.ctypes.data + offset + low)
        return np.ndarray(shape, dtype, memory, -low, strides)

    def read(self, slot, shape, strides=None, may_coincide=False):
        self._read.append((x := self.view(slot, shape, strides), may_coincide))
        return x

    def write(self, target, value):
        for x, may_coincide in self._read:
            if np.shares_memory(x, target):
                layouts = [(y.ctypes.data, y.itemsize, y.shape, _steps(y)) for y in (x, target)]
                assert may_coincide and layouts[0] == layouts[1], "an input overlaps a result"
        self._read.append((target, False))
        assert (
            0 not in [y for x, y in zip(target.shape, target.strides, strict=True) if x > 1]
            or not target.size
        )
        target[...] = value


def _steps(x):
    return [stride * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True)]


def _elementwise(problem, slots, numbers):
    values = _evaluate(problem.formula, lambda x: slots.read(x, problem.shape, may_coincide=True), numbers)
    slots.write(slots.view(0, problem.shape), values[-1])


def _rows(problem, slots, numbers):
    shape, by_row = problem.shape, {x.detail for x in problem.formula if x.op == "load_row"}
    row = (*shape[:-1], 1)
    values = _evaluate(
        problem.formula,
        lambda x: slots.read(x, row if x in by_row else shape, may_coincide=True),
        numbers,
        shape,
    )
    varies = []
    for step, value in zip(problem.formula, values, strict=True):
        varies.append(
            step.op in ("load", "column") or (step.op != "reduce" and any(varies[x] for x in step.arguments))
        )
        if step.op == "write":
            slots.write(slots.view(step.detail, shape if varies[-1] else row), value)


def _multiplied(problem, slots, numbers):
    assert problem.b_layout is None and not problem.group_sum, "only kernels can run this product"
    batch, m, n, k = problem[:4]
    groups = np.arange(k) // problem.group_size

    def decoded(slot, shape, decoding, load):
        x = slots.read(slot, shape).astype(problem.accumulator)
        zero_point, scale, offset = (
            _evaluate(term, load, numbers)[-1] if term else None for term in decoding
        )
        x = x if zero_point is None else x - zero_point
        x = x if scale is None else x * scale
        return x if offset is None else offset + (x if scale is not None else 0 * x)

    a = decoded(A, (*batch, m, k), problem.a_decode, lambda x: slots.read(x, (*batch, m, k)))
    by_group = (*batch, -(-k // problem.group_size), n)
    b = decoded(B, (*batch, k, n), problem.b_decode, lambda x: slots.read(x, by_group)[..., groups, :])
    assert not problem.symmetric or np.array_equal(a, b.swapaxes(-1, -2), equal_nan=True)
    shape = (*batch, m, n)
    values = _evaluate(
        problem.epilogue, lambda x: slots.read(x, shape, may_coincide=True), numbers, given=a @ b
    )
    return np.broadcast_to(values[-1], shape)


def _product(problem, slots, numbers):
    result = _multiplied(problem, slots, numbers)
    slots.write(slots.view(0, result.shape), result)


def _selection(problem, slots, numbers):
    scores = _multiplied(problem.product, slots, numbers)
    order = np.argsort(scores.astype(float) * (-1 if problem.largest else 1), kind="stable")[
        ..., : problem.kept
    ]
    for slot, x in ((0, np.take_along_axis(scores, order, -1).copy()), (-1, order.copy())):
        slots.write(slots.view(slot, x.shape, x.strides, x.dtype), x)


def _attention(problem, slots, numbers):
    (batch, heads, m, n, d, e, working), form = problem[:7], problem.form
    shapes = [(m, d), (n, d), (n, e), *[(m, n)] * form.has_mask, *[(m, 1)] * form.has_sinks]
    q, k, v, *masks = (slots.read(slot, (*batch, heads, *x)) for slot, x in enumerate(shapes, 1))
    sinks = (
        masks.pop().astype(working) if form.has_sinks else np.full((*batch, heads, m, 1), -np.inf, working)
    )
    scores = q.astype(working) @ k.astype(working).swapaxes(-1, -2) * np.frombuffer(numbers, working, 1)
    if form.is_capped:
        cap = np.frombuffer(numbers, working, 1, 8)
        scores = cap * np.tanh(scores / cap)
    if form.is_windowed:
        (left, right), ahead = (
            np.frombuffer(numbers, np.int64, 2, 24),
            np.arange(n) - np.arange(n - m, n)[:, None],
        )
        masks.append((-left <= ahead) & (ahead <= right))
    for mask in masks + [np.tri(m, n, n - m, bool)] * problem.causal:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    scores = np.concatenate([scores, sinks], -1)
    peak = scores.max(-1, keepdims=True)
    powers = np.exp(scores - peak)
    weights = np.where(peak == -np.inf, 0, powers / powers.sum(-1, keepdims=True))
    slots.write(slots.view(0, (*batch, heads, m, e)), weights[..., :-1] @ v.astype(working))


def _gather(problem, slots, numbers):
    (length, step, period, leap), indices = problem.spacing, slots.read(2, problem.shape).astype(np.int64)
    assert not leap or period >= length, "only kernels can run this gather"
    if ((indices < -length) | (indices >= length)).any():
        raise IndexError("an index is out of range")
    source = slots.read(1, (*problem.shape, length), (*problem.strides[1], step))
    slots.write(slots.view(0, problem.shape), np.take_along_axis(source, indices[..., None], -1)[..., 0])


def _scan(problem, slots, numbers):
    totals = _function(problem.reduction.combine).accumulate(slots.read(1, problem.shape), -1)
    slots.write(slots.view(0, problem.shape), totals)


_RUNNERS = {
    **{Elementwise: _elementwise, Rows: _rows, Product: _product, Selection: _selection},
    **{Attention: _attention, Gather: _gather, Scan: _scan},
}


def _poisoned(shape, dtype):
    return np.full(math.prod(shape) * dtype.itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)


def _compile(site, script):
    script = wavefronts.interleaved(script, _CACHE_BYTES)

    def replay(arrays, numbers):
        arena = _poisoned((script.arena_bytes,), np.dtype(np.uint8))
        with np.errstate(all="ignore"):
            for problem, bindings, span in script.steps:
                homes = [(arena if index == ARENA else arrays[index], offset) for index, offset in bindings]
                described = problem.product if type(problem) is Selection else problem
                _RUNNERS[type(problem)](problem, _Slots(described, homes), numbers[span])

    return replay


def _with_sizes(tree, convert):
    if isinstance(tree, tuple | list):
        items = [_with_sizes(x, convert) for x in tree]
        return items if isinstance(tree, list) else tuple.__new__(type(tree), items)
    return convert(tree) if type(tree) is Size else tree


@contextlib.contextmanager
def interpreting():
    """Gives a list that grows with each program that a tape has patched."""
    patched = []

    def template(site, script):
        def revive(job, _):
            words = iter(array.array("q", job))
            patched.append(None)
            return _compile(site, _with_sizes(script, lambda _: next(words)))

        _with_sizes(script, (sizes := []).append)
        return Template(sizes, revive)

    def allocator(site, shape, dtype):
        return lambda: _poisoned(shape, dtype)

    def forget():
        for forgetter in cache.forgetters:
            forgetter()

    forget()
    try:
        with mock.patch.multiple(NumpySite, compile=_compile, template=template, allocator=allocator):
            yield patched
    finally:
        forget()
