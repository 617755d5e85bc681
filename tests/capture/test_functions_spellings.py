"""dpnp's and CuPy's functions, and the array API's, count as NumPy's. These also run on NumPy 1."""

import sys
import types

import numpy as np
import pytest

import numgemm as ng
from numgemm.capture import library
from tests.capture.agreeing import assert_alike, normal

X = normal(3, 4, dtype="float32")


def spelled(xp):
    def function(x):
        powers = xp.exp(x - xp.max(x, axis=1, keepdims=True))
        kept = xp.where(xp.abs(x) > 0.5, powers, xp.zeros_like(x)) + xp.arange(4, dtype=xp.float32)
        return (
            xp.maximum(kept, 0) / xp.linalg.norm(x) + xp.asarray(x, dtype=xp.float32).dot(xp.ones(4, "f4"))[0]
        )

    return function


@pytest.mark.one_isa
def test_a_device_librarys_functions(backend):
    name = {"cuda": "cupy", "sycl": "dpnp"}.get(backend.device, "numpy")
    xp = pytest.importorskip(name)
    result = ng.fuse(spelled(xp))(xp.asarray(X))
    assert type(result) is xp.ndarray
    assert_alike(backend.to_host(result), spelled(np)(X))
    if hasattr(xp, "get_array_module"):
        result = ng.fuse(lambda x: spelled(xp.get_array_module(x))(x))(xp.asarray(X))
        assert_alike(backend.to_host(result), spelled(np)(X))
    with pytest.raises(TypeError, match="uses sort, which has no fused form"):
        ng.fuse(lambda x: xp.sort(x))(xp.asarray(X))


@pytest.mark.one_isa
def test_a_device_librarys_complex_arrays(backend):
    xp = pytest.importorskip({"cuda": "cupy", "sycl": "dpnp"}.get(backend.device, "numpy"))
    fused, z = ng.fuse(lambda z: xp.conj(z[::-1])), normal(3, 4, dtype="complex64")
    for _ in range(2):
        assert_alike(backend.to_host(fused(xp.asarray(z).T)), z.T[::-1].conj())


@pytest.fixture
def cupy(monkeypatch):
    """Its ufuncs are no NumPy's, its other functions are Python's, and none of them works."""
    module, linalg = types.ModuleType("cupy"), types.ModuleType("cupy.linalg")
    ufunc = type("ufunc", (), {"__module__": "cupy._core._kernel", "__call__": lambda *given: 1 / 0})
    vars(module).update(
        {name: ufunc() for name in ("exp", "abs", "maximum")}, float32=np.float32, linalg=linalg
    )
    for owner, names in (
        (module, "max where zeros_like arange asarray ones get_array_module"),
        (linalg, "norm"),
    ):
        for name in names.split():
            exec(f"def {name}(*given, **named): 1 / 0", vars(owner))
        monkeypatch.setitem(sys.modules, owner.__name__, owner)
    module.ndarray = type("ndarray", (), {})
    library._names_in.cache_clear()
    yield module
    library._names_in.cache_clear()


def test_cupys_functions_on_a_mock(cupy):
    assert_alike(ng.fuse(spelled(cupy))(X), spelled(np)(X))
    assert_alike(ng.fuse(lambda x: spelled(cupy.get_array_module(x))(x))(X), spelled(np)(X))


def test_the_array_apis_namespace():
    def function(x):
        xp = x.__array_namespace__()
        first, second, _ = xp.unstack(xp.permute_dims(xp.astype(x, xp.float64), (1, 0)), axis=1)
        joined = xp.concat([xp.atan2(first, second), xp.pow(xp.clip(first, min=0), 2)])
        return joined * xp.linalg.vector_norm(first) - xp.vecdot(first, second), xp.isdtype(
            x.dtype, "real floating"
        )

    first, second, _ = X.astype(float)
    joined = np.r_[np.arctan2(first, second), first.clip(0) ** 2]
    assert_alike(ng.fuse(function)(X), (joined * np.linalg.norm(first) - first @ second, np.True_))
