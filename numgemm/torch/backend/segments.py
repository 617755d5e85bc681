"""Runs a graph's segments. Each is traced at its first call, when its layers' formats are known."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from numgemm.api.explaining import explain
from numgemm.api.variants import Variant
from numgemm.core.arrays import picker
from numgemm.core.errors import Stale
from numgemm.torch.backend.partition import REFUSED, partitioned
from numgemm.torch.backend.rules import rule_for
from numgemm.torch.backend.translation import Packed, Refusal, order_of, packed_in, translate
from numgemm.torch.handles import graph_being_captured, matrix_for, matrix_of

log = logging.getLogger("numgemm.torch.backend")

_MOST_VARIANTS = 8


def with_programs(module: fx.GraphModule) -> Callable[..., Any]:
    cut = partitioned(module, lambda graph: _Segment(graph).call)
    left = {str(x.target) for x in cut.graph.nodes if isinstance(x.target, torch._ops.OpOverload)}
    if left:
        log.info("PyTorch runs %s", ", ".join(sorted(left)))
    return cut.forward


class _Segment:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._variants = graph, list[tuple[Variant, bool]]()
        inputs = graph.find_nodes(op="placeholder")
        self._packed = {found: x for x in graph.nodes if (found := packed_in(x))}
        self._parts: list[Any] = [
            (picker([*map(inputs.index, x.nodes)]), x.form, rule_for(user.target).matrix, user.args)  # type: ignore[union-attr]
            for x, user in self._packed.items()
        ]
        handles = {node for x in self._packed for node in x.nodes}
        # Sizes come first, since shapes name them. The first array says where the program runs.
        self._leaves = sorted([x for x in inputs if x not in handles], key=lambda x: _rank_of(x.meta["val"]))
        self._pick = picker([*map(inputs.index, self._leaves)])
        orders = [order_of(x.meta["val"]) for x in graph.output_node().args[0]]  # type: ignore[union-attr]
        self._turns = [None if x == sorted(x) else [*map(x.index, range(len(x)))] for x in orders]
        self._has_arrays = any(_rank_of(x.meta["val"]) == 1 for x in self._leaves)
        self._run: Callable[..., Any] = self._as_program if self._has_arrays else self._in_pytorch
        self._has_warned = False

    @functools.cached_property
    def call(self) -> Callable[..., Any]:
        def program(*arguments: Any) -> Any:  # `fx` names a plain function, but not a method.
            return self._run(*arguments)

        return program

    @functools.cached_property
    def _module(self) -> fx.GraphModule:
        return fx.GraphModule({}, self._graph)

    def _in_pytorch(self, *arguments: Any) -> Any:
        return self._module.forward(*arguments)

    def _as_program(self, *arguments: Any) -> Any:
        """The graph writes to nothing, so PyTorch may start again. It raises its own error for bad input."""
        try:
            with contextlib.ExitStack() as held:
                find: Any = matrix_of  # which saves a millisecond on a model's hundreds of layers
                if self._parts and graph_being_captured(self._parts[0][0](arguments)[0]) is not None:
                    find = lambda weight, form: held.enter_context(matrix_for(weight, form))  # noqa: E731
                matrices = [
                    adapt(find(pick(arguments), form), *options) for pick, form, adapt, options in self._parts
                ]
                return self._results((*self._pick(arguments), *matrices))
        except Refusal as refusal:
            for node, reason in refusal.reasons.items():
                log.info("PyTorch runs %s, since %s", node.target, reason)
                node.meta[REFUSED] = True
            self._run = with_programs(self._module)
            return self._run(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            reason = error.with_traceback(None)
        results = self._in_pytorch(*arguments)
        if not self._has_warned:
            self._has_warned = True
            log.warning("a part of a graph ran in PyTorch, since numgemm raised %r", reason)
        return results

    def _results(self, values: tuple[Any, ...]) -> list[Tensor]:
        for variant, checks_indices in self._variants:
            with contextlib.suppress(Stale):
                return self._finished(variant.run(None, None, None, values), checks_indices)
        keys: list[fx.Node | Packed] = [*self._leaves, *self._packed]
        traced, checks_indices = translate(self._graph, dict(zip(keys, values, strict=True)))
        variant = Variant(traced)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("a program:\n%s", explain(variant.describe(None, None, None, values)))
        self._variants = [(variant, checks_indices), *self._variants[: _MOST_VARIANTS - 1]]
        return self._finished(variant.run(None, None, None, values), checks_indices)

    def _finished(self, results: Sequence[Tensor], checks_indices: bool) -> list[Tensor]:
        if checks_indices:
            torch._assert_async(results[-1], "an index is out of range")
        return [x if turn is None else x.permute(turn) for x, turn in zip(results, self._turns, strict=False)]


def _rank_of(value: Any) -> int:
    return 0 if not isinstance(value, Tensor) else 1 if value.dim() else 2
