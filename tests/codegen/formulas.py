"""Runs operations by the names that formulas give them, through a back end's site."""

import numpy as np

from numgemm.calls.placement import site_named
from numgemm.core.formula import FormulaBuilder
from numgemm.core.problems import Elementwise
from numgemm.core.script import Binding, BoundProblem, Script
from numgemm.cpu.sites import NUMPY
from tests.operands import poisoned


def problem_for(terms, operands, dtype):
    """One kernel for many `terms`, of which a run-time number picks one.

    A term is an operation's name and how many operands it takes, or a function of the builder and the loads.
    """
    builder = FormulaBuilder()
    loads = [builder.add("load", x.dtype, detail=slot) for slot, x in enumerate(operands, 1)]
    steps = [t(builder, *loads) if callable(t) else builder.add(t[0], dtype, *loads[: t[1]]) for t in terms]
    result, index_type = steps[0], np.dtype("int32")
    for index, step in enumerate(steps[1:], 1):
        is_picked = builder.test(
            "eq", builder.add("number", index_type, detail=0), builder.constant(index, index_type)
        )
        result = builder.apply("select", is_picked, step, result)
    dtypes, strides = (
        (dtype, *(x.dtype for x in operands)),
        [(dtype.itemsize,), *(x.strides for x in operands)],
    )
    return Elementwise(operands[0].shape, dtypes, tuple(strides), builder.finish(result))


def results(backend, terms, *operands, dtype=None):
    """Each term's values. The operands are contiguous vectors of one length."""
    site, dtype = site_named(backend.device, NUMPY), np.dtype(dtype or operands[0].dtype)
    bindings = [Binding(slot, 0) for slot in range(len(operands) + 1)]
    launch = site.compile(
        Script([BoundProblem(problem_for(terms, operands, dtype), bindings, slice(0, 8))], 0)
    )
    inputs = [site.upload(x) for x in operands]
    for index in range(len(terms)):
        out = site.upload(poisoned(operands[0].shape, dtype.name))
        launch([out, *inputs], np.int32([index, 0]).tobytes())
        yield site.download(out)


def pairs(xs, ys):
    return [grid.ravel() for grid in np.meshgrid(xs, ys)]
