"""Gathered rows that cannot be read in chunks are first copied into aligned ones, which end in zeros."""

from __future__ import annotations

import math

from numgemm.core.dtypes import FLOAT32, HALVES, NIBBLES
from numgemm.core.problems import A, B, Convolution, Indexed, Problem
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.packing import plain_strides
from numgemm.gpu.common.repack import COPYING_THREADS, Lines
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.tiles import picks, windows

_LEAST_TERMS = 2**21  # of all the windows, which repay two more launches
_LEAST_PICKED_PRODUCTS = 2**23
_MOST_BYTES = 2**28


def may_pad(problem: Convolution | Indexed, limits: DeviceLimits) -> bool:
    """It asks only about the types and the groups."""
    product, (a, b) = problem.product, problem.product.dtypes[A : B + 1]
    if not limits.is_gpu or limits.threads < COPYING_THREADS or product.a_decode or product.b_decode:
        return False
    if isinstance(problem, Indexed):  # The kernel of quantised weights makes a copy of its own.
        return a.itemsize == b.itemsize <= 2 and not (product.group_sum or NIBBLES & {a, b})
    is_plain = not problem.is_filled and problem.slides[0].windows == 1
    return is_plain and a == b and (a in HALVES or a == FLOAT32)


def for_families(problem: Problem, limits: DeviceLimits | None = None) -> tuple[Problem, dict[int, Lines]]:
    """The problem as families take it, and the copies that it reads, by slots. Those need `limits`."""
    copies: dict[int, Lines] = {}
    if isinstance(problem, Convolution):
        if limits and may_pad(problem, limits):
            problem, copies = _with_more_channels(problem)
        return windows.as_product(problem), copies
    if isinstance(problem, Indexed):
        if limits and may_pad(problem, limits):
            problem, copies = _with_longer_rows(problem)
        return picks.as_product(problem, is_padded=bool(copies)), copies
    return problem, copies


def _with_longer_rows(problem: Indexed) -> tuple[Indexed, dict[int, Lines]]:
    """A row that picks several matrices is copied once."""
    product = problem.product
    (*steps, k_stride), sizes = product.strides[A], (*product.batch, product.m)
    is_large = product.n > windows.NARROW and math.prod(product.shape) * product.k >= _LEAST_PICKED_PRODUCTS
    if picks.grain(product) % VECTOR_BYTES == 0 or not is_large:
        return problem, {}
    axis = max([index for index, step in enumerate(steps) if step], default=0)
    lines = sizes[axis] if steps[axis] else 1
    a = Lines(product.dtypes[A], sizes[:axis], lines, product.k, tuple(steps[:axis]), steps[axis], k_stride)
    if a.copy_bytes > _MOST_BYTES:
        return problem, {}
    copy = a.copied()
    own = (*copy.batch_strides, copy.line_stride, *steps[axis + 1 :], copy.k_stride)
    strides = (*product.strides[:A], own, *product.strides[B:])
    return problem._replace(product=product._replace(strides=strides)), {A: a}


def _with_more_channels(problem: Convolution) -> tuple[Convolution, dict[int, Lines]]:
    """Both factors get the zeros."""
    product, (groups, *outer, last), channels = (
        plain_strides(problem.product),
        problem.slides,
        problem.channels,
    )
    (*b_batch, k_stride, n_stride), dtype = product.strides[B], product.dtypes[A]
    terms = math.prod(product.batch) * product.m * product.k
    if windows.gathering(problem).grain % VECTOR_BYTES == 0 or any(b_batch) or terms < _LEAST_TERMS:
        return problem, {}
    sizes, steps, taps = (
        tuple([x.size for x in outer]),
        tuple([x.stride for x in outer]),
        product.k // channels,
    )
    a = Lines(dtype, sizes, last.size, channels, steps, last.stride, problem.channel_stride)
    b = Lines(dtype, (product.n,), taps, channels, (n_stride,), channels * k_stride, k_stride)
    # Tensor cores gain far more from chunks than the portable kernel does.
    most = 2 * channels if dtype in HALVES else channels + channels // 4
    if a.padded_k > most or not 0 < a.copy_bytes <= _MOST_BYTES - b.copy_bytes or taps == 1:
        return problem, {}
    image, weights = a.copied(), b.copied()
    strides = *image.batch_strides, image.line_stride
    slides = groups, *[x._replace(stride=step) for x, step in zip((*outer, last), strides, strict=True)]
    own = (
        *product.strides[:B],
        (*b_batch, dtype.itemsize, *weights.batch_strides),
        *product.strides[B + 1 :],
    )
    product = product._replace(k=taps * a.padded_k, strides=own, b_layout=None)
    return Convolution(product, slides, a.padded_k, dtype.itemsize, False), {A: a, B: b}
