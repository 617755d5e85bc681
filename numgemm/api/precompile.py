"""Runs a plan's call on arrays that do not exist, to validate it and compile all that it can reach."""

from __future__ import annotations

from typing import Any

from numgemm.calls import chain
from numgemm.calls.call import Held
from numgemm.calls.chain import PostOp
from numgemm.containers.descriptors import RUNTIME, TensorDesc
from numgemm.core.arrays import Array, DeviceArray
from numgemm.core.dtypes import INTEGERS, DType
from numgemm.core.problems import OUT, Product
from numgemm.core.site import Site
from numgemm.core.strides import Shape, dense
from numgemm.lowering import elementwise as engine
from numgemm.lowering import product
from numgemm.lowering.product import Request
from numgemm.ops.matmul import Parts, ProductCall, Terms


class _AnySize(int):
    """A size that stands for `RUNTIME`, and shows as that in messages."""

    def __repr__(self) -> str:
        return "RUNTIME"


_SHORT, _TYPICAL, _LONG = _AnySize(1), _AnySize(1024), _AnySize(2**33)


def _imaginary(shape: Shape, dtype: DType, address: int = 0) -> Array:
    return DeviceArray(address, shape, dense(shape, dtype.itemsize), dtype, None)


def _not_empty(problem: Product) -> Product:
    return problem._replace(batch=tuple(n or 1 for n in problem.batch), m=problem.m or 1, n=problem.n or 1)


class _Rehearsal(ProductCall):
    __slots__ = ()

    def ones(self, shape: tuple[int, int], dtype: DType) -> Array:
        engine.prepare_all_fills(self.site, 1, dtype)
        return _imaginary(shape, dtype)

    def multiply(self, request: Request, dtype: DType) -> Array:
        result, problem = product.reduce(request, None, dtype)
        self.site.prepare_all(_not_empty(problem))
        return _imaginary(result.shape, dtype)


def rehearse(
    site: Site, a: TensorDesc, b: TensorDesc, out: TensorDesc, terms: Terms, post_ops: list[PostOp]
) -> tuple[DType, str]:
    """Returns the accumulator type and the implementation of a typical call."""

    def stand_in(value: Any, k_axis: int | None = None, k: int = _TYPICAL) -> Any:
        if not isinstance(value, TensorDesc):
            return value
        # RUNTIME batch axes stay short, so that twelve of them still describe a possible array.
        samples = [_AnySize(2)] * (len(value.shape) - 2) + [_TYPICAL] * min(len(value.shape), 2)
        if k_axis is not None:
            samples[k_axis] = _AnySize(k)
        shape = tuple(n if size is RUNTIME else size for size, n in zip(value.shape, samples, strict=True))
        return Held(site, _imaginary(shape, value.dtype, address=64 * abs(k_axis or 0)))

    given, result = Terms(*map(stand_in, terms)), stand_in(out)
    # A longer K widens the accumulator of integers.
    widens = a.shape[-1] is RUNTIME and {a.dtype, b.dtype} <= INTEGERS
    accumulators, problems = {}, {}
    for k in (_SHORT, _TYPICAL, _LONG) if widens else (_TYPICAL,):
        call = _Rehearsal(site)
        left = Parts(stand_in(a, -1, k), given.a_scale, given.a_zero_point, None)
        right = Parts(stand_in(b, -2, k), given.b_scale, given.b_zero_point, None)
        request = call.gather(
            left, right, given, [chain.map_operand(op, stand_in) for op in post_ops], result
        )
        described = engine.describe(OUT, result.array)
        problems[k] = _not_empty(product.reduce(request, described, None, site.has_float64)[1])
        accumulators[k] = request.accumulator
        site.prepare_all(problems[k])
    engine.prepare_all_copies(site, out.dtype)  # for an `out` that overlaps an input
    return accumulators[min(accumulators)], site.prepare(problems[_TYPICAL]).implementation
