"""Lowers a plan's call for arrays that do not exist, to check it and compile all that it can reach."""

from __future__ import annotations

from typing import Any

from numgemm.calls import chain
from numgemm.calls.call import Call, Held
from numgemm.calls.chain import CheckedPostOp
from numgemm.containers.descriptors import RUNTIME, TensorDesc
from numgemm.core.arrays import DeviceArray
from numgemm.core.dtypes import INTEGERS, DType
from numgemm.core.problems import Product
from numgemm.core.site import Site
from numgemm.core.strides import dense
from numgemm.lowering import elementwise
from numgemm.lowering.program import Work
from numgemm.ops import matmul
from numgemm.ops.matmul import Terms


class _AnySize(int):
    """A size that stands for `RUNTIME`, and shows as that in messages."""

    def __repr__(self) -> str:
        return "RUNTIME"


_TYPICAL = 1024
# A longer K widens the accumulator of integers, and then their sums along K.
_DEPTHS = (1, _TYPICAL, 2**20, 2**33)


def precompile(
    site: Site, a: TensorDesc, b: TensorDesc, out: TensorDesc, terms: Terms, post_ops: list[CheckedPostOp]
) -> tuple[DType, str]:
    """Returns the accumulator type and the implementation of a typical call."""

    def lowered(k: int, empty: int) -> list[Work]:
        def stand_in(value: Any, k_axis: int | None = None) -> Any:
            if not isinstance(value, TensorDesc):
                return value
            # RUNTIME batch axes stay short, so that twelve of them still describe a possible array.
            samples = [2] * (len(value.shape) - 2) + [_TYPICAL] * min(len(value.shape), 2)
            if k_axis is not None:
                samples[k_axis] = k
            sizes = zip(value.shape, samples, strict=True)
            shape = tuple(_AnySize(n) if size is RUNTIME else size or empty for size, n in sizes)
            array = DeviceArray(
                64 * abs(k_axis or 0), shape, dense(shape, value.dtype.itemsize), value.dtype, None
            )
            return Held(site, array)

        chained = [chain.map_operand(op, stand_in) for op in post_ops]
        call: Call = matmul.gather(
            stand_in(out), stand_in(a, -1), stand_in(b, -2), *map(stand_in, terms), chained
        )  # type: ignore[call-arg]
        program = call.program()
        if not program.detours:  # which an `out` that overlaps an input takes
            result = call.operands[0]
            elementwise.copy(program, program.new(program.shape(result), out.dtype), result)
        return program.work

    lowered(_TYPICAL, empty=0)  # for its errors, which then show the true shapes
    widens = a.shape[-1] is RUNTIME and {a.dtype, b.dtype} <= INTEGERS
    products = {}
    for k in _DEPTHS if widens else [_TYPICAL]:
        for problem, _, _ in lowered(k, empty=1):
            site.prepare_all(problem)
            if isinstance(problem, Product):
                products[k] = problem  # the last is the caller's
    return products[min(products)].accumulator, site.prepare(products[_TYPICAL]).implementation
