"""Lowers a plan's call for arrays that do not exist, to check it and compile all that it can reach."""

from __future__ import annotations

from typing import Any, NamedTuple

from numgemm.api.plan_groups import groups_of
from numgemm.api.signatures import Activations
from numgemm.calls import chain
from numgemm.calls.call import Call, Held
from numgemm.calls.chain import CheckedPostOp
from numgemm.containers.descriptors import RUNTIME, TensorDesc
from numgemm.core.arrays import DeviceArray
from numgemm.core.dtypes import INTEGERS, DType
from numgemm.core.problems import Product
from numgemm.core.site import Site
from numgemm.core.strides import ceil_div, dense
from numgemm.lowering import elementwise
from numgemm.lowering.program import Work
from numgemm.ops import matmul
from numgemm.ops.matmul import Parts, Terms


class _AnySize(int):
    """A size that stands for `RUNTIME`, and shows as that in messages."""

    def __repr__(self) -> str:
        return "RUNTIME"


class Weights(NamedTuple):
    """A plan's `b`, with what only a `Quantized` can bring to matmul."""

    values: TensorDesc
    group_size: int | None
    offset: Any


_TYPICAL = 1024
# A longer K widens the accumulator of integers, and then their sums along K.
_DEPTHS = (1, _TYPICAL, 2**20, 2**33)


def precompile(
    site: Site,
    a: TensorDesc,
    b: Weights,
    out: TensorDesc,
    terms: Terms,
    post_ops: list[CheckedPostOp],
    a_quantize: Activations,
) -> tuple[DType, str]:
    """Returns the accumulator type and the implementation of a typical call."""
    depth, size, groups, typical = a.shape[-1], b.group_size, groups_of(terms.b_scale), _TYPICAL
    if size and groups not in (RUNTIME, 1):
        typical = groups * size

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

        def of_b(term: Any) -> Any:
            if size and groups_of(term) is RUNTIME:
                rows = ceil_div(k if depth is RUNTIME else depth or empty, size)
                term = TensorDesc((*term.shape[:-2], rows, term.shape[-1]), term.dtype)
            return stand_in(term)

        rest = [(of_b if name[:2] == "b_" else stand_in)(term) for name, term in terms._asdict().items()]
        right = Parts(stand_in(b.values, -2), group_size=size, offset=of_b(b.offset))
        chained = [chain.map_operand(op, stand_in) for op in post_ops]
        call: Call = matmul.gather(
            stand_in(out), stand_in(a, -1), right, *rest, chained, a_quantize=a_quantize
        )  # type: ignore[call-arg, misc]
        program = call.program()
        if not program.detours:  # which an `out` that overlaps an input takes
            result = call.operands[0]
            elementwise.copy(program, program.new(program.shape(result), out.dtype), result)
        return program.work

    lowered(typical, empty=0)  # for its errors, which then show the true shapes
    widens = depth is RUNTIME and not size and (a_quantize or {a.dtype, b.values.dtype} <= INTEGERS)
    products = {}
    for k in _DEPTHS if widens else [typical]:
        for problem, _, _ in lowered(k, empty=1):
            site.prepare_all(problem)
            if isinstance(problem, Product):
                products[k] = problem  # the last is the caller's
    return products[min(products)].accumulator, site.implementation(products[typical])
