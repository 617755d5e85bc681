"""Joins a convolution's neighbouring groups of 16 or 32 channels, so that a step reads whole lines of `a`.

A joined group has 64 channels and 64 outputs, and a step is one tap. Each part of the step meets only its own
group's columns, so `b` is read as it is, and no group's infinity reaches another's sums.
"""

from __future__ import annotations

from numgemm.core.dtypes import HALVES
from numgemm.core.problems import A, Product
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.cuda.hopper.tiles import BOX
from numgemm.gpu.tiles import windows


def widths(problem: Product) -> tuple[int, ...]:
    """The widths of a convolution's groups at which several can be joined into one."""
    return (16, 32) if gathering_of(problem).has_groups and problem.dtypes[A] in HALVES else ()


def joined(problem: Product) -> Product:
    """The problem with its narrow groups joined into wider ones, or unchanged if they cannot be."""
    if problem.n not in widths(problem):
        return problem
    convolution, n = gathering_of(problem).origin, problem.n
    groups, *others = convolution.slides
    if convolution.channels != n or groups.windows % (count := BOX // int(n)):
        return problem
    if any(x[0] != n * x[-1] for slot, x in enumerate(problem.strides) if slot != A):
        return problem
    # `a` counts windows, of which each joined group has as many.
    strides = tuple([x if slot == A else (x[0] * count, *x[1:]) for slot, x in enumerate(problem.strides)])
    batch = (groups.windows // count, *problem.batch[1:])
    product = problem._replace(batch=batch, n=BOX, k=problem.k * count, strides=strides)
    slides = (groups._replace(windows=batch[0], size=batch[0], stride=groups.stride * count), *others)
    gathering = windows.gathering(convolution._replace(product=product, slides=slides, channels=BOX))
    return product._replace(gathering=gathering._replace(joined=int(n)))
