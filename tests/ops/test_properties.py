"""Seeded random calls. The types and chains come from short lists, since each new one is compiled."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tests import oracle
from tests.harness import check_binary, check_matmul, check_sum
from tests.operands import LAYOUTS, place, poisoned, random, reseed, scales
from tests.oracle import dtypes
from tests.oracle.post_ops import ACTIVATIONS, BINARY_OPS
from tests.specs import Accumulate, Binary, Eltwise, Packed, Prelu, Quantized

layouts = st.sampled_from(LAYOUTS)
sizes = st.integers(0, 9) | st.integers(1, 80) | st.sampled_from([16, 32, 64, 127, 128, 129, 257])


def laid_out(draw, shape, dtype):
    return place(random(shape, dtype), draw(layouts))


def part_of(draw, shape):
    """A shape of at least one axis that broadcasts to `shape`."""
    return tuple(n if draw(st.booleans()) else 1 for n in shape[draw(st.integers(0, len(shape) - 1)) :])


def product_operands(draw, a_type, b_type):
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=2, min_side=1, max_side=3))
    m, n, k = draw(sizes), draw(sizes), draw(sizes)
    reseed((batches, m, n, k))
    a = laid_out(draw, (*batches.input_shapes[0], m, k), a_type)
    b = laid_out(draw, (*batches.input_shapes[1], k, n), b_type)
    return a, Packed(b) if b.ndim == 2 and draw(st.booleans()) else b, (*batches.result_shape, m, n)


@hypothesis.given(st.data())
def test_products(backend, data):
    a_type, b_type, result = data.draw(st.sampled_from([("float32",) * 3, ("uint8", "int8", "int32")]))
    a, b, shape = product_operands(data.draw, a_type, b_type)
    check_matmul(backend, a, b, out=poisoned(shape, result, data.draw(layouts)))


@hypothesis.given(st.data())
def test_fused_products(backend, data):
    a, b, shape = product_operands(data.draw, "float32", "float32")
    bias, factor = (laid_out(data.draw, part_of(data.draw, shape), "float32") for _ in range(2))
    post_ops = [
        Eltwise("relu", data.draw(st.sampled_from([0.0, 0.25]))),
        Accumulate(0.5),
        Binary("mul", factor),
    ]
    check_matmul(backend, a, b, bias=bias, post_ops=post_ops, out=laid_out(data.draw, shape, "float32"))


@hypothesis.given(st.data())
def test_zero_points(backend, data):
    a, b, shape = product_operands(data.draw, "uint8", "int8")
    rows = laid_out(data.draw, part_of(data.draw, (*shape[:-1], 1)), "uint8")
    columns = laid_out(data.draw, part_of(data.draw, (*shape[:-2], 1, shape[-1])), "int8")
    check_matmul(backend, a, b, a_zero_point=rows, b_zero_point=columns)


@hypothesis.given(sizes, sizes, st.integers(1, 600), st.integers(1, 140), layouts, st.booleans())
def test_groups(backend, m, n, k, group_size, layout, packed):
    reseed((m, n, k))
    groups = (-(-k // group_size), n)
    b = Quantized(
        place(random((k, n), "uint4"), layout), scales(groups), random(groups, "uint8", 15), group_size
    )
    check_matmul(backend, place(random((m, k)), layout), Packed(b) if packed else b)


@hypothesis.given(
    st.data(), mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=4, min_side=0, max_side=19)
)
def test_binary_and_sum(backend, data, shapes):
    reseed(shapes)
    x, y = (laid_out(data.draw, shape, "float32") for shape in shapes.input_shapes)
    check_binary(backend, "sub", x, y, out=poisoned(shapes.result_shape, "float32", data.draw(layouts)))
    check_sum(backend, [laid_out(data.draw, x.shape, "float32") for _ in range(3)], scales=[0.5, -1.0, 3.0])


def any_chain(draw, shape):
    def operand():
        return laid_out(draw, part_of(draw, shape), draw(st.sampled_from(["float32", "bfloat16", "int8"])))

    makers = [
        lambda: Eltwise(draw(st.sampled_from(sorted(set(ACTIVATIONS) - {"log", "sqrt", "exp"}))), scale=0.5),
        lambda: Binary(draw(st.sampled_from(sorted(set(BINARY_OPS) - {"div"}))), operand()),
        lambda: Prelu(operand()),
        lambda: Accumulate(0.25, 1),
    ]
    return [make() for make in draw(st.lists(st.sampled_from(makers), max_size=4))]


def check_any_types_and_chain(backend, draw):
    a_type, b_type = (draw(st.sampled_from(sorted(set(dtypes.STORABLE) - {"uint64"}))) for _ in range(2))
    a, b, shape = product_operands(draw, a_type, b_type)
    keywords = {
        "post_ops": any_chain(draw, shape),
        "out": laid_out(draw, shape, draw(st.sampled_from(dtypes.STORABLE))),
    }
    keywords["a_scale"] = draw(st.sampled_from([None, 1e-3]))
    hypothesis.assume(not np.any(oracle.matmul(a, b, **keywords).free))
    check_matmul(backend, a, b, **keywords)


@pytest.mark.one_isa
@hypothesis.settings(max_examples=8)
@hypothesis.given(st.data())
def test_a_few_types_and_chains(backend, data):
    check_any_types_and_chain(backend, data.draw)


@pytest.mark.exhaustive
@hypothesis.settings(max_examples=150)
@hypothesis.given(st.data())
def test_many_types_and_chains(backend, data):
    check_any_types_and_chain(backend, data.draw)
