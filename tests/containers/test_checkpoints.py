"""The manual's recipes, against words that are built bit by bit, and against ONNX Runtime."""

import types

import numpy as np
import pytest

from tests import oracle, specs
from tests.operands import array, random, scales
from tests.test_docs import ROOT, script_of

K, N, GROUP = 96, 24, 32


@pytest.fixture(scope="module")
def recipes():
    exec(script_of(ROOT / "docs" / "checkpoints.md"), names := {})
    return types.SimpleNamespace(**names)


def words(x, order=range(8)):
    """Of eight neighbours along the last axis. `order` lists them from the lowest bits."""
    return sum(x[:, i::8].astype(np.uint32) << 4 * place for place, i in enumerate(order)).view(np.int32)


def layer():
    values, zero_point = random((K, N), "uint8", 15), random((K // GROUP, N), "uint8", 15)
    return random((3, K)), values, scales(zero_point.shape).astype(np.float16), zero_point


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("desc_act", [False, True])
def test_gptq(recipes, v2, desc_act):
    x, values, scale, zero_point = layer()
    g_idx = (np.argsort(random(K)) if desc_act else np.arange(K)) // GROUP
    qweight, qzeros = (
        np.ascontiguousarray(words(values.T).T),
        words(zero_point if v2 else (zero_point - 1) % 16),
    )
    b, order = recipes.from_gptq(qweight, qzeros, scale, g_idx, v2)
    by_row = specs.Quantized(array(values, "uint4"), scale[g_idx], zero_point[g_idx], 1)
    oracle.matmul(x, by_row).check(x[..., order] @ b if desc_act else x @ b)


def test_awq(recipes):
    (x, values, scale, zero_point), order = layer(), [0, 2, 4, 6, 1, 3, 5, 7]
    b = recipes.from_awq(words(values, order), words(zero_point, order), scale, GROUP)
    oracle.matmul(x, specs.Quantized(array(values, "uint4"), scale, zero_point, GROUP)).check(x @ b)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(("k", "block_size"), [(128, 32), (70, 32), (48, 16)])
def test_matmul_nbits(recipes, k, block_size, has_zero_points):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    groups, x, helper = -(-k // block_size), random((3, k)), onnx.helper
    held = {"b": random((N, groups, block_size // 2), "uint8"), "scales": scales((N, groups))}
    if has_zero_points:
        held["zero_points"] = random((N, -(-groups // 2)), "uint8")
    sizes = {"K": k, "N": N, "bits": 4, "block_size": block_size}
    node = helper.make_node("MatMulNBits", ["x", *held], ["y"], domain="com.microsoft", **sizes)
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    constants = [onnx.numpy_helper.from_array(value, name) for name, value in held.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "layer", *ends, constants), opset_imports=opsets, ir_version=10
    )
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (expected,) = session.run(None, {"x": x})
    found = x @ recipes.from_matmul_nbits(**held, k=k, block_size=block_size)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_the_gguf_loader_drops_no_tensor(recipes, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer, kind = gguf.GGUFWriter(tmp_path / "experts.gguf", "test"), gguf.GGMLQuantizationType.Q8_0
    stored = {"norm": random(64), "dense": random((5, 64)), "experts": random((3, 5, 64))}
    stored = {name: gguf.quantize(x, kind) for name, x in stored.items()}
    for name, data in stored.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    norm, dense, experts = recipes.load_gguf(tmp_path / "experts.gguf").values()
    found = norm, dense.take(range(5)), experts.unpack().dequantize().mT
    for x, data in zip(found, stored.values(), strict=True):
        np.testing.assert_array_equal(x, gguf.dequantize(data, kind))
