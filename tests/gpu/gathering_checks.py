"""Convolutions and indexed products against the oracle, on whatever route a test has steered them to."""

import math

import numpy as np

import numgemm as ng
from tests import oracle
from tests.gpu.devices import always_padding
from tests.gpu.matrix_checks import values
from tests.harness import assert_same_bits, check_conv, check_indexed
from tests.operands import place, poisoned, random, scales
from tests.specs import Binary, Packed, Quantized

# The shape of a, the window, the outputs and the options. The first four are read in chunks.
LAYERS = [
    ((3, 11, 13, 48), (3, 3), 272, {"padding": 1}),
    (
        (2, 5, 6, 7, 16),
        (2, 3, 2),
        40,
        {"stride": (1, 2, 1), "dilation": (2, 1, 3), "padding": (1, (0, 2), 3)},
    ),
    ((2, 32, 48, 3), (16, 16), 64, {"stride": 16}),
    ((1, 150, 96), (5,), 96, {"padding": "same", "groups": 3}),
    ((2, 23, 30, 3), (7, 7), 67, {"stride": 2, "padding": 3}),
]
# Tokens, the matrices that each picks, all matrices, K and N. The last K is read element by element.
STACKS = [(1, 4, 6, 528, 80), (170, 3, 5, 144, 272), (40, 2, 9, 75, 37)]


def layer(shape, window, outputs, options, a_type, b_type=None):
    channels = shape[-1] // options.get("groups", 1)
    return values(shape, a_type), values((*window, channels, outputs), b_type or a_type)


def channels_first(x):
    return np.moveaxis(place(np.moveaxis(x, -1, 1)), 1, -1)


def picks(shape, matrices):
    """The first matrices get most rows, and the last gets none."""
    return (random(shape, "uint8").astype(np.int64) ** 2 * (matrices - 1)) >> 16


def check_windows(gpu, *types, layers=LAYERS):
    for described in layers:
        check_conv(gpu, *layer(*described, *types), **described[3])
    (a, b), (_, window, outputs, options) = layer(*layers[0], *types), layers[0]
    check_conv(gpu, channels_first(a), Packed(b.reshape(-1, outputs)), window=window, **options)
    shifted = values((a.size + 1,), types[0])[1:].reshape(a.shape)
    check_conv(gpu, shifted, b, **options)


def check_filled_windows(gpu, layers=(LAYERS[0], LAYERS[-1])):
    for described in layers:
        (a, b), outputs = layer(*described, "uint8", "int8"), described[2]
        terms = {"a_zero_point": 131, "b_scale": scales(outputs, 0.01), "bias": random(outputs)}
        check_conv(gpu, a, b, post_ops=["relu"], **terms, **described[3])


def check_quantised_windows(gpu, a_type, b_type, group_size, layers=(LAYERS[0], *LAYERS[3:])):
    for shape, window, outputs, options in layers:
        a, b = layer(shape, window, outputs, options, a_type, b_type)
        b = b.reshape(-1, outputs)
        terms = math.ceil(len(b) / group_size) if group_size else 1, outputs
        b = Quantized(b, scales(terms, 0.1), None, group_size, random(terms) if group_size else None)
        zero_point = {"a_zero_point": -5} if a_type == "int8" and not group_size else {}
        check_conv(gpu, a, Packed(b), window=window, **zero_point, **options)


def check_picks(gpu, a_type, b_type=None, stacks=STACKS):
    for tokens, chosen, matrices, k, n in stacks:
        a, b = values((tokens, 1, k), a_type), values((matrices, k, n), b_type or a_type)
        for right in (b, Packed(b)):
            check_indexed(gpu, a, right, picks((tokens, chosen), matrices))


def check_padded_picks(gpu, dtype):
    """The rows of `a` lie in several orders, and `b` is aligned in all but its address."""
    stack = values((5 * 37 * 72 + 1,), dtype)[1:].reshape(5, 72, 37).swapaxes(1, 2)
    shifted = values((5 * 37 * 72 + 1,), dtype)[1:].reshape(5, 37, 72)
    for shape, layout, b in [
        ((70, 1, 37), "C", shifted),
        ((3, 37), "F", stack),
        ((70, 3, 37), "stepped", Packed(stack)),
        ((37,), "C", stack),
    ]:
        with always_padding():
            check_indexed(gpu, place(values(shape, dtype), layout), b, picks((70, 3), 5))


def check_fused_picks(gpu, dtype):
    tokens, chosen, matrices, k, n = STACKS[1]
    a, b, index = values((tokens, chosen, k), dtype), values((matrices, k, n), dtype), picks((tokens, 1), 4)
    post_ops, out = (
        ["silu", Binary("mul", random((tokens, chosen, 1)))],
        poisoned((tokens, chosen, n), dtype, "padded"),
    )
    check_indexed(gpu, a, b, index, bias=random((matrices, n)), post_ops=post_ops, out=out)


def check_quantised_picks(gpu, a_type, b_type, group_size, stacks=STACKS):
    for tokens, chosen, matrices, k, n in stacks:
        terms = matrices, math.ceil(k / group_size), n
        b = Quantized(random((matrices, k, n), b_type), scales(terms, 0.1), None, group_size, random(terms))
        for right in (b, Packed(b))[tokens > 1 :]:
            check_indexed(gpu, random((tokens, 1, k), a_type), right, picks((tokens, chosen), matrices))


def check_sorting(gpu, dtype):
    """One group sorts the first case, and several the others. Some rows, and then all, are out of range."""
    for rows, matrices in [(300, 5), (5000, 7), (600, 3000)]:
        a, b, index = values((rows, 32), dtype), values((matrices, 32, 40), dtype), picks(rows, matrices)
        index[::7], index[3] = -1, matrices
        is_good = (index >= 0) & (index < matrices)
        result = gpu.call(ng.indexed_matmul, a, b, index, out=np.zeros((rows, 40), dtype))
        assert np.isnan(result[~is_good].astype("float32")).all()
        oracle.indexed_matmul(a[is_good], b, index[is_good]).check(result[is_good])
        assert_same_bits(gpu.call(ng.indexed_matmul, a[::-1].copy(), b, index[::-1].copy())[::-1], result)
    assert np.isnan(gpu.call(ng.indexed_matmul, a, b, index + 2 * matrices).astype("float32")).all()


def check_channels(gpu, dtype):
    """Lanes that are groups, outputs and single, each beside windows that overlap and that do not."""
    for channels, outputs, groups in [(1, 1, 24), (1, 1, 10), (1, 2, 12), (8, 4, 3), (3, 8, 5), (2, 3, 7)]:
        for window, options in [
            ((3, 3), {}),
            ((2, 9), {}),
            ((3, 5), {"stride": 2}),
            ((3, 2), {"dilation": 2}),
        ]:
            options = options | {"padding": "same", "groups": groups}
            a, b = layer((2, 9, 19, channels * groups), window, outputs * groups, options, dtype)
            check_conv(gpu, a, b, **options)
        shifted = values((a.size + 1,), dtype)[1:].reshape(a.shape)
        check_conv(gpu, shifted, place(b, "transposed"), **options)
