"""Copies both factors of a convolution whose pixels cannot be read in chunks, with more channels of zeros."""

from __future__ import annotations

import math

from numgemm.core.dtypes import FLOAT32, HALVES
from numgemm.core.problems import A, B, Convolution
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.packing import plain_strides
from numgemm.gpu.common.repack import COPYING_THREADS, Lines
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.tiles.windows import gathering

_LEAST_TERMS = 2**21  # of all the windows, which repay two more launches
_MOST_BYTES = 2**28


def may_pad(problem: Convolution, limits: DeviceLimits) -> bool:
    """It asks only about the types and the groups."""
    if not limits.is_gpu or limits.threads < COPYING_THREADS:
        return False
    product, dtype = problem.product, problem.product.dtypes[A]
    is_plain = (
        not (problem.is_filled or product.a_decode or product.b_decode) and problem.slides[0].windows == 1
    )
    return is_plain and dtype == product.dtypes[B] and (dtype in HALVES or dtype == FLOAT32)


def padded(problem: Convolution) -> tuple[Convolution, dict[int, Lines]]:
    """The problem on the copies, and what to copy by slots; or the same problem, if that would not pay."""
    product, (groups, *outer, last), channels = (
        plain_strides(problem.product),
        problem.slides,
        problem.channels,
    )
    (*b_batch, k_stride, n_stride), dtype = product.strides[B], product.dtypes[A]
    terms = math.prod(product.batch) * product.m * product.k
    if gathering(problem).grain % VECTOR_BYTES == 0 or any(b_batch) or terms < _LEAST_TERMS:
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
