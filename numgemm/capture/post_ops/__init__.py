"""Traces a function of one value as a post-op. Each branch is taken both ways, and joins in a `select`."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.calls.chain import TracedPostOp
from numgemm.capture import Tracer, leaves, recording, surroundings
from numgemm.capture.dispatch import as_array
from numgemm.capture.post_ops.formulas import NOT_ELEMENTWISE, Writer
from numgemm.capture.post_ops.paths import Paths
from numgemm.capture.recorder import CONSTANT, DERIVED, Pool, Recorder, current
from numgemm.capture.symbols import Array, Number, holding, number
from numgemm.core.dtypes import FLOAT64
from numgemm.core.errors import Stale
from numgemm.core.tracing import tracing
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Source, Term, Values, ancestors
from numgemm.graph.traces import Result, Trace

_PROBES = (-2.3, -0.4, 0.7, 3.0, 137.1)
_NO_SOURCE = Source(2**62, 0)  # of a fused function's length, which no call can read
_MOST_FUNCTIONS, _MOST_VARIANTS = 1024, 16


class _Variant:
    """One trace. It holds while the function reads the same, but for the values of floats and arrays."""

    read: surroundings.Reader

    def __init__(self, recorder: Recorder, traced: TracedPostOp, is_lenient: bool) -> None:
        self.is_lenient, self._traced = is_lenient, traced
        self._numbers = [x._term if type(x) is Number else x for x in traced.constants]
        self._terms, self._guards = [*recorder.terms.made.values()], dict(recorder.terms.guards)
        self._steps, self._owners = [*recorder.host_steps], [*recorder.owners]
        self._constants = recorder.pool.constant
        self._arrays = [x for x in recorder.leaves if x.source != CONSTANT and not x.kinds[0].weak]  # type: ignore[union-attr]

    def post_op(self, values: Any) -> TracedPostOp:
        """It may raise `Stale`."""
        if not self._terms and not self._steps and not self._arrays:
            return self._traced
        pool = Pool(values, [], self._constants)
        for step in self._steps:
            step.run(pool)
        if any((leaves.describe("", pool[x.source][x.place], False)[0],) != x.kinds for x in self._arrays):
            raise Stale
        found = Values(functools.partial(pool.value_of, self._owners))
        found.check(self._terms, self._guards)
        numbers = [type(x.hint)(found[x]) if type(x) is Term else x for x in self._numbers]
        return TracedPostOp(self._traced.blank, self._traced.label, tuple(numbers))


_variants: dict[int, tuple[_Variant, ...]] = {}


def _key(function: Any) -> int:
    """New closures, methods and partial functions of the same code share their traces."""
    if (kind := type(function)) is types.FunctionType:
        return id(function.__code__)
    if kind is types.MethodType or isinstance(function, functools.partial):
        return _key(function.__func__ if kind is types.MethodType else function.func)
    if surroundings.is_fused(function):
        return _key(function.__wrapped__)
    return id(function if kind in (np.ufunc, types.BuiltinFunctionType) else kind)


def recall(function: Any) -> TracedPostOp | None:
    """What an earlier trace gives for the function as it is now. It runs none of the function's code."""
    for variant in _variants.get(_key(function), ()) if tracing.get() is None else ():
        if not variant.is_lenient and (values := variant.read(function, (), {})) is not None:
            with contextlib.suppress(
                Stale, TypeError
            ):  # An array's type may have become one that is refused.
                return variant.post_op(values)
    return None


def trace(function: Callable[[Any], Any]) -> TracedPostOp:
    """Inside a fused function, its constants may be that function's symbols."""
    try:
        if tracing.get() is not None:
            return _explore(surroundings.followed(function))
        return recall(function) or _trace_anew(function)
    except Exception as error:
        name = getattr(function, "__qualname__", repr(function))
        is_refusal, cause = str(error).partition(" cannot be fused")[1:]
        raise TypeError(
            f"post_ops: the function {name} cannot be fused"
            f"{cause if is_refusal else f' ({type(error).__name__}: {error})'}. It must map one float to one "
            f"float, using arithmetic, branches, math.* and NumPy's functions"
        ) from error


def _trace_anew(function: Any) -> TracedPostOp:
    """A post-op may change state, or read what cannot be followed. It is then traced at each call."""
    earlier = _variants.get(key := _key(function), ())
    if any(x.is_lenient and x.read(function, (), {}) is not None for x in earlier):
        return _record(function, is_lenient=True, probes=()).post_op(())
    try:
        variant = _record(function, False, _PROBES)
        traced = variant.post_op(variant.read(function, (), {}))
    except Exception as error:
        if "random numbers" in str(error) or surroundings.is_fused(function):
            raise
        traced = (variant := _record(function, True, _PROBES)).post_op(())
    if len(_variants) >= _MOST_FUNCTIONS:
        _variants.clear()
    _variants[key] = (variant, *earlier)[:_MOST_VARIANTS]
    return traced


def _record(function: Any, is_lenient: bool, probes: tuple[float, ...]) -> _Variant:
    def explore(shadow: Any) -> _Variant:
        variant = _Variant(current(), _explore(shadow), is_lenient)
        for probe in () if surroundings.is_fused(function) else probes:
            _confirm(shadow, probe)
        return variant

    with recording(Recorder("it", keeps_scalars_in_memory=False)):
        variant, reader = surroundings.run(function, (), {}, Tracer(), explore, is_lenient)
    variant.read = reader
    return variant


def _explore(function: Any) -> TracedPostOp:
    """A fused function is written for arrays, so it gets one. Any other gets a Python float."""
    recorder = current()
    first_node, first_term = len(recorder.nodes), len(recorder.terms.made)
    shape = (Term(recorder.terms, None, (), 2**20, _NO_SOURCE),) * surroundings.is_fused(function)
    writer = Writer(node := recorder.append(Node("argument", FLOAT64, shape)))

    def run() -> int:
        argument = holding(node, FLOAT64)
        argument._weak = None if shape else float
        if not isinstance(result := function(argument), Array | int | float | np.generic | np.ndarray):
            recorder.refuse(f"it returns a {result.__class__.__name__}, which is no real number")
        array = as_array(float(result) if type(result) is int else result)
        return writer.cast(writer.step_of(array), FLOAT64)

    outer = recorder.paths, recorder.is_inside, recorder.line, recorder.written
    recorder.paths, recorder.is_inside = Paths(writer), False
    try:
        steps = writer.finish(recorder.paths.explore(run))
    finally:
        recorder.paths, recorder.is_inside, recorder.line, recorder.written = outer
    written = [x.target.root for x in recorder.nodes[first_node:] if x.target is not None]
    if any(x.op == "input" or x.position < first_node for x in written):
        recorder.refuse("it writes to an array that it did not make")
    for length in shape:  # Shapes may have been checked against it, but no value may depend on it.
        if length in ancestors([*recorder.terms.guards, *writer.numbers.values()]):
            recorder.refuse(NOT_ELEMENTWISE)
        made = [*recorder.terms.made.items()][first_term:]
        gone = {length, *[recorder.terms.made.pop(key) for key, x in made if length in ancestors([x])]}
        recorder.checks = [x for x in recorder.checks if x not in gone]
    return TracedPostOp.of(steps, [number(x) for step, x in writer.numbers.items() if step < len(steps)])


def _confirm(function: Any, probe: float) -> None:
    """A real float exposes what no symbol can notice: changing state, or a test of type in foreign code."""
    results = []
    for argument in (leaves.symbol_for(probe, "a probe", DERIVED), probe):
        with contextlib.suppress(Exception):  # There is then no value to compare.
            results.append(function(argument))
    symbols = [Result(x._node, FLOAT64) for x in results if isinstance(x, Array)]
    if symbols and any(x.op == "argument" for x in Trace(current(), symbols).nodes):
        raise ValueError("it keeps a value from one call for the next")
    try:
        traced, true = map(float, results)
    except (TypeError, ValueError, OverflowError):
        return
    if not math.isclose(true, traced, rel_tol=1e-6, abs_tol=1e-9) and (true == true or traced == traced):
        raise ValueError(
            f"at {probe} it gives {true}, but gave {traced} when traced: it depends on changing state, "
            f"or on its argument's type or identity"
        )
