"""Records a segment's graph as the trace that `fuse` would build."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from numgemm import capture
from numgemm.capture import leaves
from numgemm.capture.dispatch import call
from numgemm.capture.recorder import READ, Recorder, Unsupported
from numgemm.capture.symbols import number, term_of
from numgemm.core.dtypes import BFLOAT16, DType
from numgemm.core.strides import Shape
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar, Source
from numgemm.graph.views import Sizes
from numgemm.torch.backend import sizes
from numgemm.torch.backend.inputs import Packed, packed_in
from numgemm.torch.backend.narrowing import BIAS, narrowing_of
from numgemm.torch.backend.rules import TYPES, Wanted, rule_for
from numgemm.torch.backend.values import Reshape, as_type, require_same, resized, resolved


class Refusal(Exception):
    """`reasons` has one for each node that PyTorch must run after all."""

    def __init__(self, reasons: dict[fx.Node, Exception]) -> None:
        self.reasons = reasons


def order_of(x: Tensor) -> list[int]:
    """Its axes, from the one with the longest stride."""
    shape, strides = ([*map(sizes.hint_of, each)] for each in (x.shape, x.stride()))
    return sorted(range(x.dim()), key=lambda axis: (-strides[axis], shape[axis] == 1))


def _is_dense(x: Tensor) -> bool:
    count = 1
    for axis in reversed(order_of(x)):
        if (size := sizes.hint_of(x.shape[axis])) > 1 and sizes.hint_of(x.stride(axis)) != count:
            return False
        count *= max(size, 1)
    return sizes.hint_of(x.storage_offset()) == 0


class _Recorder(Recorder):
    """PyTorch knows which sizes are fixed, and which are equal. Each new program checks that they are."""

    declared: Sizes | None = None  # for the next input. Weights have none, and their sizes are fixed.

    def input(self, number: int, dtype: DType, shape: Shape, is_fixed: bool = False) -> Node:
        declared, self.declared = shape if self.declared is None else self.declared, None
        for axis, (size, wanted) in enumerate(zip(shape, declared, strict=True)):
            if not is_fixed:
                self.check(require_same, self.terms.source(Source(number, axis), size), wanted)
        return self.append(Node("input", dtype, tuple(declared), (), number))


class Translated(NamedTuple):
    traced: capture.Traced
    checks_indices: bool  # Its last result then says whether all were in range.


def translate(graph: fx.Graph, given: dict[fx.Node | Packed, Any]) -> Translated:
    """`given` has a call's values, in the order of the trace's leaves, with the sizes first."""
    while True:
        with capture.recording(recorder := _Recorder("a graph of PyTorch's", False)):
            results = (translation := _Translation(recorder, graph)).run(given)
            traced = capture.finished(recorder, results, None)
        if not recorder.must_start_again:
            return Translated(traced, bool(translation.conditions))


class _Translation:
    def __init__(self, recorder: _Recorder, graph: fx.Graph) -> None:
        self._recorder, self._graph = recorder, graph
        self._symbols: dict[Any, Scalar] = {}
        self._terms: dict[Any, Scalar] = {}  # by PyTorch's expressions
        self._values: dict[fx.Node | Packed, Any] = {}
        inputs = [x.meta["val"] for x in graph.find_nodes(op="placeholder")]
        self._device = next(x.device for x in inputs if isinstance(x, Tensor) and x.dim())
        self._reasons: dict[fx.Node, Exception] = {}
        self._narrow, self._unbiased = narrowing_of(graph)
        self.conditions: list[Any] = []

    def _size(self, size: int | torch.SymInt) -> Any:
        if (expression := sizes.expression_of(size)) not in self._terms:
            self._terms[expression] = sizes.evaluator(expression, [*self._symbols])([*self._symbols.values()])
        return number(self._terms[expression])

    def _wanted(self, node: fx.Node) -> Wanted:
        x = value if isinstance(value := node.meta["val"], Tensor) else value[0]
        dtype = BFLOAT16 if node in self._narrow else TYPES[x.dtype]
        conditions = self.conditions if self._device.type == "cuda" else None
        return Wanted(tuple(map(self._size, x.shape)), dtype, order_of(x), conditions)

    def run(self, given: dict[fx.Node | Packed, Any]) -> tuple[Any, ...]:
        recorder, symbols = self._recorder, {x: name for name, x in sizes.symbols_in(self._graph).items()}
        recorder.is_inside = True  # No operation has a recipe, since NumPy runs nothing on the host.
        for key, value in given.items():
            if isinstance(key, fx.Node) and np.ndim(value):
                recorder.declared = tuple([term_of(self._size(size)) for size in key.meta["val"].shape])
            self._values[key] = leaves.symbol_for(value, getattr(key, "name", "weight"), READ, True)
            if key in symbols:
                self._symbols[symbols[key]] = term_of(self._values[key])  # type: ignore[index]
        for place, node in enumerate(self._graph.nodes):
            if node.op == "call_function":
                recorder.line = getattr(node.target, "__name__", node.name).partition(".")[0], place
                self._values[node] = self._value_of(node)
        results = [*map(self._result, self._graph.output_node().args[0])]  # type: ignore[arg-type]
        if self._reasons:
            raise Refusal(self._reasons)
        if self.conditions:
            results.append(functools.reduce(operator.and_, [x.all() for x in self.conditions]))
        return tuple(results)

    def _value_of(self, node: fx.Node) -> Any:
        """A node that fails gives zeros, so that one pass finds all such nodes."""
        value = node.meta["val"]
        if isinstance(value, int | torch.SymInt):
            return self._size(value)
        try:
            found = self._item(node) if node.target is operator.getitem else self._applied(node)
            return _conformed(found, self._wanted(node)) if isinstance(value, Tensor) else found
        except Exception as error:
            self._refuse(node, error)
            return call("zeros", *self._wanted(node)[:2]) if isinstance(value, Tensor) else ()

    def _refuse(self, node: fx.Node, error: Exception) -> None:
        self._reasons.setdefault(node.args[0] if node.target is operator.getitem else node, error)  # type: ignore[arg-type]

    def _item(self, node: fx.Node) -> Any:
        results, place = self._values[node.args[0]], node.args[1]  # type: ignore[index]
        if place >= len(results):  # type: ignore[operator]
            raise Unsupported(f"its result {place} is used")
        return results[place]

    def _applied(self, node: fx.Node) -> Any:
        rule = rule_for(node.target)
        assert rule is not None
        positional, named = _with_defaults(node)
        if node in self._unbiased:
            positional[BIAS] = None
        if packed := packed_in(node):
            positional[1:3] = [self._values[packed]]
        positional, named = fx.node.map_arg(
            (positional, named),
            lambda x: self._values[x] if rule.takes_reshapes else resolved(self._values[x]),
        )
        return rule.function(self._wanted(node), *positional, **named)

    def _result(self, node: fx.Node) -> Any:
        """With its axes in the order in which they must lie."""
        if not _is_dense(value := node.meta["val"]):
            self._refuse(node, Unsupported("its result has gaps"))
        if value.device != self._device:
            self._refuse(node, Unsupported(f"its result is on {value.device}"))
        return resolved(self._values[node]).transpose(order_of(value))


def _with_defaults(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    positional, named = [*node.args], {}
    parameters: Sequence[Any] = node.target._schema.arguments  # type: ignore[union-attr]
    for parameter in parameters[len(positional) :]:
        value = node.kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    return positional, named


def _conformed(x: Any, wanted: Wanted) -> Any:
    """With PyTorch's own terms for its sizes, so that equal sizes are one term."""
    return x if type(x) is Reshape else resized(as_type(x, wanted.dtype), wanted.shape)
