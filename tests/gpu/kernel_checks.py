"""Checks of each portable kernel at the sizes where its code paths meet.

The shared suite takes whichever route its shapes choose. These force each one. A module runs them by
importing them all and defining the fixture `gpu`.
"""

import itertools

import numpy as np
import pytest

import numgemm as ng
from numgemm.gpu.portable import elementwise, shapes
from numgemm.gpu.portable.routes import PortableRoute
from tests import oracle
from tests.gpu import gathering_checks
from tests.gpu.devices import always_padding, choosing_again, on_route
from tests.harness import assert_same_bits, check_binary, check_conv, check_matmul
from tests.operands import factors, in_groups, place, poisoned, random, scales
from tests.specs import Accumulate, Binary, Packed, Quantized

# The shape on NVIDIA's GPUs, and that on Intel's. A "-split" after a name shares K among three groups.
ROUTES = {
    "large": (shapes.LARGE, shapes.LEAN_LARGE),
    "small": (shapes.SMALL, shapes.LEAN_SMALL),
    "thin": (shapes.THIN, shapes.LEAN_THIN),
    "fuller-small": (shapes._FULLER[shapes.LEAN_SMALL],) * 2,
    "fuller-thin": (shapes._FULLER[shapes.LEAN_THIN],) * 2,
    "tall": (shapes.TALL, shapes.TALL),
    "cube": (shapes.CUBE, shapes.CUBE),
    "narrow": (shapes.NARROW, shapes.NARROW),
    "direct": (shapes.SQUARE, shapes.SQUARE),
    "token": (shapes.TOKEN, shapes.LEAN_TOKEN),
    "large-wide": (shapes.LARGE_WIDE, shapes.LEAN_WIDE),
    "wide": (shapes.WIDE, shapes.LEAN_WIDE),
    "direct-wide": (shapes.SQUARE, shapes.LEAN_SQUARE),
}
FLOAT32_ROUTES = ["large", "small", "thin", "narrow", "direct", "small-split", "direct-split"]
# Whole vectors and steps; whole vectors and a ragged K; nothing whole; less than one step; no K at all.
SHAPES = [(128, 256, 64), (132, 68, 44), (131, 67, 53), (1, 4, 3), (5, 3, 0), (4, 8, 1000)]


def routes(*names):
    return pytest.mark.parametrize("route", names or FLOAT32_ROUTES, indirect=True)


@pytest.fixture
def route(request, gpu):
    name, split, _ = request.param.partition("-split")
    return PortableRoute(ROUTES[name][gpu.device.startswith("sycl")], 3 if split else 1)


@routes(*FLOAT32_ROUTES, "cube", "tall", "large-split", "fuller-small", "fuller-thin")
def test_every_order_and_alignment(gpu, route):
    layouts = [*itertools.product(("C", "F"), repeat=2), ("padded", "C"), ("stepped", "reversed")]
    with on_route(route):
        for (m, n, k), (a_layout, b_layout) in itertools.product(SHAPES, layouts):
            a, b = factors(m, n, k)
            check_matmul(
                gpu, place(a, a_layout), place(b, b_layout), out=poisoned((m, n), "float32", a_layout)
            )


@routes()
def test_batches_that_broadcast(gpu, route):
    with on_route(route):
        # In the second, only every fourth matrix of `b` is aligned.
        for b in (random((3, 1, 36, 40)), random((3, 1, 1441))[..., :1440].reshape(3, 1, 36, 40)):
            check_matmul(gpu, random((2, 1, 5, 12, 36)), b)


@routes("large", "direct-split")
def test_the_epilogue_reads_operands_of_any_strides(gpu, route):
    with on_route(route):
        for m, n, k in SHAPES[:3]:
            a, b = random((2, m, k), "uint8"), random((2, k, n), "int8")
            for layout in ("C", "transposed"):
                post_ops = [Binary("add", place(random((2, m, n), "float16"), layout)), Accumulate(0.5)]
                terms = {"a_scale": scales((m, 1), 1e-3), "b_scale": scales(n), "bias": random(n)}
                check_matmul(
                    gpu, a, b, **terms, post_ops=post_ops, out=place(random((2, m, n), "int8"), layout)
                )


@routes("direct-split")
def test_the_most_operands_and_axes(gpu, route):
    batch = (2,) * 10
    a, b = random((*batch, 2, 40)), place(random((*batch, 40, 3)), "F")
    post_ops = [Binary("add", random((2, 1) * 5 + (2, 3))) for _ in range(32)]
    with on_route(route):
        check_matmul(gpu, a, b, bias=random(3), a_scale=scales((2, 1)), post_ops=post_ops)


@routes("large-wide", "wide", "direct-wide")
@pytest.mark.parametrize("types", [("float64", "float16"), ("int64", "bool")], ids="-".join)
def test_wide_and_narrow_types(gpu, route, types):
    with on_route(route):
        for (m, n, k), layout in itertools.product(SHAPES, ("C", "F", "padded")):
            check_matmul(gpu, *(place(x, layout) for x in factors(m, n, k, *types)))


@routes("large", "direct-split")
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_grouped_4_bit_weights(gpu, route, packed):
    with on_route(route):
        for (m, n, k), size in itertools.product([(8, 68, 136), (5, 67, 53)], (32, 6, 1)):
            groups = (-(-k // size), n)
            b = Quantized(random((k, n), "uint4"), scales(groups), random(groups, "uint8", limit=15), size)
            check_matmul(gpu, random((m, k), "bfloat16"), Packed(b) if packed else b)


@routes("small", "direct")
@pytest.mark.parametrize("a_type", ["int8", "uint8"])
def test_groups_of_integers(gpu, route, a_type):
    with on_route(route):
        for m, n, k in [(70, 68, 128), (5, 67, 53)]:
            check_matmul(gpu, random((m, k), a_type), Packed(in_groups(random((k, n), "uint4"), 32)))


@routes("token")
@pytest.mark.parametrize(("a_type", "b_type"), [("bfloat16", "int4"), ("float32", "int8"), ("uint8", "int8")])
def test_one_token_times_packed_weights(gpu, route, a_type, b_type):
    with on_route(route):
        for (n, k), layout in itertools.product([(64, 1024), (7, 1003)], ("C", "padded")):
            a, b = factors(1, n, k, a_type, b_type)
            if a_type != "uint8":
                b = Quantized(b, scales((-(-k // 32), n)), group_size=32)
            check_matmul(gpu, place(a, layout), Packed(b))


@routes()
def test_what_pads_a_step_cannot_reach_the_sums(gpu, route):
    a, b = np.ones((9, 21), np.float32), np.ones((21, 9), np.float32)
    a[0, -1], b[-1, 1] = np.inf, np.inf  # times a zero of the padding, these would give NaN
    with on_route(route):
        np.testing.assert_array_equal(gpu.call(ng.matmul, a, b), (a[:, :, None] * b).sum(axis=1))


@routes("direct", "small-split")
def test_sums_have_the_same_bits_each_time(gpu, route):
    a, b = factors(7, 40, 5000)
    with on_route(route):
        first = gpu.call(ng.matmul, a, b)
        for _ in range(5):
            assert_same_bits(gpu.call(ng.matmul, a, b), first)


@pytest.mark.parametrize(
    "types", [("float32", "float32"), ("uint8", "float16"), ("float64", "bool")], ids="-".join
)
def test_runs_of_every_length_and_alignment(gpu, types):
    for columns, layout in itertools.product((1, 3, 8, 13, 64), ("C", "F", "padded", "stepped", "reversed")):
        x = place(random((3, 5, columns), types[0]), layout)
        for y_shape in ((3, 5, columns), (5, 1), (columns,)):
            check_binary(gpu, "add", x, random(y_shape, types[1]))


def test_a_thread_takes_several_runs_of_narrow_elements(gpu):
    with choosing_again() as patch:
        patch.setattr(elementwise, "_LEAST_FOR_TURNS", 0)
        for columns in (768, 777, 1544, 5003):
            x, y = random((2, 3, 5008), "float16")[..., :columns]
            check_binary(gpu, "add", x, y, out=poisoned((3, 5008), "float16")[:, :columns])
            check_binary(gpu, "add", x[0], y[0])


@pytest.mark.parametrize(
    "types", [("float16", "float16"), ("uint8", "float32"), ("float64", "bool")], ids="-".join
)
def test_tiles_of_inputs_in_another_order(gpu, types):
    for shape in [(131, 130), (5, 4001), (4001, 13), (70, 3, 90), (4, 65, 64), (136, 200), (3, 8, 1000)]:
        for layouts in [("F", "C"), ("transposed", "F"), ("stepped", "transposed")]:
            x, y = (place(random(shape, dtype), layout) for dtype, layout in zip(types, layouts, strict=True))
            check_binary(gpu, "sub", x, y)
        check_binary(gpu, "sub", place(x, "F"), y[..., :1])
    shifted = random(136 * 200 + 1, types[0])[1:].reshape(200, 136).T  # Only its address is misaligned.
    check_binary(gpu, "sub", shifted, random((136, 200), types[1]))


def test_a_small_factor_is_copied_beside_a_large_one(gpu):
    with choosing_again() as patch:
        patch.setattr("numgemm.gpu.portable.routes._LEAST_HELPED_BYTES", 0)
        a, b = factors(300, 2, 100)
        check_matmul(gpu, a, b)
        check_matmul(gpu, place(b.T, "stepped"), place(a.T, "C"))


@pytest.mark.parametrize("per", ["tensor", "row", "column"])
def test_a_maximum_is_found_wherever_it_lies(gpu, per):
    for shape, layout in itertools.product([(3, 5), (70, 33), (2, 4099), (2, 300, 8)], ("C", "F")):
        for corner in (0, -1):
            x = place(random(shape), layout)
            x.flat[corner] = -50
            scale = gpu.to_host(gpu.call(ng.quantize, x, per=per).scale)
            axis = {"tensor": None, "row": -1, "column": -2}[per]
            np.testing.assert_array_equal(scale, np.abs(x).max(axis, keepdims=bool(axis)) / np.float32(127))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8"])
def test_packing_keeps_every_value(gpu, dtype):
    for shape in [(1, 1), (2, 3), (33, 5), (64, 17), (0, 4), (4, 0)]:
        b = random(shape, dtype)
        packed = ng.pack(b, device=gpu.device)
        assert_same_bits(gpu.to_host(packed.unpack()), b)
        assert packed.nbytes <= shape[1] * (shape[0] * oracle.dtypes.bits(dtype) / 8 + 16)


@routes("large", "direct", "small-split")
def test_windows(gpu, route):
    with on_route(route):
        gathering_checks.check_windows(gpu, "float32")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_channels_that_are_not_aligned_are_padded(gpu, dtype):
    image, filters = random((2, 9, 10, 29), dtype), random((3, 2, 29, 11), dtype)
    first = np.moveaxis(np.ascontiguousarray(np.moveaxis(image, -1, 1)), 1, -1)
    with always_padding():
        check_conv(gpu, image, filters, padding=1, stride=(1, 2), bias=random(11))
        check_conv(gpu, first, Packed(filters.reshape(-1, 11)), window=(3, 2), dilation=2)


def test_picked_rows_that_are_not_aligned_are_padded(gpu):
    gathering_checks.check_padded_picks(gpu, "float16")


@routes("thin", "direct")
def test_picks(gpu, route):
    with on_route(route):
        gathering_checks.check_fused_picks(gpu, "float32")


def test_sorting_rows_by_their_index(gpu):
    gathering_checks.check_sorting(gpu, "float32")


def test_lanes_along_the_channels(gpu):
    gathering_checks.check_channels(gpu, "float16")
