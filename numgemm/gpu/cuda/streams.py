"""Orders a call's work with the other streams that use its arrays.

A call runs on one stream, its first operand's. An array's `owner` says whether another stream has a
claim on it, so every launch can be ordered here, whichever way the call reached it.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from numgemm.core.arrays import DeviceArray
from numgemm.core.script import Replay
from numgemm.gpu.cuda import graphs
from numgemm.gpu.cuda.toolchain import driver

# `__cuda_array_interface__` calls the default stream 1, where the libraries say 0. Stream 2 is a
# different one in each thread.
DEFAULT, PER_THREAD = 1, 2


class Bound(NamedTuple):
    """The owner of an array that names its stream. With None, it needs no ordering."""

    array: Any
    stream: int | None
    stream_owner: Any = None


class Kept:
    """The owner of constants that outlive the call that made them, and that any stream may then read."""

    def __init__(self, gpu: driver.Device, owner: Any, stream: int) -> None:
        self._gpu, self._owner, self._is_guarded = gpu, owner, False
        self._written = None if graphs.recording(gpu, stream) else driver.Event(gpu, stream)
        self.readers = {stream} - {PER_THREAD}  # streams that need no more ordering

    def admit(self, stream: int) -> None:
        if self._written is not None and driver.capture_of(stream):
            self._written.wait()  # a graph cannot wait for work outside it
        elif self._written is not None:
            self._written.hold_up(stream)
        if not self._is_guarded:
            # A library's pool would hand the memory out again at once, on the stream that allocated it.
            guard = driver.Memory(self._gpu, 1)
            weakref.finalize(self, _release_after, guard, self._owner).atexit = False
            self._is_guarded = True
        self.readers |= {stream} - {PER_THREAD}


def _release_after(guard: driver.Memory, owner: Any) -> None:
    """Freeing `guard` waits for every stream. Unlike a synchronisation, it ruins no capture."""
    guard.release()


def _stream_of(owner: Any, index: int) -> int | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if type(owner) is Bound:
        return owner.stream
    if torch is not None and isinstance(owner, torch.Tensor):
        return torch._C._cuda_getCurrentRawStream(index)
    if cupy is not None and isinstance(owner, cupy.ndarray):
        return cupy.cuda.get_current_stream(index).ptr
    return None


@contextlib.contextmanager
def borrowed(gpu: driver.Device, stream: int, arrays: Iterable[DeviceArray]) -> Iterator[None]:
    """Work on `stream` in the block follows what the arrays' own streams hold, and precedes what they get."""
    others = set()
    for array in arrays:
        if type(array.owner) is Kept:
            if stream not in array.owner.readers:
                array.owner.admit(stream)
        elif (other := _stream_of(array.owner, gpu.index)) is not None:
            if (other or DEFAULT) != (stream or DEFAULT):
                others.add(other)
    # A graph cannot be ordered with work outside it: that is for whoever replays it.
    others = {other for other in others if driver.capture_of(other) == driver.capture_of(stream)}
    for other in others:
        driver.Event(gpu, other).hold_up(stream)
    try:
        yield
    finally:
        for other in others:
            driver.Event(gpu, stream).hold_up(other)


def ordered(
    play: Callable[[int, list[Any], bytes], None],
    gpu: driver.Device,
    current_stream: Callable[[], int],
    native: frozenset[type],
) -> Replay:
    """`play` is given the stream. Arrays whose owners are of the `native` types are always on that one."""

    def replay(arrays: list[Any], numbers: bytes) -> None:
        stream, has_constants = current_stream(), False
        for array in arrays:
            if (kind := type(owner := array.owner)) in native:
                continue
            if kind is Kept and stream in owner.readers:
                has_constants = True
            elif kind is not Bound or owner.stream not in (None, stream):
                return with_others(stream, arrays, numbers)
        if has_constants and stream and driver.capture_of(stream):
            return with_others(stream, arrays, numbers)
        play(stream, arrays, numbers)

    def with_others(stream: int, arrays: list[Any], numbers: bytes) -> None:
        if (graph := graphs.recording(gpu, stream)) and graph.holds_constants:
            graph.owners.extend(_constants(arrays, native))
        with borrowed(gpu, stream, arrays):
            play(stream, arrays, numbers)

    return replay


def _constants(arrays: list[Any], native: frozenset[type]) -> Iterator[Any]:
    """The memory that the capturing library's pool knows nothing of, and a layer's bias beside it."""
    parameter = getattr(sys.modules.get("torch.nn"), "Parameter", None)
    for array in arrays:
        if type(array.owner) is parameter:
            yield array.owner.untyped_storage()  # since `Module.to` gives a parameter another
        elif type(array.owner) not in native:
            yield array.owner
