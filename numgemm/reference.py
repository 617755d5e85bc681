"""`gemm`, `binary` and `sum` as plain loops: the readable statement of their arithmetic.

This is their dispatcher. It has the public functions check each call, chooses the types, and hands flat
arrays to `cpu/reference.py` or `gpu/reference.py`.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

import numgemm
from numgemm.api.buffers import Window, cut, masked, masked_window, windows_of
from numgemm.calls.call import Call, home_of, view
from numgemm.calls.placement import site_named
from numgemm.calls.post_ops import Beta, Eltwise, as_real
from numgemm.containers.quantized import check_zero_point
from numgemm.core import scalar_maths
from numgemm.core.cache import imported
from numgemm.core.dtypes import (
    BEYOND_NUMPY,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    UINT64,
    DType,
    value_range,
)
from numgemm.core.errors import DeviceError
from numgemm.core.formula import COMPARISONS
from numgemm.core.strides import Shape, get_strides
from numgemm.ops import binary as binary_op
from numgemm.ops import matmul as matmul_op
from numgemm.ops import sum as sum_op

__all__ = ["binary", "gemm", "sum"]

_Public = TypeVar("_Public", bound=Callable[..., Any])


def _like(public: _Public) -> Callable[[Callable[[Any], Any]], _Public]:
    """Gives a function the public one's signature. It gets the arguments as attributes."""
    signature = inspect.signature(public)

    def decorate(function: Callable[[Any], Any]) -> _Public:
        @functools.wraps(public, assigned=("__name__", "__qualname__", "__doc__"))
        def door(*arguments: Any, **keywords: Any) -> Any:
            (bound := signature.bind(*arguments, **keywords)).apply_defaults()
            return function(SimpleNamespace(**bound.arguments))

        return cast(_Public, door)

    return decorate


def _is_dpnp(x: Any) -> bool:
    return type(x).__module__.startswith("dpnp.")


def _on_host(name: str, x: Any) -> Any:
    if not _is_dpnp(x) and not isinstance(x, np.ndarray | np.generic | int | float | list | tuple):
        raise TypeError(f"{name} is a {type(x).__name__}, but the reference takes NumPy's and dpnp's arrays")
    site, array = view(name, x)
    if array.dtype in BEYOND_NUMPY | {FLOAT16}:
        raise TypeError(f"{name} is {array.dtype}, but the reference takes only the types that Numba has")
    return site.download(array)


class _Device:
    """The kernels for the first array or for `device=`, and how values get there and back."""

    def __init__(self, arrays: Sequence[Any], device: Any) -> None:
        self._leader = next((x for x in arrays if np.ndim(x)), arrays[0])
        site = home_of(self._leader) if device is None else site_named(device, home_of(self._leader))
        self._queue = getattr(site, "queue", None)
        if site.device != "cpu" and self._queue is None:
            raise TypeError(f"the reference runs on the CPU and on SYCL devices, not on {site.device}")
        if self._queue and not importlib.util.find_spec("numba_dpex"):
            raise DeviceError(
                "on SYCL the reference needs numba-dpex: install numgemm's `sycl` extra, on Python 3.11"
            )
        self.kernels = imported("numgemm.gpu.reference" if self._queue else "numgemm.cpu.reference")

    def run(self, kernel: Any, count: int, result: Any, *arguments: Any) -> Any:
        """Gives what the kernel has left in `result`, which is one of the arguments."""
        moved = {id(x): self._moved(x) for x in arguments if isinstance(x, np.ndarray)}
        if count:
            self.kernels.launch(kernel, count, *[moved.get(id(x), x) for x in arguments])
        return _on_host("the result", moved[id(result)])

    def _moved(self, x: Any) -> Any:
        return imported("dpnp").asarray(x, sycl_queue=self._queue) if self._queue else x

    def deliver(self, values: Any, out: Any) -> Any:
        home = self._leader if out is None else out
        values = imported("dpnp").asarray(values, sycl_queue=home.sycl_queue) if _is_dpnp(home) else values
        if out is None:
            return values[()] if not values.ndim and isinstance(values, np.ndarray) else values
        out[...] = values
        return out


def _activation(post_ops: Any) -> Callable[[Any], Any]:
    if len(post_ops) > 1 or not all(isinstance(x, str) for x in post_ops):
        raise TypeError(f"the reference takes one named activation as its post_ops, not {post_ops!r}")
    return scalar_maths.ACTIVATIONS[Eltwise(post_ops[0])._function if post_ops else "linear"]


def _storing(working: DType, result: DType) -> tuple[Callable[..., None], Any]:
    """The store, and the range of an integer result."""
    if result in BEYOND_NUMPY | {FLOAT16}:
        raise TypeError(f"the result is {result}, but the reference takes only the types that Numba has")
    if result in FLOATS or result == BOOL:
        return scalar_maths.store_bool if result == BOOL else scalar_maths.store_plain, np.zeros(2, result)
    least, most = value_range(result)
    if working in FLOATS:
        return scalar_maths.store_rounded, np.array([least, most], result)
    low, high = value_range(working)
    return scalar_maths.store_saturated, np.array([max(least, low), min(most, high)], working)


def _flat(x: Any, working: DType) -> Any:
    """In its own type, unless Numba would mix that with the working one into a third."""
    keeps_type = np.promote_types(x.dtype, working) == working and x.dtype != BOOL
    return np.array(x, x.dtype if keeps_type else working, order="C").ravel()


def _at(offset: int, strides: Sequence[int], rank: int) -> Any:
    return np.array([offset, *[0] * (rank - len(strides)), *strides], np.int64)


def _broadcast(x: Any, working: DType, rank: int) -> tuple[Any, Any]:
    return _flat(x, working), _at(0, get_strides(2**x.ndim - 1, x.shape), rank)


def _result_type(call: Call) -> DType:
    """Lowering checks the call, and runs nothing."""
    program = call.program()
    return (program.results or program.outs)[0].dtype


@_like(numgemm.gemm)
def gemm(x: Any) -> Any:
    names = "transa transb m n k lda ldb ldc order batch stride_a stride_b stride_c".split()
    left, right, result = windows_of.__wrapped__(*[getattr(x, name) for name in names])
    device, shape, activation = _Device([x.a], x.device), result.shape, _activation(x.post_ops)
    a, b, c = (_on_host(name, getattr(x, name)) for name in "abc")
    alpha, beta = as_real("alpha", x.alpha), as_real("beta", x.beta)
    names = "bias a_zero_point b_zero_point c_zero_point".split()
    bias, a_zero, b_zero, c_zero = (
        None if (y := getattr(x, name)) is None else _on_host(name, y) for name in names
    )

    cut("c", x.c, result, x.offset_c)
    check_zero_point("c_zero_point", c_zero, None)
    call = matmul_op.gather(
        cut("c", c := c.copy(), result, x.offset_c),
        cut("a", a, left, x.offset_a),
        cut("b", b, right, x.offset_b),
        bias=None if bias is None else masked("bias", bias, x.bias_mask, x.offset_bias, shape),
        a_scale=None if alpha == 1 else alpha,
        a_zero_point=a_zero,
        b_zero_point=b_zero,
        out_zero_point=None
        if c_zero is None
        else masked("c_zero_point", c_zero, x.c_zero_point_mask, 0, shape),
        post_ops=[*[Beta(beta)] * (beta != 0), *x.post_ops],
    )
    _result_type(call)
    sums = call.request.accumulator(left.shape[-1])[0]
    wrap = scalar_maths.WRAPS.get(sums.name, scalar_maths.WRAPS[None])
    sums = sums if sums in FLOATS or sums == UINT64 else INT64
    working = sums if sums in FLOATS or call.request.is_exact else FLOAT64
    working = FLOAT64 if working in FLOATS and c.itemsize == 8 else working
    store, limits = _storing(working, c.dtype)
    if beta and np.promote_types(c.dtype, working) != working and working not in FLOATS:
        raise TypeError(f"the reference cannot add a c of {c.dtype} to sums of {working}")

    def in_buffer(buffer: Any, window: Window, offset: int, dtype: DType) -> tuple[Any, Any]:
        return _flat(buffer, dtype), _at(offset, window.strides, 3)

    def by_mask(buffer: Any, mask: int, offset: int) -> tuple[Any, Any]:
        if buffer is None:  # Adding -0.0 changes no float.
            return _broadcast(np.array(-0.0).astype(working), working, 3)
        return in_buffer(buffer, masked_window(int(mask), shape), offset, working)

    zero_points = [_broadcast(np.array(0, sums) if y is None else y, sums, 3) for y in (a_zero, b_zero)]
    values = device.run(
        device.kernels.gemm(wrap, activation, store), math.prod(shape), c,
        *(1, *shape)[-3:], left.shape[-1], sums.type(0), np.array([alpha, beta]).astype(working), limits,
        *in_buffer(a, left, x.offset_a, sums), *zero_points[0],
        *in_buffer(b, right, x.offset_b, sums), *zero_points[1],
        *by_mask(bias, x.bias_mask, x.offset_bias), *by_mask(c_zero, x.c_zero_point_mask, 0),
        c, _at(x.offset_c, result.strides, 3),
    )  # fmt: skip
    return device.deliver(values, x.c)


def _working_type(
    given: Sequence[Any], arrays: Sequence[Any], is_exact: bool, op: str, result: DType
) -> DType:
    """As docs/binary-sum.md has it. A Python number gives way to an array of its kind."""
    types = [y.dtype for value, y in zip(given, arrays, strict=True) if type(value) not in (int, float)]
    has_floats = any(t in FLOATS for t in types)
    promoted = np.result_type(*types or [INT64], *[FLOAT64] * (not has_floats and float in map(type, given)))
    if is_exact and not has_floats and op in COMPARISONS and (promoted in FLOATS or promoted == UINT64):
        if any(y.dtype.kind == "i" and y.size and y.min() < 0 for y in arrays) and UINT64 in types:
            raise TypeError("the reference cannot compare uint64 with negative integers")
        promoted = promoted if float in map(type, given) else UINT64
    if is_exact and promoted not in FLOATS:
        is_unsigned = (
            promoted.kind == "u" and op == "mul" and all(y.dtype.kind != "i" or y >= 0 for y in arrays)
        )
        return UINT64 if promoted == UINT64 or is_unsigned else INT64
    is_wide = promoted == FLOAT64 or any(t.itemsize >= 4 and t != FLOAT32 for t in types)
    return FLOAT64 if is_wide or (result.itemsize == 8 and op not in COMPARISONS) else FLOAT32


def _new_result(call: Call, out: Any, shape: Shape) -> Any:
    if out is not None:
        _on_host("out", out)
    return np.empty(math.prod(shape), _result_type(call))


@_like(numgemm.binary)
def binary(x: Any) -> Any:
    device, activation = _Device([x.x, x.y], x.device), _activation(x.post_ops)
    arrays = _on_host("x", x.x), _on_host("y", x.y)
    call = binary_op.gather(x.out, x.op, x.x, x.y, x.x_scale, x.y_scale, x.post_ops, x.out_dtype, x.device)
    result = _new_result(call, x.out, shape := binary_op.result_shape(*[y.shape for y in arrays]))
    is_exact = x.x_scale is None and x.y_scale is None and not x.post_ops and x.op != "div"
    working = _working_type((x.x, x.y), arrays, is_exact, x.op, result.dtype)
    store, limits = _storing(working, result.dtype)
    scales = [working.type(1 if y is None else _on_host("a scale", y).item()) for y in (x.x_scale, x.y_scale)]
    (left, right), sizes = [_broadcast(y, working, len(shape)) for y in arrays], np.array(shape, np.int64)
    kernel = device.kernels.binary(scalar_maths.OPERATIONS[x.op], activation, store)
    arguments = sizes, working.type(0), limits, *left, *right, np.array(scales), result
    return device.deliver(device.run(kernel, result.size, result, *arguments).reshape(shape), x.out)


@_like(numgemm.sum)
def sum(x: Any) -> Any:
    sum_op.check_list(x.arrays)
    device, arrays = (
        _Device(x.arrays, x.device),
        [_on_host(f"arrays[{i}]", y) for i, y in enumerate(x.arrays)],
    )
    result = _new_result(
        sum_op.gather(x.out, x.arrays, x.scales, x.out_dtype, x.device), x.out, shape := arrays[0].shape
    )
    working = _working_type(x.arrays, arrays, x.scales is None, "add", result.dtype)
    store, limits = _storing(working, result.dtype)
    scales = (
        np.ones(len(arrays), working) if x.scales is None else _on_host("scales", x.scales).astype(working)
    )
    stack = np.stack([y.ravel().astype(working) for y in arrays])
    values = device.run(device.kernels.sum(store), result.size, result, limits, stack, scales, result)
    return device.deliver(values.reshape(shape), x.out)
