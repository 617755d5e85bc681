"""The full paths of `einsum`, `tensordot` and a complex `matmul`, which are all contractions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numgemm.calls import complex_views
from numgemm.calls.call import Call, home_of, view_as_stored
from numgemm.calls.complex_views import as_parts, is_complex, part_type
from numgemm.containers.packed import PackedMatrix
from numgemm.containers.quantized import Quantized
from numgemm.core.dtypes import DType, native, parse_result, require_use
from numgemm.core.strides import MAX_DIMENSIONS, Shape, broadcasts_to
from numgemm.lowering import contraction, product
from numgemm.lowering.contraction import Request, Term
from numgemm.lowering.contraction.complex_pairs import PART
from numgemm.ops import matmul, subscripts
from numgemm.ops.subscripts import Axes


class _Contraction(Call):
    """Until it is asked, a term's labels only say whether it is complex."""

    def __init__(
        self, out: Any, operands: Mapping[str, Any], out_dtype: Any, device: Any, dtype: Any = None
    ) -> None:
        values = list(operands.values())
        super().__init__(home_of(next((x for x in values if getattr(x, "ndim", 0)), values[0])), device)
        dtype = None if dtype is None else computed_type(dtype)
        is_complex_type = dtype is not None and dtype.kind == "c"
        self._computed_in = part_type(dtype) if is_complex_type else dtype
        self._part = PART if is_complex_type or any(map(is_complex, values)) else ""
        if self._part:
            self.wrap = complex_views.from_parts
            out, out_dtype = _complex_destination(out, out_dtype)
        self._out, self._dtype = self.destination(out, out_dtype)
        takes_weights = len(values) == 2 and not self._part
        self.terms = [self.labelled(*each, "weights" if takes_weights else None) for each in operands.items()]
        for name, operand, part in self.terms if dtype is not None else ():
            own = np.result_type(operand.dtype, np.complex64) if part else operand.dtype
            require_safe_cast(name, own, dtype)

    def labelled(self, name: str, value: Any, use: str | None = None) -> Term:
        if isinstance(value, Quantized | PackedMatrix):
            raise TypeError(f"{name} is a {type(value).__name__}, which only a real matmul takes")
        part = PART if is_complex(value) else ""
        site, array = view_as_stored(name, as_parts(name, value) if part else value)
        require_use(name, native(array.dtype), use)
        rank = len(array.shape) - len(part)
        return Term(name, self.add(self.bring(name, site, array, from_host=not rank)), part)

    def extents(self, term: Term) -> Shape:
        return self.shape(term.operand)[: -1 if term.labels else None]

    def contract(self, labels: Sequence[str], result: str, bias: Term | None = None) -> Call:
        terms = [x._replace(labels=own + x.labels) for x, own in zip(self.terms, labels, strict=True)]
        request = Request(tuple(terms), result + self._part, self._out, self._dtype, bias, self._computed_in)
        return self.ask(contraction.lower, request)


def computed_type(dtype: Any) -> DType:
    """einsum's `dtype`, in NumPy's spelling."""
    part = part_type(dtype)
    return parse_result("dtype", dtype) if part is None else np.result_type(part, np.complex64)


def require_safe_cast(name: str, held: DType, dtype: DType) -> None:
    if not np.can_cast(held, dtype):
        raise TypeError(
            f"{name} holds {held}, which cannot be cast safely to dtype={dtype}: "
            f"convert it first, or round only the result"
        )


def _complex_destination(out: Any, out_dtype: Any) -> tuple[Any, Any]:
    """`out` and `out_dtype`, as those of the parts."""
    if out_dtype is not None and part_type(out_dtype) is None:
        raise TypeError(f"out_dtype must be complex64 or complex128 for a complex product, not {out_dtype}")
    if out is None:
        return None, None if out_dtype is None else part_type(out_dtype)
    held = getattr(out, "dtype", type(out).__name__)
    if part_type(held) is None:
        raise TypeError(f"out must be an array of complex64 or complex128 for a complex product, not {held}")
    if out_dtype is not None and part_type(out_dtype) != part_type(held):
        raise TypeError(f"out_dtype is {out_dtype}, but out holds {held}")
    return as_parts("out", out, to_write=True), None


def gather_einsum(
    out: Any, text: str, operands: tuple[Any, ...], dtype: Any, out_dtype: Any, device: Any
) -> Call:
    if not operands:
        raise ValueError("einsum needs at least one operand")
    call = _Contraction(out, {f"operands[{i}]": x for i, x in enumerate(operands)}, out_dtype, device, dtype)
    return call.contract(*subscripts.parse(text, [len(call.extents(term)) for term in call.terms]))


def gather_tensordot(out: Any, a: Any, b: Any, by_value: tuple[Axes], out_dtype: Any, device: Any) -> Call:
    call = _Contraction(out, {"a": a, "b": b}, out_dtype, device)
    return call.contract(*subscripts.of_tensordot(by_value[0], *map(call.extents, call.terms)))


def refuse_beside_complex(*rest: Any) -> None:
    """Takes the arguments of matmul's `gather` that follow `bias`."""
    *terms, post_ops, _, _, a_quantize = rest
    chained = None if isinstance(post_ops, list | tuple) and not post_ops else post_ops
    names = *matmul.Terms._fields[1:], "post_ops", "a_quantize"
    for name, value in zip(names, (*terms, chained, a_quantize), strict=True):
        if value is not None:
            raise TypeError(f"a complex product takes no {name}: only bias, out_dtype, out and device")


def gather_matmul(out: Any, a: Any, b: Any, bias: Any, *rest: Any) -> Call:
    """Real operands take `matmul.gather`, whose arguments these are."""
    if not is_complex(a) and not is_complex(b):
        return matmul.gather(out, a, b, bias, *rest)
    refuse_beside_complex(*rest)
    out_dtype, device = rest[-3:-1]
    call = _Contraction(out, {"a": a, "b": b}, out_dtype, device)
    left, right = map(call.extents, call.terms)
    if (rank := max(len(left), len(right))) > MAX_DIMENSIONS:
        raise ValueError(f"a factor has {rank} dimensions: at most {MAX_DIMENSIONS}")
    geometry = product.measure(left, right)
    m, n = "m" * geometry.has_m, "n" * geometry.has_n
    labels, result = subscripts.parse(f"...{m}k,...k{n}->...{m}{n}", (len(left), len(right)))
    if bias is None:
        return call.contract(labels, result)
    addend = call.labelled("bias", bias)
    if not broadcasts_to(shape := call.extents(addend), geometry.result):
        raise ValueError(f"bias of shape {shape} does not broadcast to the result, {geometry.result}")
    own = result[len(result) - len(shape) :] + addend.labels
    return call.contract(labels, result, addend._replace(labels=own))
