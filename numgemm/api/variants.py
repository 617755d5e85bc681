"""One trace of a fused function, and its repeated calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.api.complex_calls import ComplexCalls
from numgemm.api.lazy import any_is_lazy
from numgemm.api.repeats import Repeats
from numgemm.calls.call import Call, Held
from numgemm.calls.complex_views import is_complex
from numgemm.capture import Traced, gathering
from numgemm.capture.recorder import CONSTANT, Pool
from numgemm.core.arrays import Integers, picker
from numgemm.core.cache import MEMO_SIZE, imported
from numgemm.core.errors import OtherKinds
from numgemm.core.site import Site
from numgemm.lowering.scripts import write_script

_FEWEST_KEPT, _NODES_KEPT = 16, 2**15  # Each program that is kept takes memory for each node.


class Variant:
    """`run` takes `out`, `out_dtype`, `device` and what `read` gave. It may raise `Stale`."""

    __slots__ = ("_complex", "_constants", "_groups", "_pickers", "_repeat", "_site", "read", "run", "traced")

    def __init__(self, traced: Traced) -> None:
        self.traced, self.read, trace = traced, traced.read, traced.trace
        used = {x.detail for x in trace.nodes if x.op == "input"}
        leaves = [x for x in traced.leaves if x.kinds and (x.source != CONSTANT or x.first_input in used)]
        written = [x for x in leaves if x.first_input in trace.written]
        steering = [x for x in leaves if x.first_input in trace.steering]
        self._groups = written, [x for x in leaves if x not in written and x not in steering], steering
        counts = [sum(x.source == source for x in traced.leaves) for source in range(3)]
        places = [[sum(counts[: x.source]) + x.place for x in group] for group in self._groups]
        self._pickers = [*map(picker, places)]
        self._constants: list[Any] = traced.constants
        self._site: Site | None = None  # where those lie
        kept = min(max(_NODES_KEPT // (len(trace.nodes) + 1), _FEWEST_KEPT), MEMO_SIZE)
        self._repeat = Repeats(self._gather, size=kept).run
        is_direct = places[1] == [*range(counts[0])] and counts[0] == len(traced.leaves)
        self._complex = ComplexCalls(traced) or None
        self.run: Callable[..., Any] = self._run
        if is_direct and traced.returns is np.ndarray and not traced.host_steps and not self._complex:
            self.run = self._repeat

    def _arranged(self, out: Any, out_dtype: Any, device: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """As the walk needs them: what is written comes first, and the integers that steer come last."""
        if self.traced.host_steps:
            pool = Pool(values, [], self.traced.constants)  # type: ignore[arg-type]
            for step in self.traced.host_steps:
                step.run(pool)
            values += tuple(pool.derived)
        if (pairs := self._complex) is not None:
            out, out_dtype, values = pairs.out(out), pairs.out_dtype(out_dtype), tuple(pairs.values(values))
        if self._constants:
            values += tuple(self._constants)
        written, others, steering = self._pickers
        targets = (out, *written(values)) if self._groups[0] else out
        return targets, out_dtype, device, others(values), Integers(steering(values))

    def _run(self, out: Any, out_dtype: Any, device: Any, values: tuple[Any, ...]) -> Any:
        new, traced = self._repeat(*self._arranged(out, out_dtype, device, values)), self.traced
        if self._complex is not None:
            new = self._complex.results(new, out)
        if traced.returns is np.ndarray:
            return new if out is None else out
        if out is None:
            return traced.build(new)
        if not any([x is None for x in out]):
            return out
        rest = iter(new)
        return traced.build([next(rest) if x is None else x for x in out])

    def _gather(
        self,
        targets: Any,
        out_dtype: Any,
        device: Any,
        values: tuple[Any, ...],
        integers: tuple[int, ...] = (),
    ) -> Any:
        changing, read, steering = self._groups
        out, *changed = targets if changing else (targets,)
        written = [*zip(changing, changed, strict=True)]
        others = [*zip(read + steering, values + integers, strict=True)]
        if any([is_complex(x) for _, x in written + others]):
            raise OtherKinds
        if any_is_lazy([x for _, x in written + others]):
            others = [
                (leaf, self.traced.constants[leaf.place] if leaf.source == CONSTANT else x)
                for leaf, x in others
            ]
            lazy = imported("numgemm.dask.fused").call(self.traced, out, out_dtype, device, written, others)
            return lazy[0] if self.traced.returns is np.ndarray else lazy
        call = Call(gathering.home_of(written + others), device)
        if any(leaf.source == CONSTANT for leaf, _ in others):
            constants = self._constants_at(call.site)
            others = [(leaf, constants[leaf.place] if leaf.source == CONSTANT else x) for leaf, x in others]
        call.wrap = None if self.traced.returns is np.ndarray else _together
        return gathering.gather(self.traced, out, out_dtype, call, written, others)

    def _constants_at(self, site: Site) -> list[Any]:
        """They stay where the last call ran. What a graph captures is that graph's alone."""
        if site is self._site:
            return self._constants
        constants = [Held(site, site.keep(site.upload(x))) for x in self.traced.constants]
        if not site.is_capturing():
            self._constants, self._site = constants, site
        return constants

    def describe(self, out: Any, out_dtype: Any, device: Any, values: tuple[Any, ...]) -> Any:
        """The call, which has been checked and has not run."""
        if not isinstance(call := self._gather(*self._arranged(out, out_dtype, device, values)), Call):
            raise TypeError("explain and prepare take no Dask arrays: pass a block of each")
        if callable(numbers := write_script(program := call.program())[1]):
            numbers(call.numbers + program.lengths)
        return call


def _together(*results: Any) -> tuple[Any, ...]:
    return results
