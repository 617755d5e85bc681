"""ONNX's node cases for Attention, as far as they need no more than `attention` takes."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.ops.onnx_cases import node_cases

_LACKING = {"softcap", "left_window_size", "right_window_size", "nonpad_kv_seqlen"}


def applies(given):
    """In 16 bits the reference rounds at every step."""
    return not _LACKING & given.keys() and given["Q"].dtype == np.float32


def by_head(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


@pytest.mark.one_isa
def test_node_cases(backend):
    cases = [case for case in node_cases("attention", "Attention") if applies(case[1])]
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
