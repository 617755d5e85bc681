"""Runs a script from its tables. This is the last step of every warm call, so it is kept short."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numgemm.core.dtypes import UINT8, DType
from numgemm.core.strides import Shape
from numgemm.gpu.cuda import tables
from numgemm.gpu.cuda.player import MISALIGNED, Condition, player
from numgemm.gpu.cuda.program_graphs import ProgramGraph
from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.replay import ARRANGEMENTS_KEPT, Launches, Remainders, as_bytes

_MOST_IN_A_TABLE = 2048  # commands. Ctrl-C is seen between tables
# A graph takes as long to build as a few runs take, and gains little where the commands are few.
_LEAST_IN_A_GRAPH, _RUNS_BEFORE_A_GRAPH = 12, 2
_STREAMS_KEPT = 8

# Runs a table on `(arrays, numbers, stream, arena, 0)`, and gives the player's status. The last stands for
# no graph, so that a short table needs no Python around the player.
Play = Callable[[list[Any], bytes, int, int, int], int]


class _Stream:
    """What a long table keeps for one stream."""

    def __init__(self, handle: int) -> None:
        self.runs, self.patching = 0, threading.Lock()
        self.graph: ProgramGraph | None = None


# What some tables keep for a stream. They differ only in sizes, and so share its graph.
Streams = Callable[[int], _Stream]


def new_streams() -> Streams:
    return functools.lru_cache(_STREAMS_KEPT)(_Stream)


def _playing(
    gpu: driver.Device, table: bytes, commands: int, is_whole: bool, shared: Streams | None = None
) -> Play:
    directly = functools.partial(player(), table)
    if commands < _LEAST_IN_A_GRAPH:
        return directly
    streams = shared or new_streams()

    def play(arrays: list[Any], numbers: bytes, stream: int, arena: int, no_graph: int) -> int:
        with (own := streams(stream)).patching:
            if own.graph is None and own.runs >= _RUNS_BEFORE_A_GRAPH and not driver.capture_of(stream):
                own.graph = ProgramGraph(gpu, table, is_whole)
            status = directly(arrays, numbers, stream, arena, own.graph.address if own.graph else no_graph)
            own.runs += not status
            return status

    return play


def only_table(gpu: driver.Device, launches: Launches) -> list[int] | None:
    """The words for aligned arrays, unless they need several tables."""
    arrangement = launches.arranged(launches.aligned)
    if arrangement.length > _MOST_IN_A_TABLE:
        return None
    conditions = [*map(Condition, launches.watched, launches.aligned)]
    return tables.write_table(gpu, arrangement.arena_bytes, conditions, arrangement.commands())


# The size of an arena, and a way to go through the tables that use it.
_Written = tuple[int, Callable[[], Iterable[Play]]]


def _write(gpu: driver.Device, launches: Launches, remainders: Remainders) -> _Written:
    arrangement = launches.arranged(remainders)

    def each_table() -> Iterator[Play]:
        conditions, commands = [*map(Condition, launches.watched, remainders)], arrangement.commands()
        while some := [*itertools.islice(commands, _MOST_IN_A_TABLE)]:
            table = as_bytes(tables.write_table(gpu, arrangement.arena_bytes, conditions, some))
            yield _playing(gpu, table, len(some), len(some) == arrangement.length)

    return arrangement.arena_bytes, each_table if arrangement.is_vast else [*each_table()].__iter__


class Launcher:
    """`allocate` serves the current stream. With a `table`, it plans only for other alignments."""

    __slots__ = ("_allocate", "_gpu", "_others", "_plan", "_usual")

    def __init__(
        self,
        gpu: driver.Device,
        allocate: Callable[[Shape, DType], tuple[int, Any]],
        plan: Callable[[], Launches],
        table: bytes | None = None,
        streams: Streams | None = None,
    ) -> None:
        self._gpu, self._allocate, self._plan = gpu, allocate, plan
        self._usual: _Written | None = None
        self._others: tuple[Launches, Callable[[Remainders], _Written]] | None = None
        if table is not None:
            header = tables.read_header(table)
            self._usual = header.arena_bytes, [_playing(gpu, table, header.commands, True, streams)].__iter__

    def play(self, stream: int, arrays: list[Any], numbers: bytes, written: _Written | None = None) -> None:
        size, each_table = written or self._usual or self._write_usual()
        arena, owner = self._allocate((size,), UINT8) if size else (0, None)
        for table in each_table():
            if status := table(arrays, numbers, stream, arena, 0):
                if status != MISALIGNED:
                    driver.check(status, "a launch")
                del owner
                return self.play(stream, arrays, numbers, self._realigned(arrays))

    def _write_usual(self) -> _Written:
        launches = self._plan()
        self._usual = _write(self._gpu, launches, launches.aligned)
        return self._usual

    def _realigned(self, arrays: list[Any]) -> _Written:
        if self._others is None:
            write = functools.partial(_write, self._gpu, launches := self._plan())
            self._others = launches, functools.lru_cache(ARRANGEMENTS_KEPT)(write)
        launches, written = self._others
        return written(launches.remainders(arrays))
