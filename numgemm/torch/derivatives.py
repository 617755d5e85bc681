"""The operators' derivatives by their input and bias, in both modes, and their rules for `vmap`.

Each operator is linear in those two together. Rounded activations count as exact, and weights as constant.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from numgemm.torch import operators

Arguments = SimpleNamespace  # an operator's by their names, with the `x_shape` in place of `x`
Rule = Callable[[Tensor, Arguments], Tensor]


def _through_packed_rows(gradient: Tensor, given: Arguments) -> Tensor:
    rows = operators.dequantize(given.weight, given.form, gradient.dtype)
    return operators.product(gradient, rows, None, given.index).sum_to_size(given.x_shape)


def _through_plain_rows(gradient: Tensor, given: Arguments) -> Tensor:
    return operators.product(gradient, given.b.mT, None, given.index).sum_to_size(given.x_shape)


def _of_rows_bias(gradient: Tensor, given: Arguments) -> Tensor:
    rows = gradient.reshape(-1, gradient.shape[-1])
    if given.index is None:
        return rows.sum(0)
    return rows.new_zeros(given.bias_shape).index_add(
        0, given.index.expand(gradient.shape[:-1]).flatten(), rows
    )


def _sliding(given: Arguments) -> tuple[Any, ...]:
    return given.window, given.stride, given.padding, given.dilation, given.groups


def _through_conv(gradient: Tensor, given: Arguments) -> Tensor:
    return operators.transposed_conv(gradient, given.weight, given.form, given.x_shape, *_sliding(given))


def _through_transposed_conv(gradient: Tensor, given: Arguments) -> Tensor:
    return operators.conv(gradient, given.weight, given.form, None, None, *_sliding(given), False)


def _of_channels_bias(gradient: Tensor, given: Arguments) -> Tensor:
    return gradient.sum((0, *range(2, gradient.dim())))


class _Differentiable(NamedTuple):
    operator: Any
    names: list[str]  # of its arguments
    of_x: Rule
    of_bias: Rule

    def below_autograd(self, keys: Any, given: dict[str, Any]) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return self.operator._opoverload.redispatch(
                keys & torch._C._after_autograd_keyset, *given.values()
            )


class _Recorded(_SingleLevelFunction):
    """`torch.func` refuses what `register_autograd` makes. This serves one level, as built-in rules do."""

    @staticmethod
    def forward(
        x: Tensor, bias: Tensor | None, rules: _Differentiable, keys: Any, given: dict[str, Any]
    ) -> Tensor:
        has_levels_below = torch._C._are_functorch_transforms_active()
        with torch.set_grad_enabled(has_levels_below), forward_ad._set_fwd_grad_enabled(has_levels_below):
            return rules.below_autograd(keys, given)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, bias, ctx.rules, _, given = inputs
        ctx.save_for_backward(given.get("b"), given.get("index"), *given.get("weight", ()))
        ctx.given = {name: given[name] for name in given.keys() - {"x", "bias", "b", "index", "weight"}}
        ctx.given |= {"x_shape": x.shape, "bias_shape": None if bias is None else bias.shape}

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        b, index, *weight = ctx.saved_tensors
        given = Arguments(**ctx.given, b=b, index=index, weight=weight)
        rules = zip((ctx.rules.of_x, ctx.rules.of_bias), ctx.needs_input_grad, strict=False)
        return *[rule(gradient, given) if is_needed else None for rule, is_needed in rules], None, None, None


def _with_derivatives(rules: _Differentiable, keys: Any, *arguments: Any) -> Tensor:
    given = dict(zip(rules.names, arguments, strict=True))
    varying = {name: given[name] for name in ("x", "bias") if given.get(name) is not None}
    duals = {name: forward_ad.unpack_dual(x, level=0) for name, x in varying.items()}
    if any(dual.tangent is not None for dual in duals.values()):
        return _with_tangent(rules.operator, given, duals)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in varying.values())):
        return rules.below_autograd(keys, given)
    with enable_single_level_autograd_function():
        return _Recorded.apply(given["x"], given.get("bias"), rules, keys, given)  # type: ignore[attr-defined]


def _with_tangent(operator: Any, given: dict[str, Any], duals: dict[str, Any]) -> Tensor:
    y = operator(**given | {name: dual.primal for name, dual in duals.items()})
    exact = {name: None for name in ("bias", "activations") if name in given}
    of_x, of_bias = duals["x"].tangent, duals["bias"].tangent if "bias" in duals else None
    tangent = torch.zeros_like(y) if of_x is None else operator(**given | exact | {"x": of_x})
    if of_bias is not None:
        if given.get("index") is not None:
            of_bias = of_bias[given["index"]]
        tangent = tangent + of_bias.to(y).reshape(of_bias.shape + (1,) * len(given.get("window", ())))
    return forward_ad.make_dual(y, tangent, level=0)


def _mapped(
    operator: Any, names: list[str], info: Any, axes: tuple[Any, ...], *arguments: Any
) -> tuple[Tensor, int]:
    given, along = dict(zip(names, arguments, strict=True)), dict(zip(names, axes, strict=True))
    if any(along.get(name) is not None for name in ("bias", "b")):
        raise NotImplementedError("vmap may map an accelerated layer's input, but not its bias")

    def batched(name: str, rank: int) -> Tensor:
        x = given[name][None] if along[name] is None else given[name].movedim(along[name], 0)
        return x.reshape(x.shape[:1] + (1,) * (rank - x.dim()) + x.shape[1:])

    if given.get("index") is not None:
        ranks = [given[name].dim() + (along[name] is None) for name in ("x", "index")]
        rank = max(ranks[0] - 1, ranks[1])
        return operator(**given | {"x": batched("x", rank + 1), "index": batched("index", rank)}), 0
    x = batched("x", 0)
    if "window" not in given:
        return operator(**given | {"x": x}), 0
    if "shape" in given:
        given["shape"] = [x.shape[0] * x.shape[1], *given["shape"][1:]]
    return operator(**given | {"x": x.flatten(0, 1)}).unflatten(0, x.shape[:2]), 0


_library = torch.library.Library("numgemm", "IMPL")


def _register(operator: Any, of_x: Rule, of_bias: Rule) -> None:
    names = [argument.name for argument in operator._opoverload._schema.arguments]
    operator.register_vmap(functools.partial(_mapped, operator, names))
    kernel = functools.partial(_with_derivatives, _Differentiable(operator, names, of_x, of_bias))
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
        _library.impl(operator._name, kernel, key, with_keyset=True)


_register(operators.linear, _through_packed_rows, _of_rows_bias)
_register(operators.indexed_linear, _through_packed_rows, _of_rows_bias)
_register(operators.product, _through_plain_rows, _of_rows_bias)
_register(operators.conv, _through_conv, _of_channels_bias)
_register(operators.transposed_conv, _through_transposed_conv, _of_channels_bias)
