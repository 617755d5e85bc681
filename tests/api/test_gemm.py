"""`gemm` on flat buffers."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import untouched
from tests.operands import array, beside_unmapped_page, place, poisoned, random
from tests.specs import Accumulate

pytestmark = pytest.mark.one_isa


class Buffer:
    """A flat buffer that ends with its last matrix, and `matrices`, the logical view that gemm must take."""

    def __init__(self, batch, rows, columns, dtype, by_rows, pad=0, offset=0):
        lines, length = (rows, columns) if by_rows else (columns, rows)
        self.ld, self.offset = length + pad, offset
        self.stride = lines * self.ld + 2 * pad
        size = offset + (batch - 1) * self.stride + (lines - 1) * self.ld + length
        self.flat = beside_unmapped_page(random(size, dtype, limit=100), "end")
        steps = (self.stride, self.ld, 1) if by_rows else (self.stride, 1, self.ld)
        item = self.flat.itemsize
        self.matrices = np.ndarray(
            (batch, rows, columns), dtype, self.flat, offset * item, [s * item for s in steps]
        )


def check_gemm(backend, expected, transposes, a, b, c, **keywords):
    (batch, m, k), n = a.matrices.shape, c.matrices.shape[-1]
    keywords |= {"offset_a": a.offset, "offset_b": b.offset, "offset_c": c.offset}
    if batch > 1:
        keywords |= {"batch": batch, "stride_a": a.stride, "stride_b": b.stride, "stride_c": c.stride}
    with untouched([a.flat, b.flat, c.flat], but=c.matrices):
        result = backend.call(
            ng.gemm, *transposes, m, n, k, a.flat, a.ld, b.flat, b.ld, c.flat, c.ld, **keywords
        )
    assert result is c.flat
    expected.check(c.matrices)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("transa", "transb"), [("N", "n"), (False, "T"), ("t", False), (True, True)])
def test_transposes_leading_dimensions_offsets_and_batches(backend, order, transa, transb):
    for batch, pad in itertools.product((1, 3), (0, 5)):
        a = Buffer(batch, 37, 29, "float32", (order == "C") != (transa in ("t", True)), pad, pad)
        b = Buffer(batch, 29, 45, "float32", (order == "C") != (transb in ("T", True)), pad, 2 * pad)
        c = Buffer(batch, 37, 45, "float32", order == "C", pad, 3 * pad)
        expected = oracle.matmul(
            a.matrices, b.matrices, a_scale=1.5, post_ops=[Accumulate(-0.5)], out=c.matrices
        )
        check_gemm(backend, expected, (transa, transb), a, b, c, order=order, alpha=1.5, beta=-0.5)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("batch", [1, 3])
def test_masks_index_the_logical_result(backend, order, batch):
    shape = (batch, 5, 7)[batch == 1 :]
    for mask in range(2 ** len(shape)):
        a, b, c = (
            Buffer(batch, *size, t, order == "C")
            for size, t in [((5, 9), "uint8"), ((9, 7), "int8"), ((5, 7), "int32")]
        )
        stored = [size if mask >> axis & 1 else 1 for axis, size in enumerate(shape)]
        bias, shift = random(2 + np.prod(stored), "int32", 2**26), random(np.prod(stored), "int32", 99)
        zero_points = {"a_zero_point": 3, "b_zero_point": -2}
        expected = oracle.matmul(
            a.matrices, b.matrices, bias=bias[2:].reshape(stored), out_zero_point=shift.reshape(stored),
            post_ops=[Accumulate()], out=c.matrices, **zero_points,
        )  # fmt: skip
        check_gemm(
            backend, expected, "NN", a, b, c, order=order, beta=1, bias=bias, bias_mask=mask, offset_bias=2,
            c_zero_point=shift, c_zero_point_mask=mask, **zero_points,
        )  # fmt: skip


def test_a_batch_of_one_still_has_three_axes(backend):
    c, ones = poisoned((4,), "float32"), array([1, 1], "float32")
    backend.call(
        ng.gemm,
        "N",
        "N",
        2,
        2,
        1,
        ones,
        1,
        ones,
        2,
        c,
        2,
        batch=1,
        bias=array([10, 20], "float32"),
        bias_mask=0b010,
    )
    assert c.tolist() == [11, 11, 21, 21]


def test_post_ops_come_after_beta_and_before_the_zero_point(backend):
    c = array([-20], "int32")
    backend.call(
        ng.gemm, "N", "N", 1, 1, 1, array([2], "int8"), 1, array([3], "int8"), 1, c, 1,
        alpha=2, beta=1, bias=1, post_ops=["abs"], c_zero_point=-100,
    )  # fmt: skip
    assert c.item() == abs(12 + 1 - 20) - 100


def test_c_is_not_read_at_beta_zero(backend):
    for n in (1, 70):
        c = poisoned((n * n,), "float32")
        backend.call(
            ng.gemm, "N", "N", n, n, 1, array([2] * n, "float32"), 1, array([3] * n, "float32"), n, c, n
        )
        assert (c == 6).all()


def test_default_and_shared_batch_strides_in_strided_buffers(backend):
    a, b, c = random((3, 5, 9)), random((9, 7)), poisoned((3 * 5 * 7,), "float32", "stepped")
    backend.call(
        ng.gemm, "N", "N", 5, 7, 9, place(a.ravel(), "reversed"), 9, b.ravel(), 7, c, 7, batch=3, stride_b=0
    )
    oracle.matmul(a, b).check(c.reshape(3, 5, 7))


def test_empty_sizes(backend):
    empty, c = array([], "float32"), array([1, 2, 3, 4], "float32")
    backend.call(ng.gemm, "N", "N", 0, 2, 2, empty, 2, c.copy(), 2, empty, 2)
    backend.call(ng.gemm, "N", "N", 2, 2, 0, empty, 1, empty, 2, c, 2, alpha=1.5, beta=2)
    assert c.tolist() == [2, 4, 6, 8]


def test_c_in_the_other_byte_order():
    c = np.ones(1, ">f4")
    assert ng.gemm("N", "N", 1, 1, 1, np.float32([2]), 1, np.float32([3]), 1, c, 1, alpha=1.5, beta=2) == 11


@pytest.mark.parametrize(
    ("mask", "shape", "strides"),
    [(0b101, (2, 3, 4), (4, 0, 1)), (0b100, (1, 3, 4), (0, 0, 1)), (0b111, (1, 3, 4), (0, 4, 1)),
     (0, (2, 3), (0, 0)), (0b01, (2, 3), (1, 0)), (0, (), ())],
)  # fmt: skip
def test_get_strides(mask, shape, strides):
    assert ng.get_strides(mask, shape) == strides
