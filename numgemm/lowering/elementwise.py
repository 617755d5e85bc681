"""Turns a formula over broadcast or blocked arrays into elementwise launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numgemm.core.arrays import Array, restride
from numgemm.core.cache import memoized
from numgemm.core.dtypes import FLOAT32, DType
from numgemm.core.formula import Formula
from numgemm.core.problems import OUT, Elementwise
from numgemm.core.site import Site
from numgemm.core.strides import Shape, Strides, merge_axes, stretch
from numgemm.lowering import layout as layouts
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import NumberPacker, Operand, Prepared, Recipe

Runner = Callable[[tuple[Array, ...], bytes], None]


def prepare(site: Site, out: Operand, recipe: Recipe, result: int, maximum: bool = False) -> Prepared:
    """Store the recipe's `result` at each index of `out`. Blocked operands share one layout."""
    formula = recipe.finish(recipe.store(result, out.dtype))
    operands = [out, *(recipe.operands[slot] for slot in sorted(recipe.operands))]
    layout = next((operand.layout for operand in operands if operand.layout), None)
    run: Runner
    if 0 in out.shape:
        run = do_nothing
    elif layout:
        run = _blocked(site, layout, operands, formula)
    else:
        strides = [stretch(operand.shape, operand.strides, len(out.shape)) for operand in operands]
        run = site.prepare(_problem(out.shape, operands, strides, formula, maximum))
    return Prepared(out, run, NumberPacker(formula))


def do_nothing(arrays: tuple[Array, ...], numbers: bytes) -> None:
    """The launch of an empty result."""


def _problem(
    shape: Shape, operands: Sequence[Operand], strides: list[Strides], formula: Formula, maximum: bool = False
) -> Elementwise:
    # Follow the result through memory, or the input when the result is a reduction of it.
    leader = strides[1 if maximum else OUT]
    order = sorted(range(len(shape)), key=lambda axis: -abs(leader[axis]))
    shape, merged = merge_axes(tuple(shape[i] for i in order), [tuple(s[i] for i in order) for s in strides])
    dtypes = tuple(operand.dtype for operand in operands)
    return Elementwise(shape or (1,), dtypes, tuple(s or (0,) for s in merged), formula, maximum)


def _blocked(site: Site, layout: Layout, operands: list[Operand], formula: Formula) -> Runner:
    out, launches = operands[OUT], []
    for box in layouts.boxes(layout, out.shape):
        if box.padding and not out.layout:
            continue
        used = operands[:1] if box.padding else operands
        strides = [_digit_strides(operand, layout) for operand in used]
        start = [box.start[d.axis] // d.step % (d.size or 2**63) for d in layout]
        offsets = [sum(i * stride for i, stride in zip(start, s, strict=True)) for s in strides]
        problem = _problem(box.sizes, used, strides, _constant(0, out.dtype) if box.padding else formula)
        launches.append((site.prepare(problem), offsets, box.padding))

    def run(arrays: tuple[Array, ...], numbers: bytes) -> None:
        for launch, offsets, padding in launches:
            moved = (restride(x, (), (), by) if by else x for x, by in zip(arrays, offsets, strict=False))
            launch(tuple(moved), b"" if padding else numbers)

    return run


def _digit_strides(operand: Operand, layout: Layout) -> Strides:
    """The operand's stride along each physical axis of `layout`."""
    if operand.layout:
        # The padding of a result must still be reached along an axis of size 1.
        moves = [operand.slot == OUT or operand.shape[digit.axis] != 1 for digit in layout]
        return tuple(stride * move for stride, move in zip(operand.strides, moves, strict=True))
    logical = stretch(operand.shape, operand.strides, layouts.rank(layout))
    return tuple(logical[digit.axis] * digit.step for digit in layout)


def _constant(value: int, dtype: DType) -> Formula:
    recipe = Recipe()
    return recipe.finish(recipe.store(recipe.constant(value, FLOAT32), dtype))


def prepare_all_copies(site: Site, dtype: DType) -> None:
    """Compile all that `copy` could need for arrays of one type."""
    recipe, size = Recipe(), (dtype.itemsize,)
    formula = recipe.finish(recipe.add("load", dtype, detail=1))
    site.prepare_all(Elementwise((2,), (dtype, dtype), (size, size), formula))


def prepare_all_fills(site: Site, value: int, dtype: DType) -> None:
    site.prepare_all(Elementwise((2,), (dtype,), ((dtype.itemsize,),), _constant(value, dtype)))


def describe(slot: int, array: Array) -> Operand:
    return Operand(slot, array.dtype, array.shape, array.strides)


def copy(site: Site, source: Array, target: Array) -> Array:
    """Copy between arrays that do not overlap, and return `target`."""
    prepare_copy(site, describe(1, source), describe(OUT, target)).launch((target, source), b"")
    return target


@memoized
def prepare_copy(site: Site, source: Operand, target: Operand) -> Prepared:
    recipe = Recipe()
    return prepare(site, target, recipe, recipe.read(source, source.dtype))


def full(site: Site, shape: Shape, value: int, dtype: DType) -> Array:
    array = site.empty(shape, dtype)
    prepare_fill(site, describe(OUT, array), value).launch((array,), b"")
    return array


@memoized
def prepare_fill(site: Site, target: Operand, value: int) -> Prepared:
    recipe = Recipe()
    return prepare(site, target, recipe, recipe.constant(value, FLOAT32))
