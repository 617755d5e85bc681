"""Plans the routes that read floats where they lie: when they win, and their patches and blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numgemm.core.problems import OUT, B, Product
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import Shape, Strides, ceil_div, round_up
from numgemm.cpu.kernels.direct import DirectRecord
from numgemm.cpu.kernels.tiles import NEAR_STEPS
from numgemm.cpu.kernels.tiny import TINY_ROWS
from numgemm.cpu.machine.tuning import KIB, Order
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning.kits import MODEST_BYTES, Kit
from numgemm.cpu.planning.passes import DividedPasses
from numgemm.cpu.planning.routes import BLOCKED, DIRECT_CHOICES, DIRECT_INNER, INNER, STREAM, TINY, Choice
from numgemm.cpu.planning.sizes import Blocks, Matrices, even_blocks, odd_lines
from numgemm.cpu.planning.tasks import Extent
from numgemm.cpu.runtime.job import Header, Pass

_NEAR_BYTES, _BLOCK_BYTES = 16 * KIB, 64 * KIB  # of a block in the first-level cache, and in the second
_DEEPEST, _WIDEST = 256, 4096
_INNER_ROW_BYTES = 8 * KIB
_ALIASED_BYTES = PAGE // 2  # rows that lie a multiple of this apart evict each other

_LONG_ROW_BYTES = 512
_AMPLE = 64  # rows or columns
_MOVE = 110  # what starting a move costs, in elements


def choose(problem: Product, usual: Choice, lanes: int, order: Order) -> Choice:
    """The usual route where it is at its best, or else the direct one with the fewest cycles."""
    (batch, m, n, k), (out, a, b) = problem[:4], problem.strides[: B + 1]
    out_size, a_size, b_size = (dtype.itemsize for dtype in problem.dtypes[: B + 1])
    a_count, b_count = (math.prod([size for size, s in zip(batch, x, strict=False) if s]) for x in (a, b))
    a_bytes, b_bytes, (route, is_swapped) = a_count * m * k * a_size, b_count * k * n * b_size, usual
    long, size, streamed = (m, a_size, a_bytes) if is_swapped else (n, b_size, b_bytes)
    if route is TINY:  # where one width of vector covers a row
        stays = b[-1] == b_size and min(m, n) >= TINY_ROWS and n & (n - 1) == 0
    elif route is INNER:  # these two fetch ahead, but are slow at the end of a row
        fewest = order.near_bytes if k * size >= _LONG_ROW_BYTES else order.far_bytes
        stays = streamed > fewest and long >= 4 * _AMPLE and k * size >= 2 * LINE
    elif route is STREAM:
        fewest = order.far_bytes if long % lanes else order.near_bytes
        stays = streamed > fewest and long * size >= _LONG_ROW_BYTES
    elif route is BLOCKED:
        has_no_edge = n % lanes == 0 and min(m, n) >= _AMPLE and k > 8 and a[-1] == a_size
        is_far = a_bytes + b_bytes > order.far_bytes and min(3 * m, n, k) >= 20
        stays = has_no_edge or is_far or min(m, n, k) > 3 * _AMPLE
    else:
        stays = True
    if stays:
        return usual
    items, grain = math.prod(batch), min(lanes, MODEST_BYTES // problem.accumulator.itemsize)
    a_moved, b_moved = (m * k + _MOVE) * a_count // items, (k * n + _MOVE) * b_count // items
    across = _outer_cycles(m, n, k, lanes, grain, b_moved * (b[-1] != b_size), out[-1] == out_size)
    down = _outer_cycles(n, m, k, lanes, grain, a_moved * (a[-2] != a_size), out[-2] == out_size)
    moved = a_moved * (a[-1] != a_size) + b_moved * (b[-2] != b_size)
    along = _inner_cycles(m, n, k, lanes, moved, has_narrow_patches=grain == lanes)
    return min(zip((across, down, along), DIRECT_CHOICES, strict=True))[1]


# Both counts are in hundredths of a cycle, and were fitted to 700 products on Zen 4. They leave out the
# traffic, which is the same either way. `moved` is the elements that are staged for one item, because they
# are not dense along the vectors.


def _outer_cycles(m: int, n: int, k: int, lanes: int, grain: int, moved: int, is_out_dense: bool) -> int:
    tenths_of_vectors, strips = greatest(10 * round_up(n, grain) // lanes, 8), ceil_div(m, 6)
    cycles = tenths_of_vectors * (k * (8 * m + 10 * strips) + 5 * m) + 600 * strips * ceil_div(n, 4 * lanes)
    if n == 1:
        return cycles
    # Few rows are woven into a strided result.
    stored = 0 if is_out_dense else m * n * (1 if m < NEAR_STEPS else 2) + _MOVE
    return cycles + 45 * moved + 50 * stored


def _inner_cycles(m: int, n: int, k: int, lanes: int, moved: int, has_narrow_patches: bool) -> int:
    down, across = ceil_div(m, 4), ceil_div(n, 4)
    adding_lanes = (500 if has_narrow_patches else 250) * (m * n + down * across)
    return 200 * ceil_div(k, lanes) * (m * across + n * down) + adding_lanes + 45 * moved


class DirectPasses(DividedPasses):
    def __init__(
        self, kit: Kit, x: Matrices, shape: Shape, strides: Sequence[Strides], symmetric: bool
    ) -> None:
        super().__init__(kit, x, shape, strides, symmetric)
        (out, a, b), mr, nr = x.itemsizes, kit.mr, kit.patch_columns(x.m)
        self.along_k = along_k = kit.route is DIRECT_INNER
        *_, b_row, b_column = strides[kit.b_slot]
        self.stages_a = along_k and strides[kit.a_slot][-1] != a
        self.stages_b = b_row != b if along_k else b_column != b and x.n > 1
        self.is_out_strided = not along_k and strides[OUT][-1] != out and x.n > 1
        self.epilogue = kit.epilogue if x.epilogue_steps > 1 else 0
        if along_k:
            kc = even_blocks(x.k, _INNER_ROW_BYTES // b, LINE)
        else:
            # Few rows wait for b, which comes fastest in long runs of few of its rows.
            shallowest = 128 if x.m > 4 * mr else 32 if x.m > 2 else 16 if b_row % _ALIASED_BYTES else 8
            kc = even_blocks(x.k, least(greatest(_NEAR_BYTES // (x.n * b), shallowest), _DEEPEST), 8)
            if symmetric and x.n <= 4 * nr:  # narrow patches follow the diagonal more closely
                nr = 2 * kit.dot.lanes
        is_reused = self.stages_b or x.m > mr
        nc = (_NEAR_BYTES if self.stages_b and x.m <= mr else _BLOCK_BYTES) // (least(x.k, kc) * b)
        self.nr, self.blocks = (
            nr,
            Blocks(mr, kc, nr if symmetric else greatest(nc, nr) if is_reused else _WIDEST),
        )
        self.patches = [kit.patch(rows, columns) for rows in _sides(x.m, mr) for columns in _sides(x.n, nr)]

    def main(self, threads: int, extent: Extent, epilogue: int) -> Pass:
        kit, x, (mr, kc), nr = self.kit, self.x, (self.blocks.mr, self.blocks.kc), self.nr
        (_, a, b), (items, rows, columns), size = x.itemsizes, extent, x.sum_bytes
        nc = even_blocks(columns, self.blocks.nc // nr * nr, nr)
        depth, width = least(kc, x.k), least(nc, x.n)
        # A block of a and its sums stay near for the patches at the edge, or for the next block of K.
        mc = even_blocks(rows, _NEAR_BYTES * (16 if kc < x.k else 2) // (depth * a + width * size), mr)
        height, moves_sums = least(mc, self.shape[-2]), self.is_out_strided and not epilogue
        b_strides = (b, _pitch(depth * b)) if self.along_k else (_pitch(width * b), b)
        a_item = height * _pitch(depth * a) * self.stages_a
        b_item = greatest(depth * b_strides[0], width * b_strides[1]) * self.stages_b
        sums_item = height * width * size
        count = greatest(_NEAR_BYTES // (depth * (height * a + width * b) + a_item + b_item + sums_item), 1)
        waiting = count * sums_item + 8 * LINE if epilogue or moves_sums else 0  # which is read past its end
        a_offset = round_up(waiting, LINE)
        b_offset = a_offset + round_up(count * a_item, LINE)
        a_moves, b_moves = (x.items > 1 and self.strides[s][-3] != 0 for s in (kit.a_slot, kit.b_slot))
        record = DirectRecord(
            epilogue=epilogue,
            a_slot=kit.a_slot,
            b_slot=kit.b_slot,
            symmetric=self.symmetric,
            mr=mr,
            nr=nr,
            block_items=count,
            mc=mc,
            nc=nc,
            kc=kc,
            whole=self.patches[0],
            right=self.patches[1],
            bottom=self.patches[2],
            corner=self.patches[3],
            move_a=self.stages_a and kit.mover(kit.a),
            a_offset=a_offset,
            a_item=a_item * a_moves,
            a_row=_pitch(depth * a),
            a_column=a,
            move_b=self.stages_b and kit.mover(kit.b),
            b_offset=b_offset,
            b_item=b_item * b_moves,
            b_row=b_strides[0],
            b_column=b_strides[1],
            move_sums=moves_sums and kit.mover(kit.total),
            sums_item=sums_item,
            sums_row=width * size,
            sums_column=size,
        )
        header = Header(
            task=self.task,
            threads=threads,
            k=x.k,
            task_items=items,
            task_rows=rows,
            task_columns=columns,
            scratch_bytes=round_up(b_offset + count * b_item, PAGE),
        )
        return Pass(header, record, self.shape, self.strides)

    def _sharing_k(self, threads: int, extent: Extent, depth: int) -> list[Pass]:
        main, gathering = super()._sharing_k(threads, extent, depth)
        assert isinstance(main.record, DirectRecord)
        main.record.move_sums = 0  # those of a part are dense
        return [main, gathering]


def _sides(size: int, unit: int) -> tuple[int, int]:
    """Of a whole patch, and of the last."""
    return least(size, unit), (size - 1) % unit + 1


def _pitch(size: int) -> int:
    return odd_lines(size) if size > LINE else size
