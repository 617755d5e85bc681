"""The CPU back end's door: what the host's sites call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import HALVES
from numgemm.core.problems import OUT, A, Attention, B, Elementwise, Launch, Problem, Product, Rows, Selection
from numgemm.core.strides import Strides
from numgemm.cpu.machine import isa, tuning
from numgemm.cpu.planning import attention, elementwise, panels, products, selections, sweeps
from numgemm.cpu.planning.panels import Panels
from numgemm.cpu.runtime import threads

unpack, take = panels.unpack, panels.take


def prepare(problem: Problem, limit: threads.ThreadLimit = None) -> Launch:
    if isinstance(problem, Elementwise):
        return elementwise.prepare(isa.current(), tuning.current(), problem, limit)
    if isinstance(problem, Rows):
        return sweeps.prepare(isa.current(), tuning.current(), problem, limit)
    if isinstance(problem, Selection):
        return selections.prepare(isa.current(), tuning.current(), problem, limit)
    if isinstance(problem, Attention):
        return attention.prepare(isa.current(), tuning.current(), problem, limit)
    assert isinstance(problem, Product)
    return products.prepare(isa.current(), tuning.current(), problem, limit)


def pack(b: HostArray, group_size: int | None, limit: threads.ThreadLimit = None) -> tuple[HostArray, Panels]:
    return panels.pack(isa.current(), b, group_size, limit)


def prepare_all(problem: Problem) -> None:
    if not isinstance(problem, Product):
        prepare(problem)
        if isinstance(problem, Elementwise):
            elementwise.box_pieces(isa.current(), problem.dtypes)
            elementwise.strided_task(isa.current(), problem.formula)
        return
    threads.compile_teams()
    products.planner_for(isa.current(), tuning.current(), problem).compile_direct()
    for example in _examples(problem):
        products.prepare(isa.current(), tuning.current(), example, None, any_size=True)


def _examples(problem: Product) -> Iterator[Product]:
    """Products of the same types and formulas that take every route, from every layout."""
    a, b = problem.dtypes[A], problem.dtypes[B]
    may_be_symmetric = a == b and len(problem.dtypes) == B + 1
    for m, n, k in (
        (2, 2, 2),
        (1, 1, 256),
        (2, 256, 256),
        (256, 2, 256),
        (32, 256, 256),
        (64, 256, 256),
        (256, 256, 16),
        (256, 256, 256),
    ):
        packed = panels.choose_layout(
            isa.current(), (k, n), b, problem.group_size if problem.group_sum else None
        )[0]
        for a_order, b_order, layout in itertools.product((1, -1), (1, -1), (None, packed)):
            # No column of the result is next to another, so it needs the epilogue.
            strides: list[Strides] = [(2**20, 2**10)] * len(problem.dtypes)
            strides[A], strides[B] = (2**20, a.itemsize)[::a_order], (2**20, b.itemsize)[::b_order]
            sizes = problem._replace(batch=(), m=m, n=n, k=k, strides=tuple(strides))
            yield sizes._replace(b_layout=layout, symmetric=may_be_symmetric and m == n and not layout)
            if problem.dtypes[OUT] in HALVES:  # whose kernels may round for themselves
                strides[OUT] = (2**20, 2)
                yield sizes._replace(b_layout=layout, strides=tuple(strides))
