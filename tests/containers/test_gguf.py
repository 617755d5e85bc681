"""`from_gguf`, on files that the gguf package writes and against its `dequantize`."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle, specs
from tests.harness import check, refused, tiers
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


@pytest.mark.parametrize("kind", FORMATS)
def test_blocks_stay_narrow_and_mean_what_gguf_says(tmp_path, kind):
    for k, n in [(256, 1), (768, 701)]:
        tensor = random_tensor(tmp_path, kind, k, n)
        q = ng.from_gguf(tensor)
        assert (q.shape, q.dtype.name, q.scale.dtype.name) == ((k, n), *FORMATS[kind][:2])
        assert q.zero_point is None
        found = q.values.astype(np.float32) * q.scale.astype(np.float32).repeat(q.group_size, 0)
        found += 0 if q.offset is None else q.offset.repeat(q.group_size, 0)
        np.testing.assert_array_equal(found, gguf.dequantize(tensor.data, tensor.tensor_type).T)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_3d_tensor_gives_a_stack(tmp_path, kind):
    tensor = written(tmp_path, random_tensor(tmp_path, kind, 512, 3 * 70).data.reshape(3, 70, -1), kind)
    q = ng.from_gguf(tensor)
    assert q.shape == (3, 512, 70) and q.scale.shape == (3, 512 // q.group_size, 70)
    np.testing.assert_array_equal(q.dequantize(), gguf.dequantize(tensor.data, tensor.tensor_type).mT)


@pytest.mark.parametrize("kind", tiers(["MXFP4"], [], FORMATS))
def test_products_with_them(backend, tmp_path, kind):
    q = ng.from_gguf(random_tensor(tmp_path, kind, 512, 45))
    b = specs.Quantized(q.values, q.scale, None, q.group_size, q.offset)
    for a in (random((1, 512)), random((40, 512))):
        check(backend, ng.matmul, oracle.matmul(a, b), a, specs.Packed(b))


@pytest.mark.parametrize(("kind", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_floats_are_views(tmp_path, kind, dtype):
    tensor = written(tmp_path, gguf.quantize(random((5, 7)), gguf.GGMLQuantizationType[kind]), kind)
    b = ng.from_gguf(tensor)
    assert b.dtype.name == dtype and np.shares_memory(b, tensor.data)
    np.testing.assert_array_equal(b.astype(np.float32), gguf.dequantize(tensor.data, tensor.tensor_type).T)


def test_what_it_refuses(tmp_path):
    good, big = random_tensor(tmp_path, "Q8_0", 64, 3), {"endianess": gguf.GGUFEndian.BIG}
    for tensor, mentions in [
        (good._replace(data=good.data[:2]), ["truncated", 136, 204]),
        (good._replace(shape=np.array([32, 3])), ["too long"]),
        (good._replace(shape=np.array([48, 4])), ["K", 48, 32]),
        (written(tmp_path, random(8), "F32"), ["2-D"]),
        (written(tmp_path, random((2, 2, 2, 2)), "F32"), ["2-D", "3-D"]),
        (written(tmp_path, random((2, 84), "uint8"), "Q2_K"), ["Q2_K"]),
        (written(tmp_path, random((2, 3)), "F32", **big), ["big-endian"]),
        (random_tensor(tmp_path, "Q4_0", 64, 3, **big), ["big-endian"]),
    ]:
        with refused(ValueError, "blk.0.weight", *mentions):
            ng.from_gguf(tensor)
    with refused(TypeError, "GGUFReader", "ndarray"):
        ng.from_gguf(random((2, 2)))
