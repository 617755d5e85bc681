"""What the planner tells attention's tasks.

A pass has the shape `(*batch, heads, heads * m, n)`. So a task's rows run over all the heads of a group,
position by position, and its columns are keys.
"""

from __future__ import annotations

from numgemm.cpu.runtime.job import WORD, Record, record

# A table has these words for each row of a panel: its address in q, out and the mask, and its position.
QUERY, RESULT, MASK_ROW, POSITION = range(4)
ENTRY_BYTES = 4 * WORD


@record
class AttentionRecord(Record):
    d: int
    e: int
    causal: int
    is_windowed: int
    adds_mask: int
    is_scaled: int  # whether a cap or a float mask has scaled the scores before the softmax
    is_mask_shared: int  # by all the rows of a group
    is_split: int  # whether tasks take parts of the keys, and leave their states in shared memory

    # The addresses of pieces. 0 stands for a step that is not needed.
    start: int
    load_queries: int
    transpose: int
    survey_mask: int
    load_mask: int
    apply_mask: int
    stage_keys: int
    stage_values: int
    score: int
    cap: int
    softmax: int
    weigh: int
    divide: int
    mend_row: int
    merge: int
    join_sinks: int
    store_rows: int

    lanes: int
    lane_bytes: int
    panel_rows: int
    line_bytes: int
    block_keys: int
    query_words: int  # of a row, in whole vectors
    sum_columns: int  # of a row, in whole vectors
    score_depth: int  # d, as the kernel pads it
    value_columns: int  # the same for e
    weight_unit: int  # the kernel takes a multiple of so many weights
    fetches: int  # whether the kernels take a queue of lines to fetch

    keys_in_place: int
    key_bytes: int  # of an element where it lies
    staged_key_bytes: int
    key_pitch: int
    values_in_place: int
    value_bytes: int
    staged_value_bytes: int
    value_pitch: int
    transposes_values: int

    # Offsets in a thread's scratch, which starts with the scores.
    spare: int
    mask: int
    seen: int
    keys: int
    values: int
    queue: int
    panels: int  # each has a table, its queries, and its state unless that is shared
    panel_bytes: int
    state_bytes: int
