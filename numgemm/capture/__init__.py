"""The tracer: it runs a user's function on symbols, and gives a graph and the conditions for reusing it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from traceback import walk_tb
from typing import Any, NamedTuple, NoReturn

import numpy as np

from numgemm.calls.complex_views import part_type
from numgemm.capture import (
    attention,
    flattening,
    host,
    leaves,
    library,
    methods,
    primitives,
    results,
    surroundings,
)
from numgemm.capture.compounds import Complex, is_complex
from numgemm.capture.dispatch import as_any, as_array, dispatch
from numgemm.capture.functions import complex_arrays
from numgemm.capture.recipes import items_in
from numgemm.capture.recorder import (
    READ,
    Leaf,
    Recorder,
    Unsupported,
    Value,
    current,
    is_users,
    users_line,
    working,
)
from numgemm.capture.symbols import Block, Symbol, fresh, write
from numgemm.core.dtypes import parse_result
from numgemm.core.tracing import tracing
from numgemm.graph.nodes import Line
from numgemm.graph.traces import Trace
from numgemm.ops.contraction import gather_einsum

methods.install()


class Traced(NamedTuple):
    trace: Trace
    read: surroundings.Reader
    leaves: tuple[Leaf, ...]
    host_steps: tuple[host.Step, ...]
    constants: list[Any]
    build: results.Builder
    returns: type | None  # np.ndarray, or the type of a flat tuple of them
    ordered_inputs: dict[int, Line | None]


class Tracer:
    """What `surroundings` asks."""

    is_leaf = staticmethod(leaves.is_leaf)
    library = staticmethod(library.replacement)

    def leaf(self, value: Any, name: str, is_argument: bool) -> Any:
        if type(value) in leaves.SEQUENCES:
            return host.numbers_symbol(value, name, READ)
        try:
            return host.symbol_for(value, name, READ, is_argument)
        except TypeError as error:
            current().refuse(str(error))

    def is_symbol(self, value: Any) -> bool:
        return issubclass(type(value), Symbol)

    def refuse(self, reason: str) -> NoReturn:
        current().refuse(reason)

    def class_check(self, cls: type) -> Callable[[], None]:
        return functools.partial(leaves.refuse_if_disguised, cls, users_line())


def _misuse_of_symbol(error: Exception) -> str | None:
    """Python raises these itself. They become refusals only once the function has failed to catch them."""
    if isinstance(error, AttributeError) and type(error.obj) in (Block, Complex):
        return f"it uses .{error.name}, but every array in it behaves as NumPy's, which has no such attribute"
    if isinstance(error, TypeError) and re.match("'(Block|Number)' object is not callable", str(error)):
        return "it calls an array or a number: whatever converts to an array behaves as NumPy's in it"
    if isinstance(error, TypeError) and str(error).endswith("(type Number)"):
        return f"Python needs a real number from {str(error).split()[0]}: call that method by its name"
    if isinstance(error, TypeError) and str(error).startswith("called match pattern must be a"):
        return "it matches against a class that cannot be followed: use isinstance"
    return None


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    token = tracing.set(recorder)
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        if recorder.refusal is None and isinstance(error, Unsupported):
            recorder.refuse(str(error))
        if recorder.refusal is None and (reason := _misuse_of_symbol(error)):
            frames = [(frame, line) for frame, line in walk_tb(error.__traceback__) if is_users(frame)]
            recorder.refuse(reason, (frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None)
        raise recorder.refusal or error  # noqa: B904
    finally:
        tracing.reset(token)
        recorder.pool.read.clear()  # The recorder's cycles must not keep the caller's arrays.
        recorder.pool.derived.clear()


def trace(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Traced:
    name = getattr(function, "__qualname__", getattr(function, "__name__", repr(function)))
    keeps_scalars_in_memory = False
    while True:
        with recording(recorder := Recorder(name, keeps_scalars_in_memory)):
            traced = finished(recorder, *surroundings.run(function, arguments, keywords, Tracer()))
        if recorder.refusal is not None:
            raise recorder.refusal
        # An array with no axes is read as a number, unless a write may reach it.
        keeps_scalars_in_memory |= (may_change := recorder.writes_outside and recorder.has_loose_scalars)
        if not may_change and not recorder.must_start_again:
            return traced


def finished(recorder: Recorder, returned: Any, reader: Any) -> Traced:
    """A caller that finds each call's leaves itself gives no reader."""
    build = results.taken_apart(returned, found := list[Any]())
    listed = [*map(results.result_of, found)]
    attention.rewrite(recorder)
    flattening.rewrite(recorder, [x.node for x in listed])
    trace = Trace(recorder, listed)
    if any(x.op == "argument" for x in trace.nodes):
        recorder.refuse("it keeps a value from inside a post-op's function")
    is_flat = (
        isinstance(returned, tuple)
        and not results.is_value(returned)
        and all(map(results.is_value, returned))
    )
    returns = np.ndarray if results.is_value(returned) else type(returned) if is_flat and found else None
    steps, constants = tuple(recorder.host_steps), recorder.pool.constant
    return Traced(
        trace, reader, tuple(recorder.leaves), steps, constants, build, returns, recorder.ordered_inputs
    )


def for_each_result(out_dtype: Any, count: int) -> tuple[Any, ...]:
    if type(out_dtype) is not tuple:
        return (out_dtype,) * count
    if len(out_dtype) != count:
        raise ValueError(f"out_dtype has {len(out_dtype)} types, but there are {count} results")
    return out_dtype


def inline(
    function: Any, arguments: Sequence[Any], keywords: dict[str, Any], out: Any, out_dtype: Any
) -> Any:
    """A fused function that another one calls. Its results are new arrays here too."""
    returned = surroundings.followed(function)(*arguments, **keywords)
    build = results.taken_apart(returned, found := list[Any]())
    outs = for_each_result(out, len(found))

    def stored(x: Any, wanted: Any, target: Any) -> Any:
        if is_complex(x) and wanted is None and (target is None or type(target) is Complex):
            return +as_any(x)
        recorder, array = current(), as_array(x)
        dtype = array._dtype if wanted is None else parse_result("out_dtype", wanted)
        if target is not None and type(target) is not Block:
            raise Unsupported("it has out= name an array that was not made or read by the function")
        if wanted is None and target is None:
            return fresh(Value(array._value.term, dtype))
        dtype = dtype if target is None else target._dtype
        return fresh(Value(recorder.cast(recorder.store(array._value.term, dtype), working(dtype)), dtype))

    def deliver(x: Any, target: Any) -> Any:
        if len(x._shape) != len(target._shape) or not all(
            [ours == theirs for ours, theirs in zip(x.shape, target.shape, strict=True)]
        ):
            raise ValueError(f"out has the shape {target.shape}, but the result has {x.shape}")
        if type(x) is Complex:
            target[...] = x
        else:
            write(target, x._node)
        return target

    made = [
        dispatch("fuse", None, stored, each, {})
        for each in zip(found, for_each_result(out_dtype, len(found)), outs, strict=True)
    ]
    return build(
        [
            x if target is None else dispatch("fuse", None, deliver, (x, target), {})
            for x, target in zip(made, outs, strict=True)
        ]
    )


def primitive(gather: Any, arguments: Sequence[Any]) -> Any:
    """One of numgemm's functions, called by a function that is being traced."""
    asks_for_complex = (
        gather is gather_einsum and arguments[3] is not None and part_type(arguments[3]) is not None
    )
    if asks_for_complex or any(map(is_complex, items_in(arguments))):
        return dispatch("numgemm", None, complex_arrays.numgemms_own, (gather, *arguments), {})
    return dispatch("numgemm", None, lambda *given: primitives.call(gather, given), arguments, {})
