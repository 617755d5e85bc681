"""`MatmulPlan`: a product that is validated and compiled once, before its arrays exist."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.api import repeat_keys
from numgemm.api.lazy import check_labels
from numgemm.api.plan_groups import check_group_size, group_sizes
from numgemm.api.precompile import Weights, precompile
from numgemm.api.repeats import Repeats
from numgemm.api.signatures import Activations, Device
from numgemm.calls import chain
from numgemm.calls.call import Call, Held, shape_and_type, view
from numgemm.calls.chain import CheckedPostOp, TracedPostOp
from numgemm.calls.placement import site_named
from numgemm.calls.post_ops import Eltwise, PostOp
from numgemm.containers import pickling
from numgemm.containers.descriptors import TensorDesc, check_array, check_plan
from numgemm.containers.packed import PackedMatrix, PackedValues, refuse_stack
from numgemm.containers.quantized import Quantized, check_offset, check_zero_point
from numgemm.core.arrays import restride
from numgemm.core.dtypes import INTEGERS, DType
from numgemm.core.names import Stored
from numgemm.cpu.sites import NUMPY
from numgemm.ops import matmul, pairing
from numgemm.ops.matmul import Parts, Terms


class MatmulPlan(Stored):
    """A `matmul` whose calls take any `RUNTIME` sizes and any strides, and never compile.

    A scale, zero point or post-op operand is either a value, which the plan copies, or a
    `TensorDesc`. Each call then passes it under the same keyword, or in `operands`. So is `b_offset`.

    A described `b_scale` with several rows is for weights in groups. They are equal, or of a power of two,
    unless `group_size` says otherwise.
    """

    def __init__(
        self,
        a: TensorDesc,
        b: TensorDesc,
        out: TensorDesc,
        bias: TensorDesc | None = None,
        *,
        device: Device = None,
        a_scale: Any = None,
        b_scale: Any = None,
        out_scale: Any = None,
        a_zero_point: Any = None,
        b_zero_point: Any = None,
        out_zero_point: Any = None,
        post_ops: Sequence[PostOp] = (),
        a_quantize: Activations = None,
        b_offset: Any = None,
        group_size: int | None = None,
    ) -> None:
        terms = Terms(bias, a_scale, b_scale, out_scale, a_zero_point, b_zero_point, out_zero_point)
        self._build(a, b, out, terms, chain.normalise(post_ops), device, a_quantize, b_offset, group_size)

    def _build(
        self,
        a: TensorDesc,
        b: TensorDesc,
        out: TensorDesc,
        terms: Terms,
        post_ops: list[CheckedPostOp],
        device: Any,
        a_quantize: Activations,
        offset: Any,
        group_size: int | None,
    ) -> None:
        check_plan(a, b, out, terms.bias)
        site = NUMPY if device is None else site_named(device, NUMPY)
        for name, operand in (("a_zero_point", a), ("b_zero_point", b)):
            if not isinstance(getattr(terms, name), TensorDesc):
                check_zero_point(name, getattr(terms, name), operand.dtype, waits=True)
        if offset is not None and terms.b_scale is None:
            raise ValueError("b_offset is added to scaled values, so it needs a b_scale")
        check_offset(np.zeros(0, offset.dtype) if isinstance(offset, TensorDesc) else offset)

        def keep(name: str, value: Any) -> Any:
            return value if isinstance(value, TensorDesc) else pickling.hold(name, value, site)

        self._a, self._b, self._out, self._device = a, b, out, device
        self._site = site
        self._terms = Terms(*map(keep, Terms._fields, terms))
        post_ops = [Eltwise(op) if isinstance(op, str) else op for op in post_ops]  # type: ignore[arg-type]
        self._post_ops = [chain.map_operand(op, lambda x: keep("a post-op's operand", x)) for op in post_ops]
        self._a_quantize, self._offset = a_quantize, keep("b_offset", offset)
        self._sizes = group_sizes(b, self._terms.b_scale, group_size)
        self._group_size = None if group_size is None else self._sizes[0]
        for size in self._sizes:
            self._accumulator, self._implementation = precompile(
                site, a, Weights(b, size, self._offset), out, self._terms, self._post_ops, a_quantize
            )
        repeat_keys.walk()
        operands = list(map(chain.operand_of, self._post_ops))
        self._operands = sum(isinstance(x, TensorDesc) for x in operands)
        is_described = self._operands or offset is not None or group_size is not None
        is_described = is_described or any(isinstance(x, TensorDesc) for x in self._terms[1:])
        # The rest of matmul's arguments, if no call brings any.
        self._rest = None if is_described else (*self._terms[1:], tuple(self._post_ops))
        described = (a, b, out, self._terms, operands, self._offset, self._sizes)
        self._run = Repeats(functools.partial(_gather, described, device, a_quantize), any_size=False).run

    @property
    def accumulator_dtype(self) -> DType:
        """With a `RUNTIME` K, the one for a small K."""
        return self._accumulator

    @property
    def implementation(self) -> str:
        """The device, instruction set and kernel, for C-ordered arrays and `RUNTIME` sizes near 1000."""
        return self._implementation

    def __call__(
        self,
        a: Any,
        b: Any,
        /,
        bias: Any = None,
        *,
        out: Any = None,
        operands: Sequence[Any] = (),
        **terms: Any,
    ) -> Any:
        """Multiply arrays that fit the descriptors. `terms` are the described scales and the like."""
        if terms or self._rest is None or type(operands) is not tuple or operands:
            return self._run(out, *self._arguments_of(a, b, bias, terms, operands))
        return self._run(
            out, a, b, None if bias is None else _fill("bias", self._terms.bias, bias), *self._rest
        )

    def _arguments_of(self, a: Any, b: Any, bias: Any, terms: dict[str, Any], operands: Any) -> list[Any]:
        """Those of matmul, after `out`. All scalars that the plan describes become arrays."""
        for name in terms.keys() - _TERMS:
            raise TypeError(f"a plan's call has no argument {name!r}")
        if not isinstance(operands, list | tuple) or len(operands) != self._operands:
            found = len(operands) if isinstance(operands, list | tuple) else f"a {type(operands).__name__}"
            raise ValueError(
                f"operands must list the plan's {self._operands} described post-op operands, not {found}"
            )
        planned, post_ops = self._terms, self._post_ops
        a = _with_arrays("a", a, planned.a_scale, planned.a_zero_point)
        b = _with_arrays("b", b, planned.b_scale, planned.b_zero_point)
        if self._group_size or self._offset is not None or "b_offset" in terms:
            b = self._with_groups_and_offset(b, terms.get("b_offset"))
        rest = map(_fill, Terms._fields[1:], planned[1:], map(terms.get, Terms._fields[1:]))
        if operands:
            remaining = enumerate(operands)

            def fill_operand(value: Any) -> Any:
                if not isinstance(value, TensorDesc):
                    return value
                place, given = next(remaining)
                return _fill(f"operands[{place}]", value, given)

            post_ops = [chain.map_operand(op, fill_operand) for op in post_ops]
        return [a, b, _fill("bias", planned.bias, bias), *rest, post_ops]

    def _with_groups_and_offset(self, b: Any, given: Any) -> Parts:
        """matmul takes them only as parts of its `b`."""
        parts = matmul.parts_of("b", b)
        own, offset = parts.offset, _fill("b_offset", self._offset, given)
        if own is not None:
            if not isinstance(self._offset, TensorDesc):
                raise _no_kernel("a quantized operand brings", "b_offset")
            own = _fill("b_offset", self._offset, own, is_own=True)
        elif offset is not None:
            _check_term("b_offset", self._offset, offset, None)
        size = parts.group_size if isinstance(b, Parts) else self._group_size
        return parts._replace(group_size=size, offset=matmul.either("b", "offset", own, offset))

    def __repr__(self) -> str:
        return f"MatmulPlan({self._a}, {self._b}, {self._out})"

    def __getstate__(self) -> dict[str, Any]:
        def encode(value: Any) -> Any:
            return value if isinstance(value, TensorDesc) else pickling.encode(value)

        return {
            "version": pickling.FORMAT_VERSION,
            "device": None if self._device is None else self._site.device,
            "descriptors": (self._a, self._b, self._out),
            "terms": {name: encode(value) for name, value in self._terms._asdict().items()},
            "a_quantize": self._a_quantize,
            "b_offset": encode(self._offset),
            "group_size": self._group_size,
            # A user's function is stored as its traced steps, so it need not be importable.
            "post_ops": [
                list(map(tuple, op.formula))
                if isinstance(op, TracedPostOp)
                else chain.map_operand(op, encode)
                for op in self._post_ops
            ],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        with pickling.reading("MatmulPlan"):
            state = pickling.migrated("MatmulPlan", state)
            terms = Terms(*[pickling.decode(state["terms"][name]) for name in Terms._fields])
            post_ops = [
                TracedPostOp.of(pickling.decode_formula(op))
                if isinstance(op, list)
                else chain.map_operand(op, pickling.decode)
                for op in state["post_ops"]
            ]
            a, b, out = (state["descriptors"][place] for place in range(3))
            rest = (
                state["device"],
                state["a_quantize"],
                pickling.decode(state["b_offset"]),
                state["group_size"],
            )
        self._build(a, b, out, terms, post_ops, *rest)


_TERMS = frozenset((*Terms._fields[1:], "b_offset"))


def _with_arrays(name: str, factor: Any, scale: Any, zero_point: Any) -> Any:
    if not isinstance(factor, Quantized | PackedMatrix):
        return factor
    values, *own, group_size, offset = matmul.parts_of(name, factor)
    labelled = zip((f"{name}_scale", f"{name}_zero_point"), (scale, zero_point), own, strict=True)
    own = [_fill(*term, is_own=True) if isinstance(term[1], TensorDesc) else term[2] for term in labelled]
    return Parts(values, own[0], own[1], group_size, offset)


def _fill(name: str, planned: Any, given: Any, is_own: bool = False) -> Any:
    """The value of a term in one call: the plan's, or the caller's if the plan describes it."""
    if not isinstance(planned, TensorDesc):
        if given is not None:
            raise _no_kernel("the call has", name)
        return planned
    if type(given) in (bool, int, float):
        if planned.dtype in INTEGERS:
            check_zero_point(name, given, planned.dtype)
        elif abs(given) > 65504:  # the guard takes a microsecond
            with np.errstate(over="ignore"):
                given = planned.dtype.type(given)
        given = np.array(given, planned.dtype)
    if getattr(given, "shape", None) != ():
        return given
    site, array = view(name, given)
    if not is_own and set(planned.shape) - {1}:
        check_array(name, planned, (), array.dtype)
    # A scalar becomes an array, as it was when the kernels were compiled.
    return Held(site, array[None] if isinstance(array, np.ndarray) else restride(array, (1,), (0,)))


def _no_kernel(source: str, name: str) -> ValueError:
    return ValueError(
        f"{source} a {name}, which the plan has no kernel for: make it with {name}=TensorDesc(...)"
    )


def _gather(
    described: tuple[Any, ...], device: Any, a_quantize: Activations, out: Any, a: Any, b: Any, *rest: Any
) -> Call:
    """The full path of a plan's call: matmul's, once the arguments are known to fit the descriptors."""
    *descriptors, planned, operands, offset, sizes = described
    terms, post_ops = Terms(*rest[:-1]), rest[-1]
    left, right = matmul.parts_of("a", a), matmul.parts_of("b", b)
    check_group_size(right.group_size, sizes)
    if offset is None or isinstance(offset, TensorDesc):
        _check_term("b_offset", offset, None, right.offset)
    for name, descriptor, value in zip(
        ("a", "b", "out"), descriptors, (left.values, right.values, out), strict=True
    ):
        if name != "out" or out is not None:
            if is_packed := isinstance(value, PackedValues):
                refuse_stack(name, value.shape)
            check_array(
                name, descriptor, *((value.shape, value.dtype) if is_packed else shape_and_type(name, value))
            )
    own = Terms(None, left.scale, right.scale, None, left.zero_point, right.zero_point)
    for name, descriptor, given, brought in zip(Terms._fields, planned, terms, own, strict=True):
        _check_term(name, descriptor, given, brought)
    wanted = (
        (x, chain.operand_of(op))
        for x, op in zip(operands, post_ops, strict=True)
        if isinstance(x, TensorDesc)
    )
    for place, (descriptor, given) in enumerate(wanted):
        _check_term(f"operands[{place}]", descriptor, given, None)
    check_labels(pairing.matmul, (out, a, b, *rest))
    return matmul.gather(out, a, b, *terms, post_ops, descriptors[2].dtype, device, a_quantize)  # type: ignore[call-arg]


def _check_term(name: str, planned: Any, given: Any, own: Any) -> None:
    """A quantised operand's `own` term may have any shape that `matmul` takes."""
    if not isinstance(planned, TensorDesc):
        if own is not None:
            raise _no_kernel("a quantized operand brings", name)
    elif own is None and given is None:
        raise ValueError(
            f"the plan describes {name} as {planned.shape} {planned.dtype}, but the call has none"
        )
    else:
        shape, dtype = shape_and_type(name, given if own is None else own)
        is_free = own is not None or type(given) is Held
        check_array(name, planned, planned.shape if is_free else shape, dtype)
