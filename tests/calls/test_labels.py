"""pandas and xarray operands pair up by position, and must not label a paired axis differently."""

import numpy as np
import pytest

import numgemm as ng
from tests.harness import refused

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")

X = np.array([[1.0, 2], [3, 4]])


def as_pandas(axes, reversed_axis, values):
    labels = [[f"{name}{i}" for i in range(n)] for name, n in zip(axes, values.shape, strict=True)]
    labels = [x[::-1] if name == reversed_axis else x for name, x in zip(axes, labels, strict=True)]
    return (pd.Series if len(axes) == 1 else pd.DataFrame)(values, *labels)


def with_coordinates(axes, reversed_axis, values):
    return xr.DataArray(as_pandas(axes, reversed_axis, values))


def with_names(axes, renamed_axis, values):
    return xr.DataArray(values, dims=["other" if name == renamed_axis else name for name in axes])


def lazily(axes, renamed_axis, values):
    pytest.importorskip("dask.array")
    return with_names(axes, renamed_axis, values).chunk(1)


combine = ng.fuse(lambda x, y: x * y + 1)

# A call, the axes of its two operands, and the one that they pair up.
CALLS = {
    "K": (ng.matmul, "mk", "kn", "k"),
    "vector": (ng.matmul, "mk", "k", "k"),
    "bias by row": (lambda a, bias: ng.matmul(a, X, bias=bias), "mk", "mn", "m"),
    "bias by column": (lambda b, bias: ng.matmul(X, b, bias=bias), "kn", "n", "n"),
    "bias of a vector": (lambda a, bias: ng.matmul(a, X[0], bias=bias), "mk", "m", "m"),
    "scale": (lambda b, scale: ng.matmul(X, b, b_scale=scale), "kn", "n", "n"),
    "post-op": (lambda b, y: ng.matmul(X, b, post_ops=[ng.Binary("add", y)]), "kn", "n", "n"),
    "top_k": (lambda a, b: ng.top_k(a, b, 1)[0], "mk", "kn", "k"),
    "einsum": (lambda a, b: ng.einsum("ij,kj->ki", a, b), "mk", "nk", "k"),
    "tensordot": (lambda a, b: ng.tensordot(a, b, (0, 0)), "km", "kn", "k"),
    "binary": (lambda x, y: ng.binary("sub", x, y), "mn", "n", "n"),
    "sum": (lambda x, y: ng.sum([x, X, y]), "mn", "mn", "m"),
    "list": (lambda x, y: ng.binary("add", [x, y], 1), "n", "n", "n"),
    "norm": (ng.layer_norm, "mn", "n", "n"),
    "fuse": (combine, "mn", "n", "n"),
    "Quantized": (lambda x, s: ng.Quantized(x.astype("int8"), s).dequantize(), "kn", "n", "n"),
    "its scale": (lambda s, y: ng.matmul(X, ng.Quantized(X.astype("int8"), s), bias=y), "n", "n", "n"),
}


@pytest.mark.parametrize("make", [as_pandas, with_coordinates, with_names, lazily])
@pytest.mark.parametrize("case", CALLS)
@pytest.mark.slow
def test_each_paired_axis(case, make):
    function, left, right, paired = CALLS[case]
    x, y = (X if len(axes) == 2 else X[0] for axes in (left, right))
    np.testing.assert_allclose(function(make(left, None, x), make(right, None, y)), function(x, y))
    with refused(ValueError, "labels", "to_numpy"):
        function(make(left, None, x), make(right, paired, y))


def test_a_frame_times_a_series():
    frame, series = pd.DataFrame(X, columns=["x", "y"]), pd.Series({"y": 10.0, "x": 20.0})
    with refused(ValueError, "a", "b", "['x', 'y']", "['y', 'x']"):
        ng.matmul(frame, series)
    with refused(ValueError, "labels"):
        ng.matmul(frame, xr.DataArray(series))
    assert ng.matmul(frame, series[frame.columns]).tolist() == [40, 100]
    assert ng.matmul(frame, series.to_numpy()).tolist() == [50, 110]


@pytest.mark.parametrize("function", [ng.pack, lambda x: ng.quantize(x, per="row")], ids=["pack", "quantize"])
def test_the_items_of_one_list(function):
    series = pd.Series({"y": 10.0, "x": 20.0})
    with refused(ValueError, "['y', 'x']", "['x', 'y']"):
        function([series, series[::-1]])
    assert function([series, series]).shape == (2, 2)


def test_attention():
    def call(*dims):
        q, k, v, mask = (xr.DataArray(np.ones((2, 2, 2), np.float32), dims=[*x]) for x in dims)
        return ng.attention(q, k, v, mask=mask)

    for dims in ("hmd gnd gne hmn", "hmd hnx hne hmn", "hmd hnd hxe hmn", "hmd hnd hne hnm"):
        with refused(ValueError, "labels"):
            call(*dims.split())
    np.testing.assert_allclose(call("hmd", "hnd", "hne", "hmn"), 1)


@pytest.mark.slow
def test_a_plan():
    plan = ng.MatmulPlan(*[ng.TensorDesc((2, 2), "float64")] * 3)
    np.testing.assert_array_equal(plan(as_pandas("mk", None, X), as_pandas("kn", None, X)), X @ X)
    with refused(ValueError, "labels"):
        plan(as_pandas("mk", None, X), as_pandas("kn", "k", X))


def test_what_is_no_disagreement():
    frame, named = as_pandas("mn", None, X), with_names("mn", None, X)
    np.testing.assert_array_equal(ng.matmul(named, xr.DataArray(X)), X @ X)
    np.testing.assert_array_equal(ng.binary("sub", frame, frame.iloc[[0]]), X - X[0])
    assert ng.einsum("ii,i", frame, xr.DataArray(X[0])) == 9
    apart = ng.fuse(lambda x, y: (x + 1, y + 1))(frame, as_pandas("mn", "m", X))
    np.testing.assert_array_equal(apart, [X + 1] * 2)


@pytest.mark.parametrize("make", [as_pandas, with_names, lazily])
def test_a_fused_function_does_not_pair_a_labelled_array_with_its_own_views(make):
    frame = make("mn", None, X)
    for function in (lambda a: a[1:] - a[:-1], lambda a: a.T + a, lambda a: np.exp(a[::-1]) * (a + 1)):
        with refused(TypeError, "rearranges a", "to_numpy"):
            ng.fuse(function)(frame)
    for function in (lambda a: a * a + a, lambda a: (y := a[1:]) * y + y, lambda a: a.T + X):
        np.testing.assert_array_equal(ng.fuse(function)(frame), function(X))


def test_a_fused_function_does_not_look_up_labels():
    series, frame = pd.Series([10.0, 20.0], [1, 0]), pd.DataFrame(X)
    for function, x in [
        (lambda s: s[0] * X, series),
        (lambda s: s[np.array([0, 0, 1])], series),
        (lambda s: s[1] + 1, frame),
        (lambda s: s * series[0], X),
    ]:
        with refused(TypeError, "indexes", "to_numpy"):
            ng.fuse(function)(x)
    np.testing.assert_array_equal(ng.fuse(lambda a: a[1] + 1)(xr.DataArray(X)), [4, 5])
    np.testing.assert_array_equal(ng.fuse(lambda s: X[0][s])(pd.Series([1, 0, 1])), [2, 1, 2])


@pytest.mark.parametrize("make", [as_pandas, with_names, lazily])
def test_a_fused_function_does_not_reduce_labelled_arrays(make):
    series = make("n", None, X[0])
    for function in (lambda s, x: s.var(), lambda s, x: x - (s * x).max(keepdims=True)):
        with refused(TypeError, "reduces s", "ddof", "to_numpy"):
            ng.fuse(function)(series, X[1])
    others = ng.fuse(lambda s, x: s / s.shape[-1] + x.sum(keepdims=True))
    np.testing.assert_array_equal(others(series, X[1]), [7.5, 8])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: x.to_xarray()], ids=["pandas", "xarray"])
def test_gemm_pairs_the_labels_of_vectors(wrap):
    def vector(labels):
        return wrap(pd.Series(np.arange(1.0, len(labels) + 1), list(labels)))

    def multiply(a, b, m=1, n=1, ldb=1, **options):
        return ng.gemm("N", "N", m, n, 3, a, 3, b, ldb, np.zeros(m * n), n, **options)

    assert multiply(vector("abc"), vector("abc")) == 14
    assert multiply(vector("zabc"), vector("axbycz"), ldb=2, offset_a=1) == 31
    assert multiply(vector("abcdef"), vector("cba"), m=2).tolist() == [
        14,
        32,
    ]  # A matrix's axes have no labels.
    with refused(ValueError, "a", "b", "labels"):
        multiply(vector("abc"), vector("cba"))
    with refused(ValueError, "labels"):
        multiply(vector("abcd"), vector("abc"), offset_a=1)
    row = {"n": 2, "ldb": 2, "bias": vector("xy"), "bias_mask": 2}
    assert multiply(np.ones(3), np.ones(6), **row, post_ops=[ng.Binary("mul", vector("xy"))]).tolist() == [
        4,
        10,
    ]
    with refused(ValueError, "bias", "labels"):
        multiply(np.ones(3), np.ones(6), **row, post_ops=[ng.Binary("mul", vector("yx"))])
