import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.onednn.twin import compare
from tests.operands import random, scales
from tests.ops.test_conv import operands, random_layer


def layers(seed, count):
    """oneDNN takes no empty array, and no window that lies wholly in the padding."""
    rng = np.random.default_rng(seed)
    while count:
        shape, window, outputs, options = layer = random_layer(rng)
        spans = [(w - 1) * d + 1 for w, d in zip(window, options["dilation"], strict=True)]
        if options["padding"] != "same" and 0 not in shape and (np.max(options["padding"], 1) < spans).all():
            count -= 1
            yield layer, oracle.conv(*operands(*layer), **options).shape


@pytest.mark.parametrize("seed", range(2))
def test_random_float_layers(seed):
    for layer, shape in layers(seed, 40):
        post_ops = [ng.Accumulate(0.5), ng.Eltwise("relu", 0.1)]
        terms = {"bias": random(shape[-1]), "post_ops": post_ops, "old": random(shape)}
        compare("conv", *operands(*layer), shape=shape, **terms, **layer[3])


@pytest.mark.parametrize("seed", range(2))
def test_random_8_bit_layers(seed):
    """Weights of 7 bits, since oneDNN's pair sums saturate without VNNI."""
    for layer, shape in layers(seed, 30):
        a, b = operands(*layer, "uint8", "int8")
        compare("conv", a, b >> 1, shape=shape, dtype="int32", exact=True, a_zero_point=121, **layer[3])
        terms = {"a_scale": 0.02, "b_scale": scales(shape[-1], 0.01), "bias": random(shape[-1])}
        compare("conv", a, b >> 1, shape=shape, **terms, **layer[3])
