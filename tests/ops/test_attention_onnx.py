"""ONNX's node cases for Attention, as far as they need no more than `attention` takes."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle

_LACKING = {"softcap", "left_window_size", "right_window_size", "nonpad_kv_seqlen"}


def node_cases():
    """Importing an operator's module records its cases, where ONNX's own collector would make all."""
    pytest.importorskip("onnx.backend.test.case.node.attention")
    import onnx
    from onnx.backend.test.case.node import _NodeTestCases

    for case in _NodeTestCases:
        node, (inputs, outputs) = case.model.graph.node[0], case.data_sets[0]
        if node.op_type == "Attention":
            given = dict(zip(filter(None, node.input), inputs, strict=True))
            given |= {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
            # In 16 bits the reference rounds at every step.
            if not _LACKING & given.keys() and given["Q"].dtype == np.float32:
                yield case, given, outputs[0]


def by_head(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


@pytest.mark.one_isa
def test_node_cases(backend):
    cases = list(node_cases())
    assert len(cases) > 30
    for case, given, expected in cases:
        q = by_head(given["Q"], given.get("q_num_heads"))
        k, v = (by_head(given[name], given.get("kv_num_heads")) for name in "KV")
        mask, causal, past = given.get("attn_mask"), bool(given.get("is_causal")), 0
        if "past_key" in given:
            past = given["past_key"].shape[2]
            k, v = np.concatenate([given["past_key"], k], 2), np.concatenate([given["past_value"], v], 2)
        if causal:  # ONNX's first row sees the past and one more key, so the last may not see them all
            n = past + q.shape[2]
            k, v, mask = k[:, :, :n], v[:, :, :n], None if mask is None else mask[..., :n]
        options = {"mask": mask, "causal": causal, "scale": given.get("scale")}
        result = backend.call(ng.attention, q, k, v, **options)
        np.testing.assert_allclose(
            result, by_head(expected, q.shape[1]), case.rtol, case.atol, err_msg=case.name
        )
        oracle.attention(q, k, v, **options).check(result)
