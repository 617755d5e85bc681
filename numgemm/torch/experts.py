"""The layer in place of the stacked experts of `transformers`: any that follows its `ExpertsInterface`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from numgemm.api.products import indexed_matmul
from numgemm.calls.call import Call
from numgemm.ops import indexed
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.layer import Layer, autocast, is_unseen, weight_property, zeros_for

# Multiplies rows by the matrices that an index picks from the stack of that name, and adds their biases.
Projection = Callable[[Any, str, Tensor, Tensor], Tensor]


def _stacks_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def are_experts(module: nn.Module) -> bool:
    return (
        type(module).__module__.startswith(("transformers.models.", "transformers_modules."))
        and vars(module).keys() >= {"has_gate", "has_bias", "is_transposed"}
        and not getattr(module, "_is_expert_parallel", False)
        and all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in _stacks_of(module))
    )


def bias_of(experts: Any, stack: str) -> Tensor | None:
    return getattr(experts, f"{stack}_bias") if experts.has_bias else None


def mix(experts: Any, project: Projection, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Each token's sum over its `chosen` experts, in those `shares`."""
    up, down = _stacks_of(experts)
    x = project(experts, up, tokens.unsqueeze(1), chosen).flatten(0, 1)
    x = experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)
    x = project(experts, down, x.unflatten(0, chosen.shape), chosen)
    if getattr(experts, "has_post_expert_norm", False):
        x = experts._apply_post_expert_norm(x.flatten(0, 1), chosen.flatten()).view_as(x)
    return (x * shares.unsqueeze(-1)).sum(1).to(tokens.dtype)


def _project(experts: Experts, stack: str, x: Tensor, index: Tensor) -> Tensor:
    weight, bias = experts._weights[stack], bias_of(experts, stack)
    packed, activations = weight.pieces[0], weight.activations
    if is_unseen(x, packed):
        try:
            return indexed_matmul(x, packed.contents.current(), index, bias=bias, a_quantize=activations)
        except (TypeError, ValueError, RuntimeError):
            pass  # the operator serves gradients, or says what is wrong
    return torch.ops.numgemm.indexed_linear(
        autocast(x), packed.for_operators(), packed.form_text, bias, activations, index
    )


class Experts(Layer, kind="experts"):
    """A mixture of experts with frozen stacks, of which only the chosen matrices are read."""

    _biases = ("gate_up_proj_bias", "up_proj_bias", "down_proj_bias")
    gate_up_proj = weight_property("gate_up_proj")
    up_proj = weight_property("up_proj")
    down_proj = weight_property("down_proj")

    @classmethod
    def arrangements(cls, source: Any) -> dict[str, Arrangement]:
        order: Any = "columns" if source.is_transposed else "rows"
        return {name: Arrangement(tuple(getattr(source, name).shape), order) for name in _stacks_of(source)}

    def typical_calls(self) -> Iterator[Call]:
        for (stack, weight), tokens in itertools.product(self._weights.items(), (1, 2, 32)):
            packed, terms = (
                weight.pieces[0],
                (bias_of(self, stack), *[None] * 6, (), None, None, weight.activations),
            )
            x = zeros_for(packed, tokens, 2 if stack == "down_proj" else 1, packed.form.in_features)
            index = torch.zeros((tokens, 2), dtype=torch.int64, device=packed.device)
            yield indexed.gather(None, x, packed.contents.current(), *terms, index)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return mix(self, _project, hidden_states, top_k_index, top_k_weights)
