"""Runs one call through numgemm and through oneDNN, and compares the two results."""

import numpy as np
import pytest

import numgemm as ng
from peers import onednn
from tests.operands import poisoned
from tests.oracle.bounds import to_float64

# Of each element and, for what cancels, of the typical one. oneDNN's activations are good to about 4e-5.
TOLERANCES = {"float32": 5e-5, "float16": 2**-10, "bfloat16": 2**-7}


def _for_onednn(post_op):
    match post_op:
        case ng.Eltwise():
            return onednn.Eltwise(post_op.name, post_op.alpha or 0.0, post_op.beta or 0.0)
        case ng.Binary():
            return onednn.Binary(post_op.op, post_op.operand)
        case ng.Accumulate():
            return onednn.Accumulate(post_op.scale, post_op.zero_point)
        case ng.Prelu():
            return onednn.Prelu(post_op.slope)


def assert_agree(ours, theirs, exact=False):
    if ours.dtype.name in TOLERANCES:
        tolerance, theirs = TOLERANCES[ours.dtype.name], to_float64(theirs)
        typical = np.median(abs(theirs))
        np.testing.assert_allclose(to_float64(ours), theirs, tolerance, tolerance * typical, equal_nan=False)
    else:
        # An integer that passed through a float may be rounded the other way, but only near a tie.
        differences = abs(ours.astype(np.int64) - theirs)
        assert differences.max() <= (0 if exact else 1)
        assert differences.mean() < 0.01


def compare(name, *arguments, shape, dtype="float32", old=None, exact=False, **options):
    """`name` is "matmul", "conv", "binary" or "sum". `old` is what the result holds before the call."""
    ours, theirs = (poisoned(shape, dtype) if old is None else old.copy() for _ in range(2))
    translated = dict(options, reorder_weights=True) if name == "conv" else dict(options)
    if "post_ops" in options:
        translated["post_ops"] = [*map(_for_onednn, options["post_ops"])]
    try:
        primitive = getattr(onednn, name)(*arguments, theirs, **translated)
    except onednn.Unimplemented:
        if dtype not in ("float16", "bfloat16"):
            raise
        pytest.skip(f"oneDNN has no {dtype} {name} for this processor")
    primitive()
    getattr(ng, name)(*arguments, out=ours, **options)
    assert_agree(ours, theirs, exact)
