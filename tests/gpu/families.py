"""Calls that between them reach each family of portable kernels, in types of at most 32 bits."""

import math

import numgemm as ng
from numgemm.core.formula import SUM
from numgemm.lowering.executable import run_now
from numgemm.lowering.gathers import take
from numgemm.lowering.scans import cumulate
from tests.gpu.recording import RecordingSite

SHAPES = {
    "large": (4096, 4096, 4096),
    "small": (300, 64, 300),
    "thin": (30, 100, 4096),
    "direct": (1, 512, 4096),
    "split": (64, 8192, 64),
}


def _own(x):
    return math.sin(x) * 0.1 if x > 0 else math.floor(x) % 3.0


def product(shape, a_type="float32", b_type="float32", **options):
    m, k, n = SHAPES[shape]
    return lambda site: ng.matmul(site.array((m, k), a_type), site.array((k, n), b_type), **options)


def _layer(site):
    a, b, scale = site.array((4096, 512), "uint8"), site.array((512, 4096), "int8"), site.array((4096,))
    ng.matmul(a, b, a_zero_point=3, b_scale=scale, bias=scale, post_ops=["gelu"], out_dtype="int8")


def _grouped(site):
    b = ng.pack(ng.quantize(site.array((512, 4096)), "uint4", per="column", group_size=32))
    ng.matmul(site.array((1, 512), "bfloat16"), b)


def _narrow_floats(site):
    values, scale = site.array((512, 4096), "float4_e2m1fn"), site.array((16, 4096), "float8_e8m0fnu")
    b = ng.pack(ng.Quantized(values, scale, None, 32, site.array((16, 4096), "float8_e5m2")))
    ng.matmul(site.array((1, 512), "float8_e4m3fn"), b, out_dtype="float8_e4m3fn")


def attention(m, dtype, mask=None, has_options=False):
    def call(site):
        q, k = site.array((8, m, 128), dtype), site.array((2, 4096, 128), dtype)
        options = {"window": (99, 0), "softcap": 50, "sinks": site.array((8,), dtype)} if has_options else {}
        ng.attention(q, k, k, mask=mask and site.array((m, 4096), mask), **options)

    return call


def convolution(shape, taps, outputs, dtype="bfloat16", weights=None, **options):
    def call(site):
        b = site.array((taps, taps, shape[-1] // options.get("groups", 1), outputs), dtype)
        if weights:
            values = site.array((k := math.prod(b.shape[:-1]), outputs), weights)
            groups, size = (k // 32, 32) if weights == "int4" else (1, None)
            b = ng.pack(ng.Quantized(values, site.array((groups, outputs)), None, size))
        ng.conv(site.array(shape, dtype), b, window=taps, padding="same", **options)

    return call


def experts(tokens, chosen, matrices, k, n, dtype="bfloat16", weights=None, **options):
    def call(site):
        b = site.array((matrices, k, n), weights or dtype)
        if weights:
            b = ng.pack(ng.Quantized(b, site.array((matrices, k // 128, n)), None, 128))
        ng.indexed_matmul(
            site.array((tokens, 1, k), dtype), b, site.array((tokens, chosen), "int64"), **options
        )

    return call


def _transposed(x):
    return x.site.export(x.array._replace(strides=x.array.strides[::-1]))


def lowered(lowering, *dtypes):
    return lambda site: run_now(site, lowering, *(site.array((9999,), dtype).array for dtype in dtypes))


FAMILIES = {
    **{shape: product(shape) for shape in SHAPES},
    "halves": product("small", "float16", "float16", post_ops=["swish", _own]),
    "layer": _layer,
    "grouped": _grouped,
    "narrow_floats": _narrow_floats,
    "windows": convolution((8, 64, 64, 256), 3, 256, "float32"),
    "few_outputs": convolution((8, 64, 64, 256), 3, 3, "uint8", a_zero_point=3),
    "depthwise": convolution((8, 64, 64, 96), 7, 96, groups=96, post_ops=["gelu"]),
    "experts": experts(4096, 2, 8, 512, 512, "float32"),
    "one_token": experts(1, 2, 8, 512, 512, weights="int4"),
    "binary": lambda site: ng.binary(
        "div", site.array((9,), "int8"), 3, x_scale=0.1, post_ops=["mish", "pow", _own]
    ),
    "sum": lambda site: ng.sum([site.array((9,), t) for t in ("float32", "bfloat16", "uint8")], [0.1, 2, 3]),
    "turning": lambda site: ng.binary("add", site.array((256, 256)), _transposed(site.array((256, 256)))),
    "column_sums": lambda site: ng.fuse(lambda x: (x * x).sum(0))(site.array((4096, 4096), "bfloat16")),
    "long_lists": lambda site: ng.top_k(site.array((1, 8)), site.array((8, 9999)), 500),
    "take": lambda site: ng.pack(site.array((64, 9), "int8")).take([3, -1]),
    "look_up": lowered(lambda program, *operands: take(program, *operands, 9, 4), "uint8", "uint8", "int32"),
    "cumsum": lowered(lambda program, *operands: cumulate(program, *operands, 0, SUM), "float32", "float32"),
    "reorder": lambda site: ng.reorder(site.array((2, 5, 3, 3)), "nChw8c"),
    "softmax": lambda site: ng.softmax(site.array((9, 99), "bfloat16")),
    "layer_norm": lambda site: ng.layer_norm(site.array((9, 99)), site.array((99,)), site.array((99,))),
    "quantize": lambda site: ng.quantize(site.array((9, 99), "float16"), "uint8", per="row"),
    "prefill": attention(4096, "bfloat16", "bool"),
    "decoding": attention(1, "float32"),
    "top_k": lambda site: ng.top_k(site.array((1, 8)), site.array((8, 9999)), 5),
}


def kernels_of(call, limits):
    site = RecordingSite(limits)
    call(site)
    assert site.kernels
    return list(dict.fromkeys(site.kernels))
