"""Plans attention: the shape of its panels, their kernels and scratch, and the threads' tasks.

Only `prepare` sees the counts of rows and keys, so a cache that grows at each call costs little planning.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from numgemm.codegen.attention import can_overflow
from numgemm.core import cache
from numgemm.core.dtypes import BFLOAT16, BOOL, DType
from numgemm.core.problems import KEYS, MASK, OUT, QUERIES, VALUES, Attention, AttentionForm
from numgemm.core.strides import Strides, ceil_div, dense, round_up
from numgemm.cpu.kernels.amx import TileState
from numgemm.cpu.kernels.attention import masks, means, moves, products, softmax
from numgemm.cpu.kernels.attention.driver import AttentionTask, MergeTask
from numgemm.cpu.kernels.attention.fetching import QUEUE_BYTES
from numgemm.cpu.kernels.attention.panel import SUMS, Panel
from numgemm.cpu.kernels.attention.records import ENTRY_BYTES, AttentionRecord
from numgemm.cpu.kernels.sources import Source
from numgemm.cpu.kernels.staging import Stager
from numgemm.cpu.machine.dots import Dot, choose_dot
from numgemm.cpu.machine.isa import PORTABLE, InstructionSet
from numgemm.cpu.machine.native import address
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning.sizes import odd_lines
from numgemm.cpu.runtime import threads
from numgemm.cpu.runtime.job import WHOLE, Command, Header, Pass

_NARROW_ROWS = (1, 2, 4)
# Multiples of all that kernels take at once. A wide panel's scores about fill the first-level cache.
_BLOCK_KEYS, _NARROW_BLOCK_KEYS = 128, 512
_NARROW_BLOCK_COLUMNS = 256  # of keys and values, with which the longer block fits the second-level cache
_TASK_ROWS = 512  # that share the staging of a block
_TASKS_PER_THREAD = 8

# The keys are split until there are so many tasks, however many threads there are.
_ENOUGH_TASKS = 48
_LEAST_PART = 512
_SERIAL_MERGE_BYTES = 2**16


class _Kit(NamedTuple):
    """The kernels for one shape of panel."""

    panel: Panel
    score_dot: Dot
    value_dot: Dot
    staged_keys: DType
    staged_values: DType
    pieces: dict[str, int]  # by their names in the record
    enter: int  # the pieces around a thread's tasks, or 0
    leave: int


@cache.memoized
def _kits(
    isa: InstructionSet, dtypes: tuple[DType, ...], working: DType, form: AttentionForm
) -> dict[int, _Kit]:
    """By the rows of a narrow panel, or 0. All are compiled at once, so that no new size has to wait."""
    threads.compile_runtime()
    lanes = isa.unit.bytes // working.itemsize
    panels = [Panel(isa.unit, working, rows) for rows in (0, *_NARROW_ROWS) if rows <= lanes]
    return {panel.narrow_rows: _kit(isa, dtypes, panel, form) for panel in panels}


def _kit(isa: InstructionSet, dtypes: tuple[DType, ...], panel: Panel, form: AttentionForm) -> _Kit:
    (unit, working, _), (out, q, k, v, *mask), is_wide = (
        panel,
        dtypes[: form.sinks_slot],
        not panel.narrow_rows,
    )
    score_dot = choose_dot(
        isa, q, k, working, matrix_units=is_wide and "amx-tile" in isa.extensions, along_k=not is_wide
    )
    # Weights are rounded to bfloat16 only if the result will be.
    value_dot = choose_dot(isa, v, out if is_wide and q == BFLOAT16 else working, working)
    if is_wide:
        staged = score_dot.a, value_dot.a
        score, weigh = (
            address((products.TileProduct if dot.uses_tiles else products.WideProduct)(unit, dot, panel))
            for dot in (score_dot, value_dot)
        )
    else:
        staged = k, v
        score = address(products.NarrowScores(unit, score_dot, panel, k))
        weigh = address(products.NarrowSums(unit, value_dot, panel, v))
    rounds_natively = out == BFLOAT16 and "avx512bf16" in choose_dot(isa, out, out, working).extensions
    mending = means.MendRow(
        unit, working, dtypes[: form.sinks_slot], AttentionForm(form.has_mask, is_capped=form.is_capped)
    )
    pieces = {
        "score": score,
        "cap": address(softmax.Cap(unit, panel)) if form.is_capped else 0,
        "weigh": weigh,
        "start": address(softmax.Start(unit, panel)),
        "softmax": address(softmax.Softmax(unit, panel, value_dot)),
        "divide": address(means.Divide(unit, panel)),
        "mend_row": address(mending) if can_overflow(working, v) else 0,
        "merge": address(softmax.Merge(unit, panel)),
        "join_sinks": address(means.JoinSinks(unit, panel, form.sinks_slot, dtypes[-1]))
        if form.has_sinks
        else 0,
        "load_queries": address(moves.LoadRows(unit, q, score_dot.a, working, True)),
        "transpose": address(moves.Transpose(unit, working)) if is_wide else 0,
        "store_rows": address(moves.StoreRows(unit, working, out, rounds_natively)),
        "survey_mask": address(masks.Survey(unit)) if mask == [BOOL] else 0,
        "load_mask": address(moves.LoadRows(unit, mask[0], working, working, False)) if mask else 0,
        "apply_mask": address(masks.ApplyMask(unit, working, mask == [BOOL], is_wide)) if mask else 0,
        "stage_keys": _stager(panel, k, staged[0], True),
        "stage_values": _stager(panel, v, staged[1], value_dot.group == 1),
    }
    uses_tiles = score_dot.uses_tiles or value_dot.uses_tiles
    enter, leave = (address(TileState(unit, is_release)) if uses_tiles else 0 for is_release in (False, True))
    return _Kit(panel, score_dot, value_dot, *staged, pieces, enter, leave)


def _stager(panel: Panel, source: DType, staged: DType, along_rows: bool) -> int:
    """It makes dense rows, from a source that is densest along them or across them."""
    copying = Dot("copy", panel.unit, staged, staged, panel.working)
    return address(Stager(panel.unit, copying, Source(source), False, along_rows))


class _Layout(NamedTuple):
    record: AttentionRecord
    task: int
    merging_task: int
    enter: int
    leave: int
    implementation: str
    products_per_cycle: int


_DENSE_ROWS, _CROSSWISE, _STRIDED = range(3)


def _lie(strides: Strides, dtype: DType) -> int:
    """All that a layout depends on: the strides themselves may change as a cache grows."""
    if strides[-1] == dtype.itemsize:
        return _DENSE_ROWS
    return _CROSSWISE if abs(strides[-2]) == dtype.itemsize < abs(strides[-1]) else _STRIDED


@cache.memoized
def _layout(
    isa: InstructionSet,
    dtypes: tuple[DType, ...],
    working: DType,
    form: AttentionForm,
    narrow_rows: int,
    sizes: tuple[int, int],
    lies: tuple[int, int],
    flags: tuple[bool, bool, bool],
) -> _Layout:
    kit = _kits(isa, dtypes, working, form)[narrow_rows]
    panel, score_dot, value_dot, staged_k, staged_v, pieces, enter, leave = kit
    (d, e), (causal, is_mask_shared, is_split), size = sizes, flags, working.itemsize
    k, v, unit, rows = dtypes[KEYS], dtypes[VALUES], isa.unit, panel.rows
    keys = _NARROW_BLOCK_KEYS if narrow_rows and d + e <= _NARROW_BLOCK_COLUMNS else _BLOCK_KEYS
    turns, pieces = value_dot.group > 1, pieces.copy()
    if lies[0] == _CROSSWISE:
        pieces["stage_keys"] = _stager(panel, k, staged_k, False)
    if lies[1] == _CROSSWISE:
        pieces["stage_values"] = _stager(panel, v, staged_v, turns)

    query_words, sum_columns = round_up(d, score_dot.span) // score_dot.group, round_up(e, panel.lanes)
    depth = round_up(d, score_dot.span if narrow_rows else score_dot.depth_unit)
    columns = sum_columns if narrow_rows else e
    key_pitch = odd_lines(depth * staged_k.itemsize)
    value_pitch = odd_lines((keys if turns else columns) * staged_v.itemsize)
    has_mask, adds_mask = form.has_mask, form.has_mask and dtypes[MASK] != BOOL
    buffers = (
        keys * panel.key_bytes,
        max(query_words, sum_columns, keys * has_mask) * panel.key_bytes,
        keys * panel.key_bytes * has_mask,
        keys,
        keys * key_pitch,
        (sum_columns if turns else keys) * value_pitch,
        0 if narrow_rows else QUEUE_BYTES,
    )
    spare, mask, seen, keys_at, values_at, queue, panels = itertools.accumulate(
        round_up(buffer, LINE) for buffer in buffers
    )
    query_bytes = round_up(query_words * panel.key_bytes, LINE)
    state_bytes = round_up(SUMS * panel.line_bytes + sum_columns * panel.key_bytes, LINE)
    record = AttentionRecord(
        d=d,
        e=e,
        causal=causal,
        is_windowed=form.is_windowed,
        adds_mask=adds_mask,
        is_scaled=adds_mask or form.is_capped,
        is_mask_shared=is_mask_shared,
        is_split=is_split,
        lanes=panel.lanes,
        lane_bytes=size,
        panel_rows=rows,
        line_bytes=panel.line_bytes,
        block_keys=keys,
        query_words=query_words,
        sum_columns=sum_columns,
        score_depth=depth,
        value_columns=columns,
        weight_unit=value_dot.depth_unit,
        fetches=not narrow_rows,
        keys_in_place=lies[0] == _DENSE_ROWS and k == staged_k and depth == d and not score_dot.uses_tiles,
        key_bytes=k.itemsize,
        staged_key_bytes=staged_k.itemsize,
        key_pitch=key_pitch,
        values_in_place=lies[1] == _DENSE_ROWS and v == staged_v and columns == e and not turns,
        value_bytes=v.itemsize,
        staged_value_bytes=staged_v.itemsize,
        value_pitch=value_pitch,
        transposes_values=turns,
        spare=spare,
        mask=mask,
        seen=seen,
        keys=keys_at,
        values=values_at,
        queue=queue,
        panels=panels,
        panel_bytes=round_up(rows * ENTRY_BYTES, LINE) + query_bytes + state_bytes,
        state_bytes=state_bytes,
        **pieces,
    )
    tasks = address(AttentionTask(unit)), address(MergeTask(PORTABLE))
    name = f"cpu {isa.name} attention {'narrow' if narrow_rows else 'wide'} {score_dot.name}"
    return _Layout(record, *tasks, enter, leave, name, min(value_dot.products_per_cycle, 2 * panel.lanes))


def prepare(isa: InstructionSet, tuning: Tuning, problem: Attention) -> Command:
    batch, heads, m, n, d, e, working, dtypes, strides, causal, form = problem
    rows, items, lanes = heads * m, math.prod(batch), isa.unit.bytes // working.itemsize
    narrow_rows = 0 if rows > max(lanes * 3 // 4, 4) else min(rows if rows < 3 else 4, lanes)
    part = _part_keys(items * ceil_div(rows, 4 * lanes), n)
    flags = causal, form.has_mask and strides[MASK][-3:-1] == (0, 0), part < n
    lies = _lie(strides[KEYS], dtypes[KEYS]), _lie(strides[VALUES], dtypes[VALUES])
    layout = _layout(isa, dtypes, working, form, int(narrow_rows), (int(d), int(e)), lies, flags)
    cycles = items * max(rows, 4) * (n + 16) * (d + e + 16) // layout.products_per_cycle
    divide = functools.partial(_divide, layout, problem, part)
    # Between a model's products, the keys come from memory, and take longer than the estimate.
    return Command(layout.implementation, divide, cycles, cycles >= tuning.pace.parallel_cycles, items > 1)


def _part_keys(tasks: int, n: int) -> int:
    parts = min(ceil_div(_ENOUGH_TASKS, tasks), n // _LEAST_PART)
    return round_up(ceil_div(n, parts), _BLOCK_KEYS) if parts > 1 else WHOLE


def _divide(layout: _Layout, problem: Attention, part: int, count: int) -> list[Pass]:
    record, batch, heads, n = layout.record, problem.batch, problem.heads, problem.n
    rows, parts, strides = heads * problem.m, ceil_div(n, part) or 1, list(problem.strides)
    if not batch:  # kernels look along the batch for what to fetch
        batch, strides = (1,), [(0, *steps) for steps in strides]
    items, panels = math.prod(batch), ceil_div(rows, record.panel_rows)
    cuts = ceil_div(rows, _TASK_ROWS)
    if count > 1 and record.transpose:  # narrow panels are quick beside the reading of their keys
        cuts = max(cuts, ceil_div(count * _TASKS_PER_THREAD, items * parts))
    task_panels = ceil_div(panels, cuts)
    header = Header(
        task=layout.task,
        enter=layout.enter,
        leave=layout.leave,
        threads=count,
        task_items=WHOLE,
        task_rows=task_panels * record.panel_rows,
        task_columns=part,
        scratch_bytes=round_up(record.panels + task_panels * record.panel_bytes, PAGE),
    )
    if parts == 1:
        return [Pass(header, record, (*batch, heads, rows, n), strides)]
    header.part_bytes, header.shared_slot = panels * record.state_bytes, OUT
    header.shared_bytes = round_up(items * parts * header.part_bytes, PAGE)
    shared = (*dense(batch, parts * header.part_bytes), 0, 0, 0)
    merging = Header(
        task=layout.merging_task,
        threads=count if header.shared_bytes > _SERIAL_MERGE_BYTES else 1,
        task_items=WHOLE,
        task_rows=header.task_rows,
        part_bytes=header.part_bytes,
        shared_slot=QUERIES,
        shared_bytes=header.shared_bytes,
        scratch_bytes=header.scratch_bytes,
    )
    return [
        Pass(header, record, (*batch, heads, rows, n), [shared, *strides[QUERIES:]]),
        Pass(merging, record, (*batch, heads, rows, parts), [strides[OUT], shared, *strides[KEYS:]]),
    ]
