"""ONNX's node cases for Conv, ConvInteger and QLinearConv, whose arrays have their channels first."""

import numpy as np
import pytest

import numgemm as ng
from tests.ops.onnx_cases import node_cases

pytestmark = [pytest.mark.one_isa, pytest.mark.slow]


def convolved(backend, given, **options):
    a, b = np.moveaxis(given["x"], 1, -1), np.moveaxis(given.get("W", given.get("w")), (0, 1), (-1, -2))
    stride, rank = given.get("strides", 1), a.ndim - 2
    padding = np.reshape(given.get("pads", [0] * 2 * rank), (2, rank)).T
    if given.get("auto_pad") == b"SAME_LOWER":  # The odd element comes before.
        totals = (-(-np.array(a.shape[1:-1]) // stride) - 1) * stride + b.shape[:-2] - a.shape[1:-1]
        padding = np.stack([totals - totals // 2, totals // 2], 1)
    options |= {"stride": stride, "padding": padding.tolist(), "groups": given.get("group", 1)}
    return np.moveaxis(backend.call(ng.conv, a, b, dilation=given.get("dilations", 1), **options), -1, 1)


def test_conv(backend):
    cases = list(node_cases("conv", "Conv"))
    assert len(cases) > 5
    for case, given, expected in cases:
        np.testing.assert_allclose(
            convolved(backend, given), expected, case.rtol, case.atol, err_msg=case.name
        )


def test_conv_integer(backend):
    cases = list(node_cases("convinteger", "ConvInteger"))
    assert len(cases) > 1
    for case, given, expected in cases:
        terms = {
            "a_zero_point": given["x_zero_point"],
            "b_zero_point": given.get("w_zero_point", given.get("w_zero_points")),
        }
        np.testing.assert_array_equal(convolved(backend, given, **terms), expected, case.name, strict=True)


def test_qlinear_conv(backend):
    cases = list(node_cases("qlinearconv", "QLinearConv"))
    assert cases
    for case, given, expected in cases:
        terms = {
            f"{ours}_{term}": given[f"{theirs}_{term}"]
            for ours, theirs in (("a", "x"), ("b", "w"), ("out", "y"))
            for term in ("scale", "zero_point")
        }
        result = convolved(backend, given, out_dtype=expected.dtype, **terms)
        np.testing.assert_array_equal(result, expected, case.name, strict=True)
