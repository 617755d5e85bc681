"""`from_gguf`, on files that the gguf package writes and against its `dequantize`."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle, specs
from tests.gguf_tensors import FORMATS, random_tensor, spec_of, written
from tests.harness import check, refused, tiers
from tests.operands import random

gguf = pytest.importorskip("gguf")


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


@pytest.mark.parametrize("kind", tiers([], ["MXFP4"], FORMATS))
def test_products_with_their_arrays(backend, tmp_path, kind):
    b = spec_of(ng.from_gguf(random_tensor(tmp_path, kind, 512, 45)))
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
        (written(tmp_path, random((2, 66), "uint8"), "IQ2_XXS"), ["IQ2_XXS"]),
        (written(tmp_path, random((2, 3)), "F32", **big), ["big-endian"]),
        (random_tensor(tmp_path, "Q4_0", 64, 3, **big), ["big-endian"]),
    ]:
        with refused(ValueError, "blk.0.weight", *mentions):
            ng.from_gguf(tensor)
    with refused(TypeError, "GGUFReader", "ndarray"):
        ng.from_gguf(random((2, 2)))
