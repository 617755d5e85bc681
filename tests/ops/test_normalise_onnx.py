"""ONNX's node cases for Softmax, LayerNormalization and RMSNormalization."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.ops.onnx_cases import node_cases

pytestmark = pytest.mark.one_isa


def test_softmax(backend):
    cases = list(node_cases("softmax", "Softmax"))
    assert len(cases) > 5
    for case, given, expected in cases:
        result = backend.call(ng.softmax, given["x"], given.get("axis", -1))
        np.testing.assert_allclose(result, expected, case.rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize(
    ("name", "op_type"), [("layer_norm", "LayerNormalization"), ("rms_norm", "RMSNormalization")]
)
def test_norms(backend, name, op_type):
    cases = list(node_cases(op_type.lower(), op_type))
    assert len(cases) > 15
    for case, given, expected in cases:
        terms = [given[term].ravel() for term in "WB" if term in given]
        # ONNX's rows span all axes from `axis` on.
        x, eps = given["X"].reshape(*expected.shape[: given.get("axis", -1)], -1), given.get("epsilon", 1e-5)
        result = backend.call(getattr(ng, name), x, *terms, eps=eps)
        np.testing.assert_allclose(result, expected.reshape(x.shape), case.rtol, case.atol, err_msg=case.name)
        getattr(oracle, name)(x, *terms, eps=eps).check(result)
