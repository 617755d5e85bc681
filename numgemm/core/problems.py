"""What a back end is asked to do. Problems are validated, hashable and hold no addresses or values.

A back end turns a problem into a launch, which then runs any number of times. The arrays of a
launch are numbered by slot, and slot 0 is the result. No problem has an empty result, and an input
that overlaps the result does so element for element: it may be read just before that store.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from numgemm.core.compact import Compact
from numgemm.core.decoding import PLAIN, Decoding
from numgemm.core.dtypes import DType
from numgemm.core.formula import Formula, Reduction
from numgemm.core.strides import Shape, Strides

OUT, A, B, A_SUMS = 0, 1, 2, 3

NUMBER_BYTES = 8

ONE_GROUP = 1 << 62  # a group size that covers any K


class Elementwise(NamedTuple):
    """`out = formula(arrays, numbers)` at each index of `shape`.

    The axes are already merged and sorted so that the last is the densest. There is at least one.
    """

    shape: Shape
    dtypes: tuple[DType, ...]
    strides: tuple[Strides, ...]
    formula: Formula


class Product(NamedTuple):
    """`out = epilogue(sum over k of a * b)` for each index of `batch`.

    Each slot's strides cover `batch` and then two more axes: `(m, k)` for `a` and what `a_decode`
    loads, `(k, n)` for `b`, `(k // group_size, n)` for what `b_decode` loads, and `(m, n)` for the
    rest. An axis of size 1 has the stride 0. `k` may be 0.

    Elements are cast to `accumulator` before they are multiplied; integer sums wrap. A `Decoding`,
    which only float accumulators have, then maps each one.
    The epilogue's input is the sum, and its result has `out`'s type.

    With a `group_sum`, the factors are integers and the accumulator is float32. Each group of K is summed in
    int32, and what that formula makes of the sum is added up. Its `load` reads arrays as `b_decode` does, and
    its `load_row` reads arrays over `(m, k // group_size)`. Slot `A_SUMS` is one of those, with the int32
    sums of `a`'s groups.

    With a `b_layout`, slot `B` holds what the site's `pack` made, and its strides mean nothing. A compact one
    holds its own scale and offset, which take the place of the float arrays that are loaded for them.
    In sums of integers, a 4-bit float counts as its number of halves.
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
    a_decode: Decoding = PLAIN
    b_decode: Decoding = PLAIN
    group_size: int = ONE_GROUP
    b_layout: Hashable = None
    symmetric: bool = False
    group_sum: Formula = ()
    gathering: Any = (
        None  # a back end's own note, on a product that it made of a `Convolution` or an `Indexed`
    )

    @property
    def shape(self) -> Shape:
        """Of the result."""
        return (*self.batch, self.m, self.n)

    def transposed(self) -> Product:
        """`b.T @ a.T`, into `out.T`. No array changes its slot, so its a is in slot `B`."""
        strides = tuple((*s[:-2], s[-1], s[-2]) for s in self.strides)
        return self._replace(m=self.n, n=self.m, strides=strides)


class Rows(NamedTuple):
    """A formula that may reduce over the last axis of `shape`, and may have several results.

    Its `write` steps name the results' slots, which come first. Every slot has a stride for each axis,
    and one that is read by `load_row` or gets a row's value has 0 for the last. The outer axes are merged
    and sorted. There is at least one, and none is empty, but a row may be.
    """

    shape: Shape
    dtypes: tuple[DType, ...]
    strides: tuple[Strides, ...]
    formula: Formula


QUERIES, KEYS, VALUES, MASK = 1, 2, 3, 4
SCALE, CAP, INVERSE_CAP, LEFT, RIGHT = range(5)  # attention's numbers


class AttentionForm(NamedTuple):
    """Which of its optional parts an attention has."""

    has_mask: bool = False
    has_sinks: bool = False
    is_capped: bool = False
    is_windowed: bool = False

    @property
    def sinks_slot(self) -> int:
        return MASK + self.has_mask

    @property
    def numbers(self) -> int:
        return 1 + (RIGHT if self.is_windowed else INVERSE_CAP if self.is_capped else SCALE)


class Attention(NamedTuple):
    """`out = softmax(scale * q @ k.T + mask) @ v` for each index of `batch` and each of the `heads`.

    The heads share their keys and values. Each slot's strides cover `batch`, the heads and two more axes:
    `(m, e)` for `out`, `(m, d)` for `q`, `(n, d)` for `k`, `(n, e)` for `v` and `(m, n)` for the mask, if
    there is one. An axis of size 1 has the stride 0. `n` and `d` may be 0, and no input overlaps `out`.

    Scores and sums are kept in the type `working`, as are the numbers but for the window's int64 sides. A cap
    turns each scaled score into `cap * tanh(score / cap)`, before the mask. A bool mask is true where a row
    may attend. Row i stands at `p = i + n - m`: with `causal` it sees keys up to p, and with a window those
    from `p - left` to `p + right`. A head's sink, in the last slot, is one more score, which has no value.

    A row that sees no key gives zeros. Keys and values that a bool mask hides from every row may hold
    anything, and so may those that the window does.
    """

    batch: Shape
    heads: int
    m: int
    n: int
    d: int
    e: int
    working: DType
    dtypes: tuple[DType, ...]
    strides: tuple[Strides, ...]
    causal: bool
    form: AttentionForm

    @property
    def mask_type(self) -> DType | None:
        return self.dtypes[MASK] if self.form.has_mask else None


class Selection(NamedTuple):
    """The `kept` best of each row of a product's result, best first, which is never stored.

    Ties go to the lower column, and NaN comes last. The product describes every slot but the last. The
    values, of its result's type, go to slot `OUT`, and their int64 columns to the last slot. Both are
    C-ordered `(*batch, m, kept)`, whatever the product's strides say of `OUT`, and overlap no input.
    """

    product: Product
    kept: int
    largest: bool


class Slide(NamedTuple):
    """How so many `windows` move along an axis of `size` elements, which lie `stride` bytes apart.

    Tap t of window w is element `w * step + t * dilation - before`, or padding if there is none.
    """

    windows: Any
    size: Any
    stride: Any
    taps: Any = 1
    step: Any = 1
    dilation: Any = 1
    before: Any = 0


class Convolution(NamedTuple):
    """A product whose `a` is never stored: its rows are windows of the array in slot `A`.

    There are five `slides`: over the groups and the items, with one tap each, and over three axes of space.
    They number the windows in C's order, and the product's strides of `A` count windows, not bytes. So its
    rows are consecutive windows. Where there are several groups, they are its first batch axis.
    K runs over the taps in C's order, and within each over the `channels` of a group.

    Padding is 0, before any decoding. If the problem `is_filled`, it is what the last slot holds, which
    has the type of `a` and varies only with the batch. No input but the epilogue's overlaps the result.
    """

    product: Product
    slides: tuple[Slide, ...]
    channels: int
    channel_stride: int
    is_filled: bool


class Indexed(NamedTuple):
    """A product in which each row picks one of the `matrices`, by the integer that the last slot holds.

    For that row, each slot starts `index * leaps[slot]` bytes further on. A slot with a leap has no stride
    along the batch or the rows, and no slot that describes `b` has one along the batch. Rows are those of the
    whole batch. A matrix that no row picks is not read. For an index outside 0 to `matrices - 1`, the CPU
    writes nothing and raises `ValueError`, and a GPU fills that row with NaN, or 0 for integers.
    """

    product: Product
    matrices: int
    leaps: tuple[int, ...]


SOURCE, INDICES = 1, 2


class Spacing(NamedTuple):
    """Of `length` positions, p lies `p * step + p // period * leap` bytes from the first.

    Its fields are Python's integers on the host, and run-time ones in a kernel.
    """

    length: Any
    step: Any
    period: Any
    leap: Any


class Gather(NamedTuple):
    """At each index of `shape`, `out` gets the element at the position `indices` from that of `source`.

    The axes are as those of `Elementwise`, and no input overlaps `out`. Elements are unsigned integers.
    A negative index counts from the end. For one that is out of range, the CPU raises `IndexError` once the
    run has ended, and a GPU reads `missing`: 0, or -1, whose bits are a NaN of any float.
    """

    shape: Shape
    dtypes: tuple[DType, ...]
    strides: tuple[Strides, ...]
    spacing: Spacing
    missing: int
    compact: Compact | None = None  # Then each element is a block of a column, and `out` gets its float32s.
    # Then the position is in `out`, and nothing is written once an index has failed. Only the CPU does this.
    scatters: bool = False


class Scan(NamedTuple):
    """`out` gets the running totals of `source` along the last axis, and does not overlap it.

    The outer axes are merged and sorted. There is at least one.
    """

    shape: Shape
    dtypes: tuple[DType, ...]
    strides: tuple[Strides, ...]
    reduction: Reduction


Problem = Elementwise | Product | Convolution | Indexed | Rows | Attention | Selection | Gather | Scan
