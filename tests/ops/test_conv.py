"""Convolution, against windows that the oracle copies."""

import math

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import BAD_ARGUMENT, assert_same_bits, check, check_conv, refused, tiers
from tests.operands import LAYOUTS, beside_unmapped_page, place, poisoned, random, scales
from tests.specs import Accumulate, Binary, Packed, Prelu, Quantized

# The shape of a, the window, the output channels and the options.
LAYERS = [
    ((2, 9, 11, 20), (3, 3), 24, {"padding": 1}),
    ((1, 23, 30, 3), (7, 7), 17, {"stride": 2, "padding": 3}),
    ((3, 40, 37), (5,), 40, {"dilation": 3, "padding": "same"}),
    ((1, 4, 5, 6, 7), (2, 3, 2), 9, {"stride": (1, 2, 1), "padding": (1, (0, 2), (3, 1))}),
    ((2, 7, 7, 130), (3, 3), 33, {"stride": 2, "padding": "same"}),
    ((2, 8, 8, 16), (1, 1), 20, {"stride": 2}),
]
GROUPED = [
    ((2, 10, 21, 19), (3, 3), 19, {"padding": 1, "groups": 19}),
    ((1, 13, 12, 8), (5, 3), 16, {"stride": 2, "padding": "same", "groups": 8}),
    ((2, 6, 9, 36), (3, 3), 36, {"padding": 1, "groups": 9}),
    ((1, 50, 10), (4,), 15, {"dilation": 2, "padding": [(6, 0)], "groups": 5}),
    ((1, 5, 11, 24), (3, 3), 21, {"padding": 1, "groups": 3}),
    ((1, 6, 7, 12), (2, 3), 74, {"padding": 1, "groups": 2}),
]
THIN = [
    ((2, 9, 23, 1), (3, 3), 1, {"padding": 1}),
    ((1, 6, 31, 3), (5, 5), 3, {"padding": 2}),
    ((2, 11, 30, 3), (3, 3), 64, {"stride": 2, "padding": 1}),
    ((1, 5, 15, 20), (3, 3), 5, {"padding": 1}),
    ((1, 70, 20), (9,), 8, {}),
    ((2, 6, 32, 4), (1, 1), 7, {"stride": 2}),
    ((1, 9, 30, 3), (7, 7), 70, {"stride": 2, "padding": 3}),  # This one is too wide to count as thin.
]


def operands(shape, window, outputs, options, a_type="float32", b_type=None):
    channels = shape[-1] // options.get("groups", 1)
    return random(shape, a_type), random((*window, channels, outputs), b_type or a_type)


def as_matrix(b):
    return b.reshape(math.prod(b.shape[:-1]), b.shape[-1])


def channels_first(x):
    return np.moveaxis(place(np.moveaxis(x, -1, 1)), 1, -1)


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    tiers(
        [("float32", "float32")],
        [("uint8", "int8")],
        slow=[("bfloat16", "bfloat16"), ("float64", "float64")],
        exhaustive=[
            *[
                (t, t)
                for t in ("float16", "int8", "uint8", "int16", "int32", "int64", "bool", "float8_e4m3fn")
            ],
            *[("float32", t) for t in ("int8", "int4", "bfloat16", "float4_e2m1fn")],
            *[("int8", "uint4"), ("uint8", "float32")],
        ],
    ),
)
def test_types(backend, a_type, b_type):
    for layer in LAYERS + GROUPED[:2] + GROUPED[-2:]:
        (a, b), window, options = operands(*layer, a_type, b_type), layer[1], layer[3]
        check_conv(backend, beside_unmapped_page(a, "end"), b, **options)
        check_conv(backend, beside_unmapped_page(a, "start"), Packed(as_matrix(b)), window=window, **options)


def random_layer(rng):
    rank, groups = rng.integers(1, 4), int(rng.choice([1, 1, 2, 3, 20]))
    window, stride, dilation = (rng.integers(1, high, rank).tolist() for high in (5, 4, 4))
    padding = rng.integers(0, 5, (rank, 2)).tolist()
    least = [max((w - 1) * d + 1 - sum(p), 0) for w, d, p in zip(window, dilation, padding, strict=True)]
    sizes = [x + int(rng.integers(0, 40 // rank**2 + 1)) for x in least]
    channels, outputs = [(1, 1), (1, 2), (4, 4), (3, 20), (18, 3), (17, 18)][rng.integers(6)]
    options = {"stride": stride, "dilation": dilation, "padding": "same" if rng.random() < 0.2 else padding}
    return (
        (int(rng.integers(1, 3)), *sizes, channels * groups),
        window,
        outputs * groups,
        options | {"groups": groups},
    )


@pytest.mark.one_isa
@pytest.mark.parametrize("seed", tiers(slow=[0], exhaustive=range(1, 12)))
def test_random_layers_in_random_layouts(backend, seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        layer = random_layer(rng)
        a, b = (place(x, rng.choice(LAYOUTS[:-1])) for x in operands(*layer))
        a = channels_first(a) if rng.random() < 0.3 else a
        expected = oracle.conv(a, b, **layer[3])
        out = poisoned(expected.shape, "float32", rng.choice(LAYOUTS[:-1]))
        check(backend, ng.conv, expected, a, b, out=out, **layer[3])


@pytest.mark.one_isa
def test_channels_first_arrays_are_views(backend):
    for layer in [*LAYERS[:2], LAYERS[-1], ((2, 5, 5, 9), (1, 1), 9, {}), GROUPED[0]]:
        a, b = operands(*layer)
        b = np.moveaxis(place(np.moveaxis(b, (-1, -2), (0, 1))), (0, 1), (-1, -2))
        out = channels_first(poisoned(oracle.conv(a, b, **layer[3]).shape, "float32"))
        check_conv(backend, channels_first(a), b, out=out, **layer[3])


@pytest.mark.one_isa
def test_narrow_groups_and_few_outputs(backend):
    for layer in [*GROUPED[2:5], ((1, 9, 9, 12), (3, 3), 2, {"padding": 1}), ((1, 3, 4, 9), (3, 3), 40, {})]:
        a, b = operands(*layer)
        check_conv(backend, a, b, **layer[3])
        check_conv(backend, a, Packed(as_matrix(b)), window=layer[1], **layer[3])


@pytest.mark.parametrize(
    ("layer", "dtype"),
    tiers(
        one_isa=[(0, "float32"), (3, "float32")],
        slow=[*[(i, "float32") for i in (1, 2, 4, 5, 6)], (1, "float64")],
    ),
)
def test_few_channels_or_few_outputs(backend, layer, dtype):
    (a, b), (_, window, outputs, options) = operands(*THIN[layer], dtype), THIN[layer]
    check_conv(backend, beside_unmapped_page(a, "end"), beside_unmapped_page(b, "end"), **options)
    out = poisoned(oracle.conv(a, b, **options).shape, dtype, "padded")
    terms = {"window": window, "bias": random(outputs, dtype), "out": out}
    check_conv(backend, beside_unmapped_page(a, "start"), Packed(as_matrix(b)), **terms, **options)


@pytest.mark.parametrize("dtype", tiers(["float32"], slow=["float64"]))
def test_a_filter_on_each_of_few_channels(backend, dtype):
    for shape, window, options in [
        ((2, 4, 75, 3), (3, 3), {"padding": 1}),
        ((1, 5, 1300, 1), (2, 5), {"padding": [(2, 0), (3, 9)], "stride": 2, "dilation": (1, 3)}),
        ((2, 611, 2), (7,), {"padding": [(700, 2)]}),
        ((1, 3, 3, 40, 5), (2, 2, 2), {"padding": "same"}),
    ]:
        options["groups"] = channels = shape[-1]
        a, b = operands(shape, window, channels, options, dtype)
        for side in ("start", "end"):
            check_conv(backend, beside_unmapped_page(a, side), b, **options)
        out = channels_first(poisoned(oracle.conv(a, b, **options).shape, dtype))
        check_conv(backend, channels_first(a), b, out=out, **options)
        check_conv(backend, place(a, "reversed"), b, bias=random(channels, dtype), **options)


@pytest.mark.one_isa
def test_whole_epilogue(backend):
    for layer in (LAYERS[0], GROUPED[0], GROUPED[-1], THIN[1]):
        a, b = operands(*layer)
        items, height, width, outputs = shape = oracle.conv(a, b, **layer[3]).shape
        for varying in (shape, (items, 1, 1, outputs), (height, 1, 1), (width, outputs)):
            post_ops = [Accumulate(0.5), Binary("mul", random(varying)), Prelu(random(outputs))]
            out = place(random(shape), "padded")
            check_conv(backend, a, b, bias=random(outputs), post_ops=post_ops, out=out, **layer[3])


@pytest.mark.parametrize("layer", tiers(one_isa=[0], slow=[6, 8], exhaustive=[1, 10, 11]))
def test_padding_stands_for_real_zero(backend, layer):
    layer = (LAYERS + GROUPED)[layer]
    (a, b), outputs, options = operands(*layer, "uint8", "int8"), layer[2], layer[3]
    check_conv(backend, a, b, a_zero_point=131, b_zero_point=random(outputs, "int8"), **options)
    packed = Packed(Quantized(as_matrix(b), scales(outputs, 0.01)))
    terms = {"out_scale": 0.5, "out_zero_point": 100, "out_dtype": "uint8", "bias": random(outputs)}
    check_conv(
        backend, Quantized(a, 0.01, np.array([77], "uint8")), packed, window=layer[1], **terms, **options
    )


@pytest.mark.exhaustive
def test_zero_points_of_other_types(backend):
    for layer in (LAYERS[0], GROUPED[0]):
        check_conv(backend, *operands(*layer, "int8", "float32"), a_zero_point=-5, **layer[3])
        check_conv(backend, *operands(*layer, "int16"), a_zero_point=-300, b_zero_point=7, **layer[3])
        check_conv(backend, *operands(*layer, "uint32"), a_zero_point=3, out_dtype="float64", **layer[3])


@pytest.mark.one_isa
def test_padding_is_multiplied_as_any_zero_is(backend):
    for layer in (LAYERS[0], GROUPED[0], GROUPED[2]):
        a, b = operands(*layer)
        a[0, 3, 3, 0], b[0, 0, 0, -1] = np.nan, np.inf
        check_conv(backend, a, b, **layer[3])


def in_groups(b, size, has_terms):
    shape = (-(-len(b) // size), b.shape[1])
    terms = (random(shape, "uint4").astype("uint8"), size, random(shape)) if has_terms else (None, size)
    return Quantized(b, scales(shape, 0.1), *terms)


@pytest.mark.parametrize("a_type", tiers(slow=["float32"], exhaustive=["uint8"]))
def test_weights_in_groups(backend, a_type):
    zero_point = {"a_zero_point": 9} if a_type == "uint8" else {}
    for layer in (LAYERS[0], GROUPED[0], GROUPED[-1]):
        a, b = operands(*layer, a_type, "uint4")
        for right in (weights := in_groups(as_matrix(b), 32, True), Packed(weights)):
            check_conv(backend, a, right, window=layer[1], **zero_point, **layer[3])


@pytest.mark.exhaustive
def test_a_stack_whose_groups_serve_every_tap(backend):
    a, b, scale = random((2, 9, 64)), random((3, 64, 20), "int8"), scales((2, 20))
    expected = oracle.conv(a, Quantized(as_matrix(b), np.tile(scale, (3, 1)), None, 32), window=3, padding=1)
    check(backend, ng.conv, expected, a, Quantized(b, scale, None, 32), padding=1)


@pytest.mark.parametrize(
    ("dtype", "b_type", "group_size"),
    tiers(
        one_isa=[("uint8", "int8", None)],
        slow=[("int8", "int4", 32)],
        exhaustive=[("int8", "int8", None), ("int8", "int8", 32), ("uint8", "int8", 32)],
    ),
)
def test_a_quantize_takes_a_scale_for_each_item(backend, dtype, b_type, group_size):
    for layer in (LAYERS[0], GROUPED[0]):
        (a, b), options = operands(*layer, "float32", b_type), layer[3] | {"window": layer[1]}
        b = (
            in_groups(as_matrix(b), group_size, False)
            if group_size
            else Quantized(as_matrix(b), scales(layer[2]))
        )
        a[1] = 1000 * a[1] + 500
        for left in (a, channels_first(a), place(a, "padded")):
            result = backend.call(ng.conv, left, Packed(b), a_quantize=dtype, **options)
            for item, found in zip(a, result, strict=True):
                q = ng.quantize(item, dtype, per="tensor")
                oracle.conv(Quantized(q.values[None], q.scale, q.zero_point), b, **options).check(found[None])


@pytest.mark.one_isa
def test_empty_arrays(backend):
    check_conv(backend, random((0, 5, 5, 3)), random((3, 3, 3, 4)))
    check_conv(backend, random((1, 5, 5, 3)), random((3, 3, 3, 0)))
    check_conv(backend, random((1, 5, 5, 0)), random((3, 3, 0, 20)), padding=1)
    check_conv(backend, random((1, 5, 0)), random((3, 0, 20)), groups=20, padding=1)
    check_conv(backend, random((2, 0, 5, 3)), random((3, 3, 3, 20)), padding=2)
    check_conv(backend, random((2, 0, 3)), random((3, 3, 20)), padding="same")


@pytest.mark.one_isa
def test_windows_far_apart_and_far_outside(backend):
    for groups in (1, 20):
        a, b = random((1, 6, 20)), random((3, 20 // groups, 20))
        far = backend.call(ng.conv, a, b, dilation=2**30, padding=2**30, groups=groups)
        oracle.conv(a, b[1:2], groups=groups).check(far)
        apart = backend.call(ng.conv, a, b, stride=2**30, padding=2**30, groups=groups)
        oracle.conv(a, b, stride=10, padding=10, groups=groups).check(apart)


@pytest.mark.one_isa
def test_out_may_be_the_input(backend):
    for layer in (((2, 9, 11, 20), (3, 3), 20, {"padding": 1}), GROUPED[0]):
        a, b = operands(*layer)
        expected = oracle.conv(a, b, **layer[3])
        expected.check(backend.call(ng.conv, a, b, out=a, **layer[3]))


@pytest.mark.one_isa
def test_new_sizes_are_patched_in(backend):
    for groups in (1, 20):
        b = random((3, 3, 20 // groups, 20))
        for size in (9, 12, 10, 31, 2, 17, 1, 30, 11):
            a = random((1 + size % 3, size, size + 3, 20))
            oracle.conv(a, b, padding="same", stride=2, groups=groups).check(
                backend.call(ng.conv, a, b, padding="same", stride=2, groups=groups)
            )


@pytest.mark.slow
@pytest.mark.one_isa
def test_long_depthwise_windows(backend):
    for options in ({"padding": [(16, 0)]}, {"stride": 2}):
        check_conv(
            backend,
            beside_unmapped_page(random((2, 45, 21)), "end"),
            random((17, 1, 21)),
            groups=21,
            **options,
        )


def test_same_bits_at_any_thread_count():
    before = ng.get_num_threads()
    try:
        for shape, groups, outputs in (
            ((2, 40, 41, 24), 1, 40),
            ((1, 60, 61, 72), 72, 72),
            ((1, 3, 4, 3000), 1, 24),
            ((1, 90, 95, 3), 1, 17),
        ):
            (a, b), results = operands(shape, (3, 3), outputs, {"groups": groups}), []
            for threads in (1, 2, 7):
                ng.set_num_threads(threads)
                results.append(ng.conv(a, b, padding=1, groups=groups))
                assert_same_bits(results[-1], results[0])
            oracle.conv(a, b, padding=1, groups=groups).check(results[0])
    finally:
        ng.set_num_threads(before)


@pytest.mark.slow
def test_the_other_byte_order_is_read_in_place():
    for groups in (1, 20):
        a, b = random((1, 170, 170, 20), "int16", 100), random((2, 2, 20 // groups, 20), "int16", 100)
        options = {"padding": 1, "a_zero_point": 3, "stride": 4, "groups": groups}
        oracle.conv(a, b, **options).check(ng.conv(a.astype(">i2"), b, **options))


@pytest.mark.parametrize(
    ("a", "b", "options", "mentions"),
    [
        ((5, 3), (3, 4), {}, ["(5, 3)", "spatial"]),
        ((1, 5, 5, 3), (3, 3, 4), {}, ["(3, 3, 4)", "4 dimensions"]),
        ((1, 3, 5, 5), (3, 3, 3, 4), {}, ["(3, 3, 3, 4)", "channels-first"]),
        ((1, 5, 5, 3), (27, 4), {}, ["window"]),
        ((1, 5, 5, 3), (27, 4), {"window": 2}, ["12", "(27, 4)"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"window": 2}, ["window=2"]),
        ((1, 5, 5, 3), (0, 3, 3, 4), {}, ["empty window"]),
        ((1, 5, 5, 6), (3, 3, 2, 4), {"groups": 3}, ["groups=3", "4"]),
        ((1, 5, 5, 6), (3, 3, 1, 4), {"groups": 4}, ["groups=4", "6"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"groups": 0}, ["groups"]),
        ((1, 5, 2, 3), (3, 3, 3, 4), {}, ["axis 2", "3", "2"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"stride": (1, 2, 3)}, ["stride", "3", "2"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"stride": 0}, ["stride"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"stride": 1.0}, ["stride", "integer"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"dilation": 2**62}, ["dilation"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"padding": -1}, ["padding"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"padding": "valid"}, ["padding", "same"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"padding": [(1, 1, 1), 1]}, ["padding", "pair"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"a_scale": np.ones(3)}, ["a_scale", "scalar"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"b_scale": np.ones((3, 3, 1, 4))}, ["window", "reshape"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"b_scale": np.ones((3, 4))}, ["b_scale", "K"]),
        ((1, 5, 5, 3), (3, 3, 3, 4), {"bias": np.ones((4, 1, 1))}, ["bias", "(1, 3, 3, 4)"]),
        ((1, 6, 5, 3), (3, 3, 3, 4), {}, ["out", "(1, 4, 3, 4)"]),
    ],
)
def test_refusals(a, b, options, mentions):
    out = poisoned((1, 3, 3, 4), "float32")
    with refused(BAD_ARGUMENT, *mentions, out=out):
        ng.conv(random(a), random(b), out=out, **options)
