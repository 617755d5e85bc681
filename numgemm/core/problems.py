"""What a back end is asked to do. Problems are validated, hashable and hold no addresses or values.

A back end turns a problem into a `Launch`, which then runs any number of times. The arrays of a
launch are numbered by slot, and slot 0 is the result. No problem has an empty result, and an input
that overlaps the result does so element for element: it may be read just before that store.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from numgemm.core.dtypes import DType
from numgemm.core.formula import Formula
from numgemm.core.strides import Shape, Strides

OUT, A, B = 0, 1, 2

NUMBER_BYTES = 8

ONE_GROUP = 1 << 62  # a group size that covers any K


class Elementwise(NamedTuple):
    """`out = formula(arrays, numbers)` at each index of `shape`.

    The axes are already merged and sorted so that the last is the densest. There is at least one.

    With `maximum`, the formula gives a float32 whose sign bit is clear and `out`, which may have
    strides of 0, keeps the greatest of those and of what it held. They compare as unsigned
    integers, so that NaN wins.
    """

    shape: Shape
    dtypes: tuple[DType, ...]
    strides: tuple[Strides, ...]
    formula: Formula
    maximum: bool = False


class Product(NamedTuple):
    """`out = epilogue(sum over k of a * b)` for each index of `batch`.

    Each slot's strides cover `batch` and then two more axes: `(m, k)` for `a` and what `a_decode`
    loads, `(k, n)` for `b`, `(k // group_size, n)` for what `b_decode` loads, and `(m, n)` for the
    rest. An axis of size 1 has the stride 0. `k` may be 0.

    Elements are cast to `accumulator` before they are multiplied; integer sums wrap. A decode
    formula, which only float accumulators have, then maps each one (zero points and group scales).
    The epilogue's input is the sum, and its result has `out`'s type.

    With a `b_layout`, slot `B` holds what the site's `pack` made, and its strides mean nothing.
    `symmetric` promises that `b` is `a` transposed and that the epilogue loads no array.
    """

    batch: Shape
    m: int
    n: int
    k: int
    accumulator: DType
    dtypes: tuple[DType, ...]
    strides: tuple[Strides, ...]
    epilogue: Formula
    a_decode: Formula = ()
    b_decode: Formula = ()
    group_size: int = ONE_GROUP
    b_layout: Hashable = None
    symmetric: bool = False

    def with_b_strides(self, matrix: Strides) -> Product:
        """With the strides of a packed `b`, which the whole batch shares."""
        strides = list(self.strides)
        strides[B] = (0,) * len(self.batch) + matrix
        return self._replace(strides=tuple(strides))

    def transposed(self) -> Product:
        """`b.T @ a.T`, into `out.T`. No array changes its slot, so its a is in slot `B`."""
        strides = tuple((*s[:-2], s[-1], s[-2]) for s in self.strides)
        return self._replace(m=self.n, n=self.m, strides=strides)


Problem = Elementwise | Product


class Launch(Protocol):
    """A compiled problem. Threads may share it."""

    @property
    def implementation(self) -> str:
        """Names the device, the instruction set and the kernel."""

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        """Run it. Each number starts a slot of `NUMBER_BYTES`, in the type that the formula names."""
