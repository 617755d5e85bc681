"""The problem that a call becomes, without running it."""

from numgemm import gathering, product
from numgemm.cpu import backend


def problem_for(a, b, **terms):
    _, request = gathering.gather(a, b, gathering.Terms(**terms), (), None, None)
    return product.reduce(request, None, None)[1]


def launch_for(a, b):
    return backend.prepare(problem_for(a, b))
