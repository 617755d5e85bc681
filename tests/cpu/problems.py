"""The problem that a call becomes, without running it."""

from numgemm.core.problems import OUT
from numgemm.cpu import backend
from numgemm.cpu.machine import isa
from numgemm.cpu.planning import products
from numgemm.ops import matmul


def problem_for(a, b, **terms):
    return matmul.gather(None, a, b, **terms).program().work[-1].problem


def launch_for(a, b):
    return backend.prepare(problem_for(a, b))


def passes_for(a, b, threads, **terms):
    problem = problem_for(a, b, **terms)
    if problem.b_layout:
        problem = problem.with_b_strides(problem.b_layout.strides)
    route = products.choose(isa.current(), problem)
    return products.plan(isa.current(), problem, *route, False).divide(threads)


def sharing(passes):
    """What the threads of a job share: "k", "b" or nothing."""
    slot = max(header.shared_slot for header, _, _ in passes)
    return None if slot < 0 else "k" if slot == OUT else "b"
