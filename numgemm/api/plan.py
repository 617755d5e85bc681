"""`MatmulPlan`: a product that is validated and compiled once, before its arrays exist."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.api.precompile import rehearse
from numgemm.api.repeat_keys import listed
from numgemm.api.repeats import Shortcuts
from numgemm.calls import chain
from numgemm.calls.call import Held, view
from numgemm.calls.chain import PostOp, Traced
from numgemm.calls.placement import site_named
from numgemm.containers import pickling as stored
from numgemm.containers.descriptors import TensorDesc, check_array, check_plan
from numgemm.containers.packed import PackedMatrix
from numgemm.containers.quantized import check_zero_point
from numgemm.core.arrays import restride
from numgemm.core.dtypes import FLOATS, DType
from numgemm.core.formula import Step
from numgemm.cpu.sites import NUMPY
from numgemm.lowering.product import Request
from numgemm.ops import matmul as gathering
from numgemm.ops.matmul import ProductCall, Terms


class MatmulPlan:
    """A `matmul` whose calls take any `RUNTIME` sizes and any strides, and never compile.

    A scale, zero point or post-op operand is either a value, which the plan copies, or a
    `TensorDesc`. Each call then passes it under the same keyword, or in `operands`.
    """

    def __init__(
        self,
        a: TensorDesc,
        b: TensorDesc,
        out: TensorDesc,
        bias: TensorDesc | None = None,
        *,
        device: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        out_scale: Any = None,
        a_zero_point: Any = None,
        b_zero_point: Any = None,
        out_zero_point: Any = None,
        post_ops: Sequence[Any] = (),
    ) -> None:
        terms = Terms(bias, a_scale, b_scale, out_scale, a_zero_point, b_zero_point, out_zero_point)
        self._build(a, b, out, terms, chain.normalise(post_ops), device)

    def _build(
        self, a: TensorDesc, b: TensorDesc, out: TensorDesc, terms: Terms, post_ops: list[PostOp], device: Any
    ) -> None:
        check_plan(a, b, out, terms.bias)
        site = NUMPY if device is None else site_named(device, NUMPY)
        for name, operand in (("a_zero_point", a), ("b_zero_point", b)):
            if not isinstance(getattr(terms, name), TensorDesc):
                check_zero_point(name, getattr(terms, name), operand.dtype)

        def keep(name: str, value: Any) -> Any:
            return value if isinstance(value, TensorDesc) else stored.hold(name, value, site)

        self._a, self._b, self._out, self._device = a, b, out, device
        self._site = site
        self._terms = Terms(*map(keep, Terms._fields, terms))
        self._post_ops = [chain.map_operand(op, lambda x: keep("a post-op's operand", x)) for op in post_ops]
        self._accumulator, self._implementation = rehearse(site, a, b, out, self._terms, self._post_ops)
        held = (*self._terms, *map(chain.operand_of, self._post_ops))
        self._shortcuts = Shortcuts(x.array for x in held if isinstance(x, Held))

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
        """Multiply arrays that fit the descriptors. `terms` are the described scales and zero points."""
        arguments: tuple[Any, ...] = (out, a, b, bias)
        if terms or type(operands) is not tuple or operands:
            arguments += (len(terms), *terms, *terms.values(), *listed(operands))
        elif bias is None and (result := self._shortcuts.repeat_plain(out, a, b)) is not None:
            return result
        if (result := self._shortcuts.repeat(arguments)) is not None:
            return result
        for name in terms.keys() - set(Terms._fields):
            raise TypeError(f"a plan's call has no argument {name!r}")
        call, request = self._gather(a, b, Terms(bias, **terms), operands, out)
        result = call.finish(request, self._out.dtype, out)
        self._shortcuts.learn(arguments, call)
        return result

    def _gather(self, a: Any, b: Any, given: Terms, operands: Any, out: Any) -> tuple[ProductCall, Request]:
        left = gathering.take_apart("a", a, given.a_scale, given.a_zero_point)
        right = gathering.take_apart("b", b, given.b_scale, given.b_zero_point)
        if left.group_size or right.group_size:
            raise ValueError(
                f"a plan cannot describe group_size={left.group_size or right.group_size}: use matmul"
            )
        passed = given
        given = given._replace(
            a_scale=left.scale,
            a_zero_point=left.zero_point,
            b_scale=right.scale,
            b_zero_point=right.zero_point,
        )
        for name, descriptor, value in (
            ("a", self._a, left.values),
            ("b", self._b, right.values),
            ("out", self._out, out),
        ):
            if name != "out" or out is not None:
                array = value if isinstance(value, PackedMatrix) else view(name, value)[1]
                check_array(name, descriptor, array.shape, array.dtype.newbyteorder("="))
        read = check_zero_point("a_zero_point", given.a_zero_point, self._a.dtype)
        read |= check_zero_point("b_zero_point", given.b_zero_point, self._b.dtype)
        own = (value is not argument for value, argument in zip(given, passed, strict=True))
        terms = Terms(*map(_fill, Terms._fields, self._terms, given, own))
        wanted = sum(isinstance(chain.operand_of(op), TensorDesc) for op in self._post_ops)
        if not isinstance(operands, list | tuple) or len(operands) != wanted:
            found = len(operands) if isinstance(operands, list | tuple) else f"a {type(operands).__name__}"
            raise ValueError(
                f"operands must list the {wanted} post-op operands that the plan describes, not {found}"
            )
        remaining = enumerate(operands)

        def fill_operand(planned: Any) -> Any:
            if not isinstance(planned, TensorDesc):
                return planned
            place, value = next(remaining)
            return _fill(f"operands[{place}]", planned, value)

        post_ops = [chain.map_operand(op, fill_operand) for op in self._post_ops]
        left = left._replace(scale=terms.a_scale, zero_point=terms.a_zero_point)
        right = right._replace(scale=terms.b_scale, zero_point=terms.b_zero_point)
        call, request = gathering.gather_parts(
            left, right, terms, post_ops, out, self._device, self._out.dtype
        )
        call.repeatable &= not read
        return call, request

    def __repr__(self) -> str:
        return f"MatmulPlan({self._a}, {self._b}, {self._out})"

    def __getstate__(self) -> dict[str, Any]:
        def encode(value: Any) -> Any:
            return value if isinstance(value, TensorDesc) else stored.encode(value)

        return {
            "version": stored.FORMAT_VERSION,
            "device": None if self._device is None else self._site.device,
            "descriptors": (self._a, self._b, self._out),
            "terms": {name: encode(value) for name, value in self._terms._asdict().items()},
            # A user's function is stored as its traced steps, so it need not be importable.
            "post_ops": [
                list(map(tuple, op.formula)) if isinstance(op, Traced) else chain.map_operand(op, encode)
                for op in self._post_ops
            ],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored.check_version("MatmulPlan", state["version"])
        terms = Terms(**{name: stored.decode(value) for name, value in state["terms"].items()})
        post_ops = [
            Traced(tuple(Step(*step) for step in op))
            if isinstance(op, list)
            else chain.map_operand(op, stored.decode)
            for op in state["post_ops"]
        ]
        a, b, out = state["descriptors"]
        self._build(a, b, out, terms, post_ops, state["device"])


def _fill(name: str, planned: Any, given: Any, own: bool = False) -> Any:
    """The value of a term in one call: the plan's, or the caller's if the plan describes it.

    A quantised operand's `own` term may have any shape that `matmul` takes.
    """
    if not isinstance(planned, TensorDesc):
        if given is not None:
            source = "a quantized operand brings" if own else "the call has"
            raise ValueError(
                f"{source} a {name}, which the plan has no kernel for: make it with {name}=TensorDesc(...)"
            )
        return planned
    if given is None:
        raise ValueError(
            f"the plan describes {name} as {planned.shape} {planned.dtype}, but the call has none"
        )
    if type(given) in (bool, int, float):
        if planned.dtype not in FLOATS:
            check_zero_point(name, given, planned.dtype)
        with np.errstate(over="ignore"):
            given = np.array(given, planned.dtype)
    site, array = view(name, given)
    if not array.shape and set(planned.shape) == {1}:
        array = restride(array, planned.shape, (0,) * len(planned.shape))
    check_array(name, planned, planned.shape if own else array.shape, array.dtype)
    # Held, a scalar stays an array, as it was when the kernels were compiled.
    return Held(site, array)
