"""A user's program, written against the release. test_release.py runs its halves on two versions."""

import inspect
import json
import math
import pickle
from pathlib import Path

import ml_dtypes
import numba
import numpy as np

import numgemm as ng


@numba.njit(cache=True)
def affine(x, bias):
    return ng.matmul(ng.matmul(x, x), x, bias)


def call_compiled_code():
    for n in (3, 70):
        assert (affine(np.ones((n, n), np.float32), np.ones(n, np.float32)) == n * n + 1).all()
    return len(affine.stats.cache_hits)


def signatures():
    """Each public name, with its parameters if it can be called."""
    found = {name: getattr(ng, name) for name in ng.__all__}
    for name, kind in [*found.items()]:
        if isinstance(kind, type) and not issubclass(kind, Exception):
            members = (x for x in dir(kind) if not x.startswith("_") or x in vars(kind) and x == "__call__")
            found |= {f"{name}.{member}": getattr(kind, member) for member in members}

    def parameters(x):
        if not inspect.isfunction(x) and not (isinstance(x, type) and not issubclass(x, Exception)):
            return None
        return [(p.name, p.kind.name, repr(p.default)) for p in inspect.signature(x).parameters.values()]

    return json.loads(json.dumps({name: parameters(x) for name, x in found.items()}))


def every_kind_of_step(v):
    v = abs(v) / 64 + 1
    library = math.sin(v) + math.log2(v) + math.erf(v) + math.tanh(v) + math.exp(-v) + v**1.5 + math.sqrt(v)
    return library + math.floor(v) + math.fmod(v, 3) if v > 1.25 else -v


def use(stored):
    if isinstance(stored, ng.MatmulPlan):
        a, b = (np.arange(math.prod(shape)).reshape(shape) % 7 for shape in ((4, 5), (5, 3)))
        return stored(a.astype("uint8"), b.astype("int8"), a_scale=0.5)
    a = np.arange(3 * 70, dtype=np.float32).reshape(3, 70) % 5
    return ng.matmul(a, stored, out_dtype="float32")


def store():
    w = np.random.default_rng(0).standard_normal((70, 37), np.float32)
    quantized = [ng.quantize(w, per="column"), ng.quantize(w, "uint4", per="column", group_size=32)]
    descriptors = [ng.TensorDesc((ng.RUNTIME, 5), "uint8"), ng.TensorDesc((5, 3), "int8")]
    plan = ng.MatmulPlan(
        *descriptors,
        ng.TensorDesc((ng.RUNTIME, 3), "float32"),
        a_scale=ng.TensorDesc((), "float32"),
        a_zero_point=2,
        post_ops=["gelu", ng.Binary("mul", np.float32([1, 2, 3])), ng.Prelu(0.5), every_kind_of_step],
    )
    things = [*quantized, *map(ng.pack, [*quantized, w.astype(ml_dtypes.bfloat16)]), plan]
    Path("stored.pickle").write_bytes(pickle.dumps([(x, use(x)) for x in things]))


def reopen():
    for stored, result in pickle.loads(Path("stored.pickle").read_bytes()):
        np.testing.assert_allclose(use(stored), result, rtol=1e-5, atol=1e-4)
        print(type(stored).__name__)
