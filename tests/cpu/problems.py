"""The problem that a call becomes, without running it."""

from numgemm.core.problems import OUT
from numgemm.cpu import backend
from numgemm.cpu.machine import isa, tuning
from numgemm.cpu.planning import products
from numgemm.ops import matmul


def problem_for(a, b, **terms):
    return matmul.gather(None, a, b, **terms).program().work[-1].problem


def launch_for(a, b):
    return backend.prepare(problem_for(a, b))


def passes_for(a, b, threads, **terms):
    problem = problem_for(a, b, **terms)
    planner = products.planner_for(isa.current(), tuning.current(), problem)
    return planner.plan(problem, *planner.choose(problem)).divide(threads)


def sharing(passes):
    """What the threads of a job share: "k", "b" or nothing."""
    slot = max(each.header.shared_slot for each in passes)
    return None if slot < 0 else "k" if slot == OUT else "b"
