"""The full path of `matmul`: gathers its arguments into a request for a product."""

from __future__ import annotations

from typing import Any, NamedTuple

from numgemm.calls import chain
from numgemm.calls.call import Call, Held, home_of
from numgemm.containers.packed import PackedMatrix, PackedValues, refuse_stack
from numgemm.containers.quantized import Quantized, check_zero_point, from_compact
from numgemm.core.arrays import address
from numgemm.core.dtypes import BY_NAME, BYTES, FLOAT4, FLOATS, INT8, INTEGERS, UINT8, DType
from numgemm.lowering import product
from numgemm.lowering.operands import Operand
from numgemm.lowering.product_request import Factor, Request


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
    """A factor with the terms that it brings. It stands wherever a `Quantized` does."""

    values: Any
    scale: Any = None
    zero_point: Any = None
    group_size: int | None = None
    offset: Any = None


def parts_of(name: str, factor: Any) -> Parts:
    if isinstance(factor, Quantized | Parts):
        return Parts(factor.values, factor.scale, factor.zero_point, factor.group_size, factor.offset)
    if not isinstance(factor, PackedMatrix):
        return Parts(factor)
    if name == "a":
        raise TypeError(f"a is a {factor!r}, which can only be b: pass its unpack()")
    return Parts(factor._values, factor._scale, factor._zero_point, factor._group_size, factor._offset)


def either(name: str, label: str, own: Any, given: Any) -> Any:
    """A factor's scale or zero point, which it brings or the call gives."""
    if own is not None and given is not None:
        raise ValueError(f"{name} is quantized and has its own {label}: leave out {name}_{label}")
    return given if own is None else own


def gather(
    out: Any,
    a: Any,
    b: Any,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out_scale: Any = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    out_zero_point: Any = None,
    post_ops: Any = (),
    out_dtype: Any = None,
    device: Any = None,
    a_quantize: Any = None,
    *,
    takes_stack: Any = False,
) -> Call:
    a, b = parts_of("a", a), parts_of("b", b)
    if isinstance(b.values, PackedValues) and not takes_stack:
        refuse_stack("b", b.values.shape)
    call = Call(home_of(a.values), device)
    if type(b.values) is PackedValues and b.values.compact and call.site.device != "cpu":
        call.require_reachable("b", b.values.site)
        b, call.repeatable = parts_of("b", from_compact(b.values.compact)), False
    target, dtype = call.destination(out, out_dtype)
    left = Factor(
        call.array("a", a.values), call.term("a_scale", a.scale), call.term("a_zero_point", a.zero_point)
    )
    narrowed = None if a_quantize is None else _quantized_type(a_quantize, left, a_scale, a_zero_point)
    is_shifted = narrowed == UINT8 or (
        left.values.dtype in INTEGERS and not a.zero_point is a_zero_point is None
    )
    values, sums, layout = gather_b(call, b.values, needs_sums=is_shifted and b.group_size is None)
    own = call.term("b_scale", b.scale), call.term("b_zero_point", b.zero_point)
    right = Factor(values, *own, sums, call.term("b_offset", b.offset))
    if a.offset is not None:
        raise ValueError("a has an offset, which only b can have: pass a's dequantize()")
    counts_halves = narrowed is not None and values.dtype == FLOAT4
    if narrowed is not None and values.dtype not in INTEGERS and not counts_halves:
        raise TypeError(
            f"a_quantize needs a b of integers or 4-bit floats, not {values.dtype}: quantize b first"
        )
    if a.group_size is not None or b.group_size is not None:
        _check_groups(
            a, b, left.values.dtype if narrowed is None else narrowed, INT8 if counts_halves else values.dtype
        )
    addend = None if bias is None else call.argument("bias", bias)
    divisor = shift = None
    if not a_scale is b_scale is out_scale is a_zero_point is b_zero_point is out_zero_point is None:
        call.repeatable &= not check_zero_point("a_zero_point", a_zero_point, left.values.dtype)
        call.repeatable &= not check_zero_point("b_zero_point", b_zero_point, values.dtype)
        check_zero_point("out_zero_point", out_zero_point, None)
        given = a_scale, b_scale, out_scale, a_zero_point, b_zero_point, out_zero_point
        a_scale, b_scale, divisor, a_zero_point, b_zero_point, shift = map(
            call.term, Terms._fields[1:], given
        )
        left, right = _with("a", left, a_scale, a_zero_point), _with("b", right, b_scale, b_zero_point)
    for name, zero_point, factor in (("a", a.zero_point, left), ("b", b.zero_point, right)):
        if zero_point is not None:  # whose owner could have changed it
            call.repeatable &= not check_zero_point(f"{name}_zero_point", zero_point, factor.values.dtype)
    for name, term in (("bias", bias), ("out_zero_point", out_zero_point)):
        if (
            type(term) is int
            and not -(2**63) <= term < 2**64
            and {left.values.dtype, values.dtype} <= INTEGERS
        ):
            raise ValueError(f"{name} is {term}, which does not fit 64 bits: pass it as a float")
    stages = () if type(post_ops) is tuple and not post_ops else chain.gather(call, post_ops, call.argument)
    symmetric = layout is None and _is_transposed(call, left.values, values)
    request = Request(
        left, right, addend, stages, divisor, shift, target, dtype, b.group_size, layout, symmetric, narrowed,
        counts_halves,
    )  # fmt: skip
    return call.ask(product.lower, request)


def _quantized_type(a_quantize: Any, a: Factor, *terms: Any) -> DType:
    if not isinstance(a_quantize, str) or a_quantize not in ("int8", "uint8"):
        raise ValueError(f"a_quantize must be None, 'int8' or 'uint8', not {a_quantize!r}")
    if a.values.dtype not in FLOATS:
        raise TypeError(f"a_quantize needs an a of floats, not one of {a.values.dtype}")
    if a.scale is not None:
        raise ValueError("a_quantize finds a's scales itself, but a is quantized: pass its dequantize()")
    if any(term is not None for term in terms):
        raise ValueError(
            "a_quantize finds a's scales and zero points itself: leave out a_scale and a_zero_point"
        )
    return BY_NAME[a_quantize]


def _check_groups(a: Parts, b: Parts, a_type: DType, b_type: DType) -> None:
    if a.group_size is not None:
        raise ValueError(f"group_size={a.group_size} is only for b, but a has it")
    if a_type in INTEGERS and not (a_type in BYTES and b_type in INTEGERS and b_type.itemsize == 1):
        raise ValueError(
            f"group_size={b.group_size} needs a float a, or an 8-bit a and a b of 8- or 4-bit integers; "
            f"here a is {a_type} and b is {b_type}"
        )


def _with(name: str, factor: Factor, scale: Any, zero_point: Any) -> Factor:
    scale = either(name, "scale", factor.scale, scale)
    return factor._replace(scale=scale, zero_point=either(name, "zero_point", factor.zero_point, zero_point))


def gather_b(call: Call, b: Any, needs_sums: bool) -> tuple[Operand, Operand | None, Any]:
    """Its values, and the column sums and layout of a packed one. A stack's sums are `(E, 1, N)`."""
    if not isinstance(b, PackedValues):
        return call.array("b", b), None, None
    if b.site.device != call.site.device:
        call.require_reachable("b", b.site)
        return call.array("b", Held(b.site, b.unpack())), None, None
    call.join(b.site)
    values = b.operand(call)
    sums = (
        b.column_sums(call.site)
        if needs_sums and (b.dtype in INTEGERS or b.dtype == FLOAT4) and all(b.shape)
        else b.sums
    )
    return values, None if sums is None else call.add(sums.array), b.layout


def _is_transposed(call: Call, a: Operand, b: Operand) -> bool:
    """The key of a call tells whether an array starts where the one before it does."""
    shape, strides = call.shapes[a.place], call.strides[a.place]
    return (
        len(shape) == 2
        and shape[0] >= product.LEAST_SYMMETRIC
        and (shape[::-1], strides[::-1]) == (call.shapes[b.place], call.strides[b.place])
        and a.dtype == b.dtype
        and call.arrays[a.place].dtype == call.arrays[b.place].dtype  # which have their byte orders
        and b.place == a.place + 1
        and address(call.arrays[a.place]) == address(call.arrays[b.place])
    )
