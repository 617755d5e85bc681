"""What a product is asked to compute, and the types that follow from that."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from numgemm.core import product_types
from numgemm.core.dtypes import BOOL, FLOAT32, INT8, INTEGERS, DType
from numgemm.core.formula import Formula
from numgemm.lowering.operands import Argument, Number, Operand
from numgemm.lowering.stages import Stage
from numgemm.lowering.windows import Sliding


class Factor(NamedTuple):
    """`a` or `b`. `sums` are along K, and serve the other factor's zero point and offset."""

    values: Operand
    scale: Argument | None = None
    zero_point: Argument | None = None
    sums: Operand | None = None
    offset: Argument | None = None  # added to the scaled values; only b has one


class Sequel(NamedTuple):
    """What a fused function does to a product's result, which is the formula's `input`."""

    formula: Formula
    arrays: tuple[Operand, ...]  # from slot 1
    numbers: tuple[Number, ...]


class Request(NamedTuple):
    a: Factor
    b: Factor
    bias: Argument | None = None
    stages: tuple[Stage, ...] = ()
    out_scale: Argument | None = None
    out_zero_point: Argument | None = None
    out: Operand | None = None
    dtype: DType | None = None  # of the result, if the caller chose it
    group_size: int | None = None
    b_layout: Hashable = None
    symmetric: bool = False  # whether b is a transposed
    a_quantize: DType | None = None  # the type that `a` is quantised to first
    counts_halves: bool = False  # whether b's 4-bit floats are then multiplied as integers, twice as large
    sliding: Sliding | None = None  # of a convolution
    picks: Operand | None = None  # the index of each row's matrix
    # Lowering adds these.
    sequel: Sequel | None = None  # Then `out` gets its result.
    depth: Argument | None = None  # K, when a's zero point meets a term of b
    estimate: Operand | None = None  # of each sum, in floats, where the accumulator loses its sign
    a_group_scale: Operand | None = None  # what `a_quantize` finds beside a grouped b
    had_float64: bool = False  # whether `a` had that type before `a_quantize`

    @property
    def has_integers(self) -> bool:
        """Whether both factors are multiplied as integers."""
        is_a_whole = self.a_quantize is not None or self.a.values.dtype in INTEGERS
        return self.counts_halves or (is_a_whole and self.b.values.dtype in INTEGERS)

    @property
    def sums_groups(self) -> bool:
        """Whether each group is summed in integers, and then scaled."""
        return self.group_size is not None and self.has_integers

    @property
    def scales_inside(self) -> bool:
        """Whether b's scale applies inside the sum, and not to the whole of it."""
        return self.group_size is not None or (self.b.offset is not None and not self.has_integers)

    @property
    def is_exact(self) -> bool:
        """Whether it never passes through a float."""
        return (
            self.a.values.dtype in INTEGERS
            and self.b.values.dtype in INTEGERS
            and self.a.scale is self.b.scale is self.out_scale is None
            and (self.bias is None or self.bias.dtype in INTEGERS)
            and (not self.stages or self.dtype in INTEGERS)
            and all(stage.kind == "accumulate" and stage.detail for stage in self.stages)
        )

    def accumulator(self, k: int) -> tuple[DType, bool]:
        """Also says whether the sums need an `estimate`.

        Sums of 16- and 32-bit integers wrap only in an exact product whose result has their own type.
        """
        if self.sums_groups:
            return FLOAT32, False
        a, b = self.a.values.dtype, INT8 if self.counts_halves else self.b.values.dtype
        shifted = self.a.zero_point is not None, self.b.zero_point is not None
        usual = product_types.accumulator(a, b, k, *shifted)
        if usual not in INTEGERS or max(a.itemsize, b.itemsize) not in (2, 4):
            return usual, False
        if (self.dtype is None or self.dtype == usual) and self.is_exact:
            return usual, False
        return product_types.exact_accumulator(a, b, k, *shifted)

    def result_type(self, accumulator: DType) -> DType:
        a, b = self.a.values.dtype, self.b.values.dtype
        if self.dtype is not None:
            return self.dtype
        if not self.is_exact:
            return product_types.default_float_result(a, b, accumulator)
        terms = (self.a.zero_point, self.b.zero_point, self.bias, self.out_zero_point)
        return BOOL if a == b == BOOL and all(term is None for term in terms) else accumulator
