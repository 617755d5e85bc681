"""Calls that reach every family of kernels, with the types and formulas that need most registers."""

import numgemm as ng
from tests.gpu.families import FAMILIES, SHAPES, attention, convolution, experts, product


def _four_bits(shape, a_type):
    def call(site):
        m, k, n = SHAPES[shape]
        b = ng.pack(ng.quantize(site.array((k, n)), "uint4", per="column", group_size=32))
        ng.matmul(site.array((m, k), a_type), b)

    return call


def _layer(shape):
    def call(site):
        m, k, n = SHAPES[shape]
        a, b, row, column = (
            site.array((m, k), "uint8"),
            site.array((k, n), "int8"),
            site.array((m, 1)),
            site.array((n,)),
        )
        post_ops = ["gelu", ng.Binary("add", site.array((m, n), "float16"))]
        ng.matmul(
            a,
            b,
            a_zero_point=3,
            a_scale=row,
            b_scale=column,
            bias=column,
            post_ops=post_ops,
            out_dtype="int8",
        )

    return call


def _rows(function, dtype, **options):
    return lambda site: function(site.array((9, 99), dtype), **options)


def _products(shape):
    types = ["float16", "bfloat16", "float8_e4m3fn", "int8", "int64", "float64"]
    return {
        **{f"{shape} {name}": product(shape, name, name) for name in types},
        **{f"{shape} {name} by uint4": _four_bits(shape, name) for name in ("bfloat16", "int8")},
        f"{shape} layer": _layer(shape),
    }


CALLS = FAMILIES | _products("large") | _products("direct")
CALLS |= {
    "softmax float64": _rows(ng.softmax, "float64"),
    "prefill float64": attention(4096, "float64"),
    "prefill with all options": attention(4096, "float32", "bool", has_options=True),
}
RARE_CALLS = _products("small") | _products("thin") | _products("split")
RARE_CALLS |= {
    f"convolution {shape} {outputs} {groups} {name}": convolution(shape, 3, outputs, name, groups=groups)
    for shape, outputs, groups in [
        ((8, 64, 64, 256), 256, 1),
        ((1, 5, 5, 64), 64, 1),
        ((8, 64, 64, 64), 3, 1),
        ((8, 64, 64, 64), 64, 64),
        ((8, 64, 64, 64), 64, 16),
    ]
    for name in ("float32", "int8", "float64")
}
RARE_CALLS |= {
    f"experts {tokens} {name} {weights}": experts(tokens, 2, 8, 512, 512, name, weights)
    for tokens in (1, 12, 4096)
    for name, weights in [("float32", None), ("float64", None), ("bfloat16", "int4"), ("int8", "int4")]
}
RARE_CALLS |= {
    f"attention {m} {name} {mask}": attention(m, name, mask)
    for m in (1, 4096)
    for name in ("float32", "float16", "float64")
    for mask in (None, "bool", "float32")
}
RARE_CALLS |= {
    f"{function.__name__} {name}": _rows(function, name, **options)
    for function, options in [
        (ng.softmax, {}),
        (ng.layer_norm, {}),
        (ng.rms_norm, {}),
        (ng.quantize, {"per": "row"}),
    ]
    for name in ("float32", "bfloat16", "float16", "float64")
}
