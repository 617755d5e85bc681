"""Tensors of random blocks, in files that the gguf package writes."""

import numpy as np
import pytest

from tests import specs
from tests.operands import random

gguf = pytest.importorskip("gguf")

# The values' type, the scales' type, and where a block has float16 fields.
FORMATS = {
    "Q8_0": ("int8", "float16", [0]),
    "Q4_0": ("int4", "float16", [0]),
    "Q4_1": ("uint4", "float16", [0, 2]),
    "Q5_0": ("int8", "float16", [0]),
    "Q5_1": ("int8", "float16", [0, 2]),
    "Q4_K": ("uint4", "float32", [0, 2]),
    "Q5_K": ("int8", "float32", [0, 2]),
    "Q6_K": ("int8", "float32", [208]),
    "MXFP4": ("float4_e2m1fn", "float8_e8m0fnu", []),
    "Q2_K": ("uint4", "float32", [80, 82]),
    "Q3_K": ("int4", "float32", [108]),
    "IQ4_NL": ("int8", "float16", [0]),
    "IQ4_XS": ("int8", "float32", [0]),
}


def written(folder, data, kind, **options):
    writer = gguf.GGUFWriter(path := folder / f"{kind}-{data.shape}.gguf", "test", **options)
    writer.add_tensor("blk.0.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf.GGUFReader(path).tensors[0]


def random_tensor(folder, kind, k, n, **options):
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random((n * k // length, size), "uint8")
    for start in FORMATS[kind][2]:
        blocks[:, start : start + 2] = random((len(blocks), 1), "float16").view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] %= 140
    return written(folder, blocks.reshape(n, -1), kind, **options)


def spec_of(q):
    return specs.Quantized(q.values, q.scale, None, q.group_size, q.offset)
