"""ONNX's node cases for Attention, as far as they need no more than `attention` takes."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.ops.onnx_cases import node_cases


def applies(given):
    """In 16 bits the reference rounds at every step."""
    return "nonpad_kv_seqlen" not in given and given["Q"].dtype == np.float32


def by_head(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def aligned(q, k, v, mask, past):
    """ONNX's first row stands just after the past. Ours does too, given more rows or hidden keys."""
    m, n = q.shape[2], k.shape[2]
    rows, keys = max(n - past - m, 0), max(past + m - n, 0)
    q, k, v = (
        np.pad(x, [(0, 0), (0, 0), (0, more), (0, 0)]) for x, more in [(q, rows), (k, keys), (v, keys)]
    )
    if mask is None and not keys:
        return q, k, v, None
    mask = np.broadcast_to(True if mask is None else mask, (*q.shape[:2], m, n))
    hidden = False if mask.dtype == bool else -np.inf
    return q, k, v, np.pad(mask, [(0, 0), (0, 0), (0, rows), (0, keys)], constant_values=hidden)


@pytest.mark.one_isa
def test_node_cases(backend):
    cases = [case for case in node_cases("attention", "Attention") if applies(case[1])]
    assert len(cases) > 30 and any(given.get("softcap") for _, given, _ in cases)
    for case, given, expected in cases:
        q = by_head(given["Q"], given.get("q_num_heads"))
        k, v = (by_head(given[name], given.get("kv_num_heads")) for name in "KV")
        mask, causal, past = given.get("attn_mask"), bool(given.get("is_causal")), 0
        if "past_key" in given:
            past = given["past_key"].shape[2]
            k, v = np.concatenate([given["past_key"], k], 2), np.concatenate([given["past_value"], v], 2)
        sides = [given.get(f"{side}_window_size", -1) for side in ("left", "right")]
        options = {"scale": given.get("scale"), "softcap": given.get("softcap") or None}
        if causal or max(sides) >= 0:
            q, k, v, mask = aligned(q, k, v, mask, past)
            options |= {"causal": causal, "window": [None if side < 0 else side for side in sides]}
        options["mask"] = mask
        expected = by_head(expected, q.shape[1])
        result = backend.call(ng.attention, q, k, v, **options)
        np.testing.assert_allclose(
            result[:, :, : expected.shape[2]], expected, case.rtol, case.atol, err_msg=case.name
        )
        oracle.attention(q, k, v, **options).check(result)
