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
from numgemm.core.errors import Stale
from numgemm.torch.backend.inputs import Inputs
from numgemm.torch.backend.partition import REFUSED, partitioned
from numgemm.torch.backend.translation import Refusal, order_of, translate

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
        self._inputs = Inputs(graph)
        orders = [order_of(x.meta["val"]) for x in graph.output_node().args[0]]  # type: ignore[union-attr]
        self._turns = [None if x == sorted(x) else [*map(x.index, range(len(x)))] for x in orders]
        self._run: Callable[..., Any] = self._as_program if self._inputs.has_arrays else self._in_pytorch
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
        """The graph reads nothing that it overwrites, so PyTorch may start again, and raise its own error."""
        try:
            return self._inputs.call(self._results, arguments)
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
        traced, checks_indices = translate(self._graph, dict(zip(self._inputs.keys, values, strict=True)))
        variant = Variant(traced)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("a program:\n%s", explain(variant.describe(None, None, None, values)))
        self._variants = [(variant, checks_indices), *self._variants[: _MOST_VARIANTS - 1]]
        return self._finished(variant.run(None, None, None, values), checks_indices)

    def _finished(self, results: Sequence[Tensor], checks_indices: bool) -> list[Tensor]:
        if checks_indices:
            torch._assert_async(results[-1], "an index is out of range")
        return [x if turn is None else x.permute(turn) for x, turn in zip(results, self._turns, strict=False)]
