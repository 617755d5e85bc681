"""Runs a script on a GPU, as one launch after another."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numgemm.core.arrays import shifted
from numgemm.core.dtypes import UINT8
from numgemm.core.problems import Launch, Problem
from numgemm.core.script import Replay, Script
from numgemm.core.site import Site


def in_turn(site: Site, script: Script, prepare: Callable[[Problem], Launch]) -> Replay:
    prepare = functools.cache(prepare) if len(script.steps) > 8 else prepare
    steps = [(prepare(problem), bindings, span) for problem, bindings, span in script.steps]
    new_arena = site.allocator((script.arena_bytes,), UINT8) if script.arena_bytes else None

    def replay(arrays: list[Any], numbers: bytes) -> None:
        if new_arena:
            arrays = [*arrays, new_arena()]
        for launch, bindings, span in steps:
            launch(tuple([shifted(arrays[i], by) if by else arrays[i] for i, by in bindings]), numbers[span])

    return replay
