"""Bad arguments: the error names the argument and the values, and `out` is left alone."""

import numpy as np
import pytest

import numgemm as ng
from numgemm.cpu import sites as host
from tests.harness import refused
from tests.operands import poisoned, random

A, B, X = (np.ones(shape, np.float32) for shape in [(3, 4), (4, 5), (3, 5)])
A8, B8 = A.astype(np.uint8), B.astype(np.int8)
NIBBLES = random((3, 5), "int4")


def read_only(x):
    x.flags.writeable = False
    return x


def each(cases):
    return pytest.mark.parametrize(
        ("error", "mentions", "changes"), cases, ids=[" ".join(map(str, c[1])) for c in cases]
    )


BAD_OUT = [
    (ValueError, ["out", (5, 3), (3, 5)], {"out": np.zeros((5, 3), np.float32)}),
    (ValueError, ["out", (2, 3, 5)], {"out": np.zeros((2, 3, 5), np.float32)}),
    (ValueError, ["out", "read-only"], {"out": read_only(X.copy())}),
    (
        ValueError,
        ["out", "overlap", (4, 4)],
        {"out": np.lib.stride_tricks.as_strided(X.copy(), (3, 5), (4, 4))},
    ),
    (
        ValueError,
        ["out", "overlap", (0, 4)],
        {"out": np.lib.stride_tricks.as_strided(X.copy(), (3, 5), (0, 4))},
    ),
    (TypeError, ["out", "list"], {"out": X.tolist()}),
    (TypeError, ["out", "complex64"], {"out": X.astype(np.complex64)}),
    (TypeError, ["out", "int4"], {"out": NIBBLES}),
    (TypeError, ["out", "masked"], {"out": np.ma.array(X.copy())}),
    (TypeError, ["out_dtype", "int8", "float32"], {"out_dtype": "int8"}),
    (TypeError, ["out_dtype", "uint4"], {"out_dtype": "uint4", "out": None}),
    (TypeError, ["out_dtype", "float33"], {"out_dtype": "float33", "out": None}),
    (ValueError, ["device", "tpu"], {"device": "tpu"}),
    (TypeError, ["device", 0], {"device": 0}),
]
BAD_POST_OPS = [
    (TypeError, ["post_ops", "relu"], {"post_ops": "relu"}),
    (TypeError, ["post_ops", "None"], {"post_ops": None}),
    (TypeError, ["post_ops", 3], {"post_ops": [3]}),
    (TypeError, ["post_ops", "Accumulate"], {"post_ops": [ng.Accumulate]}),
    (ValueError, ["post_ops", "rleu"], {"post_ops": ["rleu"]}),
    (ValueError, ["post_ops", 33, 32], {"post_ops": ["relu"] * 33}),
    (ValueError, ["post_ops[0]", "out"], {"post_ops": [ng.Accumulate()], "out": None}),
    (ValueError, ["post_ops[1]", (3,), (3, 5)], {"post_ops": ["relu", ng.Binary("add", np.ones(3))]}),
    (ValueError, ["post_ops[0]", (2, 3, 5)], {"post_ops": [ng.Prelu(np.ones((2, 3, 5)))]}),
    (TypeError, ["post_ops[0]", "int4"], {"post_ops": [ng.Binary("add", NIBBLES)]}),
    (TypeError, ["post_ops[0]", "object|None"], {"post_ops": [ng.Binary("add", None)]}),
]
GROUPED = ng.Quantized(B8, np.ones((2, 5), np.float32), group_size=2)


@each(
    [
        *BAD_OUT,
        *BAD_POST_OPS,
        (ValueError, ["a", "b", (3, 4), (3, 5)], {"b": X}),
        (ValueError, ["a", "()"], {"a": 2.0}),
        (ValueError, ["batch", (2, 3, 4), (3, 4, 5)], {"a": np.ones((2, 3, 4)), "b": np.ones((3, 4, 5))}),
        (ValueError, [12], {"a": np.ones((1,) * 11 + (3, 4)), "out": None}),
        (ValueError, ["a", "rectangular"], {"a": [[1, 2], [3]]}),
        (TypeError, ["out", "complex", "float32"], {"a": A.astype(np.complex64)}),
        (TypeError, ["b", "object"], {"b": B.astype(object)}),
        (TypeError, ["b", "U1"], {"b": B.astype("U1")}),
        (TypeError, ["b", "datetime64[s]"], {"b": B8.astype("datetime64[s]")}),
        (TypeError, ["a", "masked"], {"a": np.ma.array(A)}),
        (ValueError, ["bias", (3,), (3, 5)], {"bias": np.ones(3)}),
        (ValueError, ["bias", (1, 3, 5)], {"bias": np.ones((1, 3, 5))}),
        (TypeError, ["bias", "complex128"], {"bias": 1j}),
        (ValueError, ["bias", 10**30], {"a": A8, "b": B8, "bias": 10**30}),
        (ValueError, ["a_scale", (3,), "(M, 1)"], {"a_scale": np.ones(3)}),
        (ValueError, ["a_scale", (3, 4), "K"], {"a_scale": A}),
        (ValueError, ["b_scale", (4, 1), "group_size"], {"b_scale": np.ones((4, 1))}),
        (ValueError, ["out_scale", (3,)], {"out_scale": np.ones(3)}),
        (TypeError, ["a_scale"], {"a_scale": "2"}),
        (TypeError, ["a_zero_point", "float32"], {"a_zero_point": 0}),
        (TypeError, ["b_zero_point", 1.5], {"b": B8, "b_zero_point": 1.5}),
        (TypeError, ["out_zero_point", "float64"], {"out_zero_point": np.ones(5)}),
        (ValueError, ["a_zero_point", 256, "uint8"], {"a": A8, "a_zero_point": 256}),
        (ValueError, ["b_zero_point", -129, "int8"], {"b": B8, "b_zero_point": np.array([0, 0, -129, 0, 0])}),
        (ValueError, ["b_zero_point", 8, "int4"], {"b": random((4, 5), "int4"), "b_zero_point": 8}),
        (ValueError, ["a_zero_point", (3,), "(M, 1)"], {"a": A8, "b": B8, "a_zero_point": A8[:, 0]}),
        (ValueError, ["a_scale"], {"a": ng.Quantized(A8, 2.0), "a_scale": 2.0}),
        (ValueError, ["b_zero_point"], {"b": ng.Quantized(B8, 2.0, 1), "b_zero_point": 1}),
        (ValueError, ["b_scale", "group_size"], {"b": ng.Quantized(B8, np.ones((4, 1)))}),
        (ValueError, ["group_size", "int16"], {"a": A8.astype("int16"), "b": GROUPED}),
        (ValueError, ["group_size", "b"], {"a": GROUPED, "b": X.T, "out": None}),
    ]
)
def test_matmul(error, mentions, changes):
    keywords = {"a": A, "b": B, "out": poisoned((3, 5), "float32")} | changes
    with refused(error, *mentions, out=keywords["out"]):
        ng.matmul(keywords.pop("a"), keywords.pop("b"), **keywords)


def test_packed_operands():
    with refused(TypeError, "a", "PackedMatrix"):
        ng.matmul(ng.pack(A), B)
    with refused(ValueError, "b_scale"):
        ng.matmul(A, ng.pack(ng.Quantized(B8, 2.0)), b_scale=2.0)
    with refused(ValueError, (3, 5), (4, 5)):
        ng.matmul(X, ng.pack(B))
    with refused(TypeError, "x", "PackedMatrix"):
        ng.binary("add", ng.pack(B), B)
    with refused(TypeError, "y", "Quantized"):
        ng.binary("add", B, GROUPED)


@each(
    [
        *BAD_OUT,
        *BAD_POST_OPS,
        (ValueError, ["op", "pow"], {"op": "pow"}),
        (TypeError, ["op", "add"], {"op": np.add}),
        (ValueError, ["x", "y", (3, 5), (3, 4)], {"y": A}),
        (ValueError, [12], {"y": np.ones((1,) * 13), "out": None}),
        (TypeError, ["uint64", "int8"], {"x": X.astype(np.uint64), "y": X.astype(np.int8)}),
        (TypeError, ["y", "int4"], {"y": NIBBLES}),
        (TypeError, ["y", "complex128"], {"y": 1j}),
        (ValueError, ["y", 2**63], {"x": X.astype(np.int64), "y": 2**63}),
        (ValueError, ["y", 2**62, "uint8"], {"op": "mul", "x": X.astype(np.uint8), "y": 2**62}),
        (ValueError, ["y", -1, "uint64"], {"x": X.astype(np.uint64), "y": -1}),
        (ValueError, ["x_scale", (5,)], {"x_scale": np.ones(5)}),
    ]
)
def test_binary(error, mentions, changes):
    keywords = {"op": "add", "x": X, "y": X, "out": poisoned((3, 5), "float32")} | changes
    with refused(error, *mentions, out=keywords["out"]):
        ng.binary(keywords.pop("op"), keywords.pop("x"), keywords.pop("y"), **keywords)


@each(
    [
        *BAD_OUT,
        (TypeError, ["arrays", "np.sum"], {"arrays": X}),
        (ValueError, ["arrays", "empty"], {"arrays": []}),
        (ValueError, ["arrays[1]", (5,), (3, 5)], {"arrays": [X, X[0]]}),
        (TypeError, ["arrays[1]", "complex64"], {"arrays": [X, X.astype(np.complex64)]}),
        (ValueError, ["scales", 3, 2], {"scales": [1, 2, 3]}),
        (ValueError, ["scales", 0, 2], {"scales": []}),
        (ValueError, ["scales", "()"], {"scales": 2.0}),
        (TypeError, ["scales", "None"], {"scales": [1, None]}),
        (ValueError, ["scales[1]", (3, 5)], {"scales": [1, X]}),
    ]
)
def test_sum(error, mentions, changes):
    keywords = {"arrays": [X, X], "out": poisoned((3, 5), "float32")} | changes
    with refused(error, *mentions, out=keywords["out"]):
        ng.sum(keywords.pop("arrays"), **keywords)


@each(
    [
        (ValueError, ["transa", "X"], {"transa": "X"}),
        (ValueError, ["order", "K"], {"order": "K"}),
        (ValueError, ["m", -1], {"m": -1}),
        (TypeError, ["k", 4.0], {"k": 4.0}),
        (ValueError, ["lda", 3, 4], {"lda": 3}),
        (ValueError, ["ldb", 3, 4], {"transb": "T", "ldb": 3}),
        (ValueError, ["ldc", 2, 3], {"order": "F", "lda": 3, "ldb": 4, "ldc": 2}),
        (ValueError, ["a", 12], {"lda": 5}),
        (ValueError, ["b", 20], {"offset_b": 1}),
        (ValueError, ["c", 15], {"ldc": np.int64(2**63 - 1)}),
        (ValueError, ["offset_a", -1], {"offset_a": -1}),
        (ValueError, ["a", 12], {"batch": 2}),
        (ValueError, ["a", -12], {"batch": 2, "stride_a": -12}),
        (ValueError, ["a", 12], {"batch": 5, "stride_a": 2**62}),
        (ValueError, ["c", "overlap"], {"batch": 2, "stride_a": 0, "stride_b": 0, "stride_c": 0}),
        (ValueError, ["stride_a", "batch"], {"stride_a": 12}),
        (ValueError, ["a", (3, 4)], {"a": A}),
        (ValueError, ["c", "read-only"], {"c": read_only(np.zeros(15))}),
        (TypeError, ["c", "list"], {"c": [0.0] * 15}),
        (TypeError, ["alpha", "None"], {"alpha": None}),
        (ValueError, ["bias", 4], {"bias": np.ones(4), "bias_mask": 0b10}),
        (ValueError, ["bias_mask", "0b100"], {"bias": np.ones(15), "bias_mask": 0b100}),
        (TypeError, ["c_zero_point", 0.5], {"c_zero_point": 0.5}),
        (ValueError, ["post_ops", 33], {"post_ops": ["relu"] * 33, "beta": 1}),
    ]
)
def test_gemm(error, mentions, changes):
    keywords = {
        "transa": "N",
        "transb": "N",
        "m": 3,
        "n": 5,
        "k": 4,
        "a": A.ravel(),
        "lda": 4,
        "b": B.ravel(),
    }
    keywords |= {"ldb": 5, "c": poisoned((15,), "float32"), "ldc": 5} | changes
    with refused(error, *mentions, out=keywords["c"]):
        ng.gemm(**keywords)


@each(
    [
        (ValueError, ["clip", 2, 1], lambda: ng.Eltwise("clip", 2, 1)),
        (ValueError, ["soft_relu", "alpha", 0], lambda: ng.Eltwise("soft_relu", 0)),
        (ValueError, ["tanh", "alpha", 2], lambda: ng.Eltwise("tanh", 2)),
        (TypeError, ["alpha", "x"], lambda: ng.Eltwise("relu", "x")),
        (ValueError, ["op", "xor"], lambda: ng.Binary("xor", 1)),
        (TypeError, ["zero_point", 0.5], lambda: ng.Accumulate(1, 0.5)),
        (ValueError, ["b", (5,)], lambda: ng.pack(X[0])),
        (TypeError, ["b", "complex128"], lambda: ng.pack([[1j]])),
        (TypeError, ["dtype", "int16"], lambda: ng.quantize(X, "int16", per="row")),
        (ValueError, ["per", "channel"], lambda: ng.quantize(X, per="channel")),
        (ValueError, ["group_size", "row"], lambda: ng.quantize(X, per="row", group_size=2)),
        (ValueError, ["group_size", 0], lambda: ng.quantize(X, per="column", group_size=0)),
        (
            ValueError,
            ["group_size", (1, 1, 3, 5)],
            lambda: ng.quantize(X[None, None], per="column", group_size=2),
        ),
        (TypeError, ["values", "float32"], lambda: ng.Quantized(X, 1.0)),
        (ValueError, ["scale", (3, 5), (2, 5)], lambda: ng.Quantized(B8, X, group_size=2)),
        (ValueError, ["zero_point", 200], lambda: ng.Quantized(B8, 1.0, 200)),
        (ValueError, ["layout", "nhwc"], lambda: ng.reorder(X, "nhwc")),
        (ValueError, ["layout", "aB0b"], lambda: ng.reorder(X, "aB0b")),
        (ValueError, ["layout", "nChw8c", (3, 5)], lambda: ng.reorder(X, "nChw8c")),
        (ValueError, ["data", (3, 5), (3, 1, 8)], lambda: ng.BlockedArray(X, (3, 5), "aB8b")),
        (TypeError, ["reorder"], lambda: ng.matmul(ng.BlockedArray(X[:, None], (3, 5), "aB5b"), X.T)),
        (ValueError, ["shape", -1], lambda: ng.TensorDesc((-1, 2), "int8")),
        (TypeError, ["dtype", "complex64"], lambda: ng.TensorDesc((1, 2), "complex64")),
        (ValueError, ["mask", "0b100"], lambda: ng.get_strides(0b100, (2, 3))),
    ]
)
def test_everything_else(error, mentions, changes):
    with refused(error, *mentions):
        changes()


def test_a_missing_device_says_what_to_install():
    assert issubclass(ng.DeviceError, RuntimeError)
    assert ng.devices()[0] == "cpu"
    with refused(ng.DeviceError, "cuda|CUDA"):
        ng.matmul(A, B, device="cuda:99")


def test_a_result_that_only_overcommitted_memory_could_hold(monkeypatch):
    monkeypatch.setattr(host, "_PHYSICAL_BYTES", 10**5)
    with refused(MemoryError, (307, 307), "float32"):
        ng.matmul(np.ones((307, 1), np.float32), np.ones((1, 307), np.float32))


def test_a_result_that_cannot_be_allocated():
    for size in (2**22, 2**40):
        tall = np.broadcast_to(np.float32(1), (size, 1))
        with pytest.raises(MemoryError):
            ng.matmul(tall, tall.T)
        with pytest.raises(MemoryError):
            ng.binary("add", tall, tall.T)
