"""An array that means more than its numbers, or that lies out of reach, is refused wherever it comes in."""

import numpy as np
import pytest

import numgemm as ng
from tests.harness import refused

X, BYTES = np.float32([[1, 2], [3, 4]]), np.int8([[1, 2], [3, 4]])
SQUARE = ng.TensorDesc((2, 2), "float32")
times = ng.fuse(lambda x, y: x * y)


def gemm(a=None, c=None, **options):
    a, c = X.ravel() if a is None else a, np.zeros(4, np.float32) if c is None else c
    return ng.gemm("N", "N", 2, 2, 2, a, 2, X.ravel(), 2, c, 2, **options)


# Each is given a function that makes an array of some type from a plain one.
DOORS = {
    "a": lambda f: ng.matmul(f(X), X),
    "b": lambda f: ng.matmul(X, f(X)),
    "bias": lambda f: ng.matmul(X, X, bias=f(X)),
    "scale": lambda f: ng.matmul(X, X, b_scale=f(X[:1])),
    "post-op": lambda f: ng.matmul(X, X, post_ops=[ng.Binary("add", f(X))]),
    "complex": lambda f: ng.matmul(f(X * 1j), X),
    "list": lambda f: ng.matmul([[f(X), f(X)]], X),
    "top_k": lambda f: ng.top_k(X, f(X), 1)[0],
    "einsum": lambda f: ng.einsum("ij,jk", X, f(X)),
    "tensordot": lambda f: ng.tensordot(f(X), X, 1),
    "binary": lambda f: ng.binary("add", f(X), f(X)),
    "sum": lambda f: ng.sum([X, f(X)]),
    "weight": lambda f: ng.rms_norm(X, f(X)),
    "fuse": lambda f: times(f(X), f(X)),
    "pack": lambda f: ng.pack(f(X)).unpack(),
    "quantize": lambda f: ng.quantize(f(X), per="row").values,
    "Quantized": lambda f: ng.Quantized(BYTES, f(X)).dequantize(),
    "reorder": lambda f: ng.reorder(f(X), "plain"),
}
# These compile for long, so only their refusals are tried.
MORE_DOORS = {
    "mask": lambda f: ng.attention(X, X, X, mask=f(X)),
    "gemm": lambda f: gemm(f(X.ravel())),
    "plan": lambda f: ng.MatmulPlan(SQUARE, SQUARE, SQUARE, b_scale=f(X[:1])),
}


def with_units(x):
    return x * pytest.importorskip("astropy.units").km


def with_pint(x):
    return pytest.importorskip("pint").Quantity(x, "km")


class Modular(np.ndarray):
    def __add__(self, other):
        return np.add(self, other) % 3


class Dispatching(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


class GivesMasks:
    def __init__(self, x):
        self.dtype, self.__array__ = x.dtype, lambda *_, **__: np.ma.array(x)


class OnAGpu:
    """As a JAX array of a type that `__cuda_array_interface__` cannot spell."""

    def __init__(self, x):
        self.shape, self.dtype = x.shape, x.dtype

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, *arguments, **options):
        raise AssertionError("it was copied to the host")


def in_xarray(x):
    return pytest.importorskip("xarray").DataArray(with_pint(x))


def in_dask(x):
    lazy = pytest.importorskip("dask.array").from_array(x)
    return lazy.map_blocks(with_units, meta=with_units(x[:0]))


def changed_tensor(x):
    torch = pytest.importorskip("torch")

    class Logarithms(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            function = torch.logaddexp if function is torch.add else function
            return super().__torch_function__(function, types, arguments, options)

    return torch.tensor(x).as_subclass(Logarithms)


REFUSED = {
    "astropy": (with_units, ["units", "value"]),
    "pint": (with_pint, ["units", "magnitude"]),
    "masked": (np.ma.array, ["masked", "filled"]),
    "matrix": (lambda x: x.view(np.matrix), ["matrix", "np.asarray"]),
    "operator": (lambda x: x.view(Modular), ["Modular", "np.asarray"]),
    "ufunc": (lambda x: x.view(Dispatching), ["Dispatching", "np.asarray"]),
    "gives masks": (GivesMasks, ["masked"]),
    "xarray": (in_xarray, ["units"]),
    "dask": (in_dask, ["block", "units"]),
    "tensor": (changed_tensor, ["Logarithms", "as_subclass"]),
    "gpu": (OnAGpu, ["from_dlpack", "np.asarray"]),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_refused_at_every_door(kind):
    make, mentions = REFUSED[kind]
    for door in (DOORS | MORE_DOORS).values():
        with refused(TypeError, *mentions):
            door(make)


@pytest.mark.parametrize("door", DOORS)
def test_harmless_subclasses_work_and_a_warm_call_still_refuses(door, tmp_path):
    def mapped(x):
        np.save(path := tmp_path / f"{len([*tmp_path.iterdir()])}.npy", x)
        return np.load(path, mmap_mode="r")

    expected = DOORS[door](np.array)
    for make in (lambda x: x.view(Tagged), mapped, mapped):
        np.testing.assert_array_equal(DOORS[door](make), expected)
    with refused(TypeError, "Modular"):
        DOORS[door](lambda x: x.view(Modular))


def test_as_out_as_a_number_and_in_a_closure():
    out, metres = np.zeros((2, 2), np.float32).view(np.matrix), with_units(X)
    with refused(TypeError, "out", "matrix", out=out):
        ng.matmul(X, X, out=out)
    with refused(TypeError, "c", "units"):
        gemm(c=with_units(X.ravel()))
    with refused(TypeError, "alpha", "masked"):
        gemm(alpha=np.ma.masked)
    with refused(TypeError, "y", "units"):
        ng.binary("add", X, metres[0, 0])
    with refused(TypeError, "units"):
        ng.fuse(lambda x: x + metres)(X)
    with refused(TypeError, "indices", "masked"):
        ng.pack(X).take([np.ma.array([0, 1], mask=[0, 1])])


def test_harmless_tensors_work():
    torch = pytest.importorskip("torch")
    tagged = torch.tensor(X).as_subclass(type("Tagged", (torch.Tensor,), {}))
    assert ng.matmul(tagged, torch.nn.Parameter(torch.tensor(X), False)).tolist() == (X @ X).tolist()


def test_units_that_are_only_a_name_change_nothing():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["units", "mask"])
    noted = pytest.importorskip("xarray").DataArray(X, attrs={"units": "K"})
    np.testing.assert_array_equal(ng.binary("add", frame, noted), X + X)


@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int4"])
def test_a_jax_array_on_a_gpu_stays_there_or_is_refused(backend, dtype):
    if backend.device != "cuda":
        pytest.skip("it needs JAX on an NVIDIA GPU")
    x = pytest.importorskip("jax.numpy").asarray(X).astype(dtype)
    if x.device.platform != "gpu":
        pytest.skip("this JAX has no GPU")
    if dtype == "float32":
        np.testing.assert_array_equal(backend.to_host(ng.matmul(x, x)), X @ X)
    else:
        with refused(TypeError, "a", dtype, "from_dlpack"):
            ng.matmul(x, x)
    with refused(TypeError, "item", "host"):
        ng.matmul([x, x], X)


@pytest.mark.one_isa
def test_a_list_of_device_arrays_is_refused(backend):
    if not backend.libraries:
        pytest.skip("it needs a device")
    with refused(TypeError, "item", "copied to the host"):
        backend.call(ng.matmul, [X, X], X)
