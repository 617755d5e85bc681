"""Lowers look-ups by an array of indices: in any array, and among the columns of a packed matrix."""

from __future__ import annotations

import math
from typing import Any

from numgemm.core.compact import Compact
from numgemm.core.dtypes import ELEMENTS, FLOAT32, NIBBLES, DType, integer, raw_type
from numgemm.core.problems import Gather, Spacing
from numgemm.core.site import Columns
from numgemm.core.strides import Shape, Strides, ceil_div, dense, stretch
from numgemm.lowering import elementwise
from numgemm.lowering.groups import dequantize
from numgemm.lowering.operands import Argument, NumberPacker, Operand, Recipe
from numgemm.lowering.program import Program, Work


def take(
    program: Program, target: Operand, source: Operand, indices: Operand, length: int, step: int
) -> None:
    """`target[i]` is the element that lies `indices[i] * step` bytes after `source[i]`.

    Both inputs broadcast to `target`, which overlaps neither. `Gather` has the rules on the indices' range.
    """
    _gather(program, (target, source, indices), Spacing(length, step, length, 0), target.dtype)


def put(program: Program, target: Operand, source: Operand, index: Operand, axis: int) -> None:
    """On the CPU, `source` replaces the slice of `target` at the one `index` along the axis."""
    shape, strides = program.shape(target), program.strides[target.place]
    if (wanted := (*shape[:axis], 1, *shape[axis + 1 :])) != program.shape(source):
        raise ValueError(f"a slice of shape {wanted} cannot take an array of shape {program.shape(source)}")
    first, spacing = (
        program.view(target, wanted, strides),
        Spacing(shape[axis], strides[axis], shape[axis], 0),
    )
    _gather(program, (first, source, program.view(index, (), ())), spacing, target.dtype, scatters=True)


def _gather(
    program: Program,
    operands: tuple[Operand, ...],
    spacing: Spacing,
    element: DType,
    compact: Compact | None = None,
    scatters: bool = False,
) -> None:
    shape, raw = program.shape(operands[0]), raw_type(operands[0].dtype)
    if 0 not in shape:
        strides = [stretch(program.shape(x), program.strides[x.place], len(shape)) for x in operands]
        shape, merged = elementwise.in_memory_order(shape, strides)
        dtypes, missing = (raw, raw, operands[2].dtype), -ELEMENTS[element].has_nan
        problem = Gather(shape, dtypes, merged, spacing, missing, compact, scatters)
        program.work.append(Work(problem, operands, NumberPacker()))


def take_columns(
    program: Program,
    target: Operand,
    values: Operand,
    layout: Any,
    terms: tuple[Argument | None, ...],
    group_size: int | None,
    indices: Operand,
) -> None:
    """Those columns of a packed matrix, dequantised, as the rows of a C-ordered float32 `target`.

    `values` has the logical shape (K, N), and `terms` are its scale, zero point and offset.
    """
    (k, n), outer = program.shape(values), program.shape(indices)
    if 0 in program.shape(target):
        return
    count, stored = math.prod(outer), layout.columns(k, n, values.dtype)
    assert isinstance(stored, Columns)

    def picks(axes: int) -> Operand:
        return program.view(indices, outer + (1,) * axes, program.strides[indices.place] + (0,) * axes)

    if form := stored.compact:
        blocks = program.view(target, shape := (*outer, *stored.shape), dense(shape, 4 * form.length))
        source = program.view(values, stored.shape, stored.strides)
        return _gather(program, (blocks, source, picks(1)), stored.spacing, FLOAT32, form)

    def gathered(
        source: Operand, shape: Shape, strides: Strides, spacing: Spacing, element: DType
    ) -> Operand:
        rows = program.new((*outer, *shape), source.dtype)
        _gather(program, (rows, program.view(source, shape, strides), picks(len(shape))), spacing, element)
        return rows

    def as_columns(rows: Operand, dtype: DType, height: int) -> Operand:
        pitch = math.prod(program.shape(rows)[len(outer) :]) * rows.dtype.itemsize
        return program.view(rows, (height, count), (dtype.itemsize, pitch))._replace(dtype=dtype)

    def columns_of(term: Operand) -> Operand:
        shape = (1, 1, *program.shape(term))[-2:]
        down, across = stretch(program.shape(term), program.strides[term.place], 2)
        rows = gathered(term, shape[:1], (down,), Spacing(n, across, n, 0), term.dtype)
        return as_columns(rows, term.dtype, shape[0])

    word = values._replace(dtype=integer(8 * stored.word_bytes, signed=False))
    words = gathered(word, stored.shape, stored.strides, stored.spacing, values.dtype)
    x = as_columns(_spread(program, words) if values.dtype in NIBBLES else words, values.dtype, k)
    own = [columns_of(t) if isinstance(t, Operand) and program.shape(t)[-1:] == (n,) else t for t in terms]
    found = [
        x,
        *(new for new, old in zip(own, terms, strict=True) if isinstance(new, Operand) and new != old),
    ]
    if not any([ELEMENTS[each.dtype].has_nan for each in found]):
        # A term of zeros, which reads NaN outside the range, marks the columns that do not exist.
        own.append(columns_of(elementwise.fill(program, program.new((), FLOAT32), 0)))
    dequantize(program, program.view(target, (k, count), dense((count, k), 4)[::-1]), x, own, group_size)


def unpacked(program: Program, values: Operand, layout: Any) -> Operand:
    """A packed matrix's elements, in a new array."""
    (k, n), size = program.shape(values), values.dtype.itemsize
    if not k * n:
        return program.new((k, n), values.dtype)
    word_bytes, shape, strides, (_, step, period, leap), compact = layout.columns(k, n, values.dtype)
    if compact:
        raise TypeError(f"b is packed as {compact.name}, which cannot be cut into groups: pass its unpack()")
    across, steps = (ceil_div(n, period), period), (period * step + leap, step)

    def copied(dtype: DType, sizes: Shape, moves: Strides) -> Operand:
        source = program.view(values._replace(dtype=dtype), sizes, moves)
        return elementwise.copy(program, source, program.new(sizes, dtype))

    if values.dtype in NIBBLES:
        made = _spread(
            program, copied(integer(8 * word_bytes, signed=False), across + shape, steps + strides)
        )
        moves = size, program.strides[made.place][1]
    else:
        made = copied(raw_type(values.dtype), (*shape, word_bytes // size, *across), (*strides, size, *steps))
        moves = math.prod(across) * size, size
    return program.view(made, (k, n), moves)._replace(dtype=values.dtype)


def _spread(program: Program, words: Operand) -> Operand:
    """Each word's high nibbles get bytes of their own, after it. Only the low half of a byte counts."""
    recipe, bits = Recipe(), 8 * words.dtype.itemsize
    spread = program.new(program.shape(words), integer(2 * bits, signed=False))
    word = recipe.read(words, spread.dtype)
    high = recipe.apply("left_shift", word, recipe.constant(bits - 4, spread.dtype))
    elementwise.store(program, spread, recipe.fused(recipe.apply("bitwise_or", word, high), spread.dtype))
    return spread
