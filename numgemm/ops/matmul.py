"""Gathers matmul's arguments into a call and its description."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from numgemm.calls import chain
from numgemm.calls.call import Call, Held, asked_type
from numgemm.calls.placement import site_of
from numgemm.containers.packed import PackedMatrix
from numgemm.containers.quantized import Quantized, check_zero_point
from numgemm.core import product_types
from numgemm.core.arrays import Array, address
from numgemm.core.dtypes import BYTES, FLOAT32, FLOAT64, INT8, INT64, INTEGERS, UINT8, DType
from numgemm.core.problems import A, B
from numgemm.lowering import elementwise as engine
from numgemm.lowering import product
from numgemm.lowering.operands import Argument, Operand
from numgemm.lowering.product import Factor, Request

# Below this size, mirroring half of x.T @ x saves nothing.
_LEAST_SYMMETRIC = 128


class Terms(NamedTuple):
    """matmul's optional arrays and numbers."""

    bias: Any = None
    a_scale: Any = None
    b_scale: Any = None
    out_scale: Any = None
    a_zero_point: Any = None
    b_zero_point: Any = None
    out_zero_point: Any = None


class Parts(NamedTuple):
    values: Any
    scale: Any
    zero_point: Any
    group_size: int | None


def take_apart(name: str, factor: Any, scale: Any, zero_point: Any) -> Parts:
    if isinstance(factor, Quantized):
        own = Parts(factor.values, factor.scale, factor.zero_point, factor.group_size)
    elif isinstance(factor, PackedMatrix):
        if name == "a":
            raise TypeError(f"a is a {factor!r}, which can only be b: pass its unpack()")
        own = Parts(factor, factor._scale, factor._zero_point, factor._group_size)
    else:
        return Parts(factor, scale, zero_point, None)
    for label, first, second in (("scale", own.scale, scale), ("zero_point", own.zero_point, zero_point)):
        if first is not None and second is not None:
            raise ValueError(f"{name} is quantized and has its own {label}: leave out {name}_{label}")
    return own._replace(
        scale=scale if own.scale is None else own.scale,
        zero_point=zero_point if own.zero_point is None else own.zero_point,
    )


class ProductCall(Call):
    __slots__ = ()

    def gather(
        self,
        a: Parts,
        b: Parts,
        terms: Terms,
        post_ops: Sequence[chain.PostOp],
        out: Any,
        out_dtype: Any = None,
    ) -> Request:
        """`a` and `b` bring their own scales and zero points, so those in `terms` are not used."""
        a_values = self.array("a", a.values)
        b_values, layout = self._b(b.values)
        k = product.depth(a_values.shape, b_values.shape)
        if a.group_size is not None or (b.group_size is not None and a_values.dtype in INTEGERS):
            raise ValueError(
                f"group_size={a.group_size or b.group_size} is only for b, beside a float a; "
                f"here a is {a_values.dtype} and b is {b_values.dtype}"
            )
        shifted = a.zero_point is not None, b.zero_point is not None
        accumulator = product_types.accumulator(a_values.dtype, b_values.dtype, k, *shifted)
        self.repeatable &= not check_zero_point("a_zero_point", a.zero_point, a_values.dtype)
        self.repeatable &= not check_zero_point("b_zero_point", b.zero_point, b_values.dtype)
        check_zero_point("out_zero_point", terms.out_zero_point, None)
        if accumulator in INTEGERS:
            _check_fits("bias", terms.bias)
            _check_fits("out_zero_point", terms.out_zero_point)

        b_factor = Factor(b_values, self._term("b_zero_point", b.zero_point), self._term("b_scale", b.scale))
        a_factor = Factor(a_values, self._term("a_zero_point", a.zero_point), self._term("a_scale", a.scale))
        self.exclusive.update(range(A, len(self.arrays) + 1))
        stages = chain.gather(self, post_ops, out, self.argument) if post_ops else ()
        out_scale = self._term("out_scale", terms.out_scale)
        out_zero_point = self._term("out_zero_point", terms.out_zero_point)
        bias = None if terms.bias is None else self.argument("bias", terms.bias)
        self.compared = _may_be_symmetric(a_values, b_values) and bias is None
        symmetric = self.compared and address(self.arrays[0]) == address(self.arrays[1])
        request = Request(
            a_factor, b_factor, accumulator, bias, stages, out_scale, out_zero_point,
            None, b.group_size, layout, symmetric,
        )  # fmt: skip
        request, loses_sign = product.widen(request, functools.partial(asked_type, out, out_dtype))
        if loses_sign:
            request = request._replace(estimate=self.add(self._estimate(request, a, b)))
        return self._with_sums(request, k, b.values) if accumulator in INTEGERS and any(shifted) else request

    def _with_sums(self, request: Request, k: int, b_given: Any) -> Request:
        """Each factor's zero point needs the other's sums along K."""
        a, b, accumulator, layout = request.a, request.b, request.accumulator, request.b_layout
        narrow = a.values.dtype in BYTES and b.values.dtype in BYTES
        if a.zero_point is not None:
            add_up = functools.partial(self.sum_along_k, b.values, k, accumulator, narrow, layout)
            sums = b_given._column_sums(self.site, accumulator, add_up) if layout else add_up()
            b = b._replace(sums=self.add(sums))
        if b.zero_point is not None:
            a = a._replace(sums=self.add(self.sum_along_k(a.values, k, accumulator, narrow)))
        depth = None if a.sums is None or b.sums is None else self.number(k, INT64)
        return request._replace(a=a, b=b, depth=depth)

    def _estimate(self, request: Request, a: Parts, b: Parts) -> Array:
        call = type(self)(self.site)
        call.arrays, call.may_move = self.arrays[:2], self.may_move
        left = Factor(request.a.values, call._term("a_zero_point", a.zero_point))
        right = Factor(request.b.values, call._term("b_zero_point", b.zero_point))
        floating = FLOAT64 if self.site.has_float64 else FLOAT32
        return call.multiply(Request(left, right, floating, b_layout=request.b_layout), FLOAT32)

    def finish(self, request: Request, out_dtype: Any, out: Any) -> Any:
        if out is None:
            return self.run(product.prepare, request, out_dtype)
        self.run_into(product.prepare, request, out_dtype, out)
        return out

    def _term(self, name: str, value: Any) -> Argument | None:
        return None if value is None else self.argument(name, value, from_host=True)

    def _b(self, b: Any) -> tuple[Operand, Hashable]:
        if not isinstance(b, PackedMatrix):
            return self.array("b", b), None
        if b.device != self.site.device:
            self.require_reachable("b", b._site)
            return self.array("b", Held(b._site, b._values())), None
        shape, dtype, layout = b._signature
        self.arrays.append(b._data)
        return Operand(B, dtype, shape, (0, 0)), layout

    def sum_along_k(
        self, factor: Operand, k: int, accumulator: DType, narrow: bool, layout: Hashable = None
    ) -> Array:
        """The row sums of `a` or the column sums of `b`, as a product with ones."""
        dtype = (UINT8 if factor.dtype == INT8 else INT8) if narrow else accumulator
        ones = self.ones((k, 1) if factor.slot == A else (1, k), dtype)
        call = type(self)(self.site)
        call.arrays = [self.arrays[0], ones] if factor.slot == A else [ones, self.arrays[1]]
        factors = (factor if slot == factor.slot else engine.describe(slot, ones) for slot in (A, B))
        request = Request(Factor(next(factors)), Factor(next(factors)), accumulator, b_layout=layout)
        return call.multiply(request, accumulator)

    def ones(self, shape: tuple[int, int], dtype: DType) -> Array:
        return engine.full(self.site, shape, 1, dtype)

    def multiply(self, request: Request, dtype: DType) -> Array:
        return self.compute(product.prepare(self.site, request, None, dtype))


def _check_fits(name: str, term: Any) -> None:
    if type(term) is int and not -(2**63) <= term < 2**64:
        raise ValueError(f"{name} is {term}, which does not fit 64 bits: pass it as a float")


def _may_be_symmetric(a: Operand, b: Operand) -> bool:
    return (
        len(a.shape) == 2
        and a.shape[0] >= _LEAST_SYMMETRIC
        and (a.shape, a.strides, a.dtype) == (b.shape[::-1], b.strides[::-1], b.dtype)
    )


def gather(
    a: Any,
    b: Any,
    terms: Terms,
    post_ops: Sequence[chain.PostOp],
    out: Any,
    device: Any,
    out_dtype: Any = None,
) -> tuple[ProductCall, Request]:
    a_parts = take_apart("a", a, terms.a_scale, terms.a_zero_point)
    b_parts = take_apart("b", b, terms.b_scale, terms.b_zero_point)
    return gather_parts(a_parts, b_parts, terms, post_ops, out, device, out_dtype)


def gather_parts(
    a: Parts, b: Parts, terms: Terms, post_ops: Sequence[chain.PostOp], out: Any, device: Any, out_dtype: Any
) -> tuple[ProductCall, Request]:
    call = ProductCall(a.values.site if type(a.values) is Held else site_of(a.values), device)
    return call, call.gather(a, b, terms, post_ops, out, out_dtype)
