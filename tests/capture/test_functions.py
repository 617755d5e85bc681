"""The forms that are made of others, against NumPy. Each result may be a kernel, so types are few."""

import numpy as np
import pytest

import numgemm as ng
from tests.capture.agreeing import agrees, assert_alike, fails_alike, needs_numpy_2, normal, plainly

A, B, V, W, T = normal(5, 4), normal(5, 4, seed=1), normal(4), normal(9), normal(3, 4, 3)
EDGES = np.array([0, -0.0, 0.5, 1, 1.5, -2.5, 0.125, 1234.5678, -1e-3, 1e300, np.inf, -np.inf, np.nan])
GAPS = np.where([[0, 1, 0, 1], [1, 1, 0, 0], [0, 1, 0, 0]], np.nan, normal(3, 4))
INTEGERS = np.array([[15, -25, 0, 7], [101, 0, -128, 55]], np.int8)

CASES = {
    "rounding": (
        lambda x, i, d: (x.round(), np.round(x, d), np.around(x, -2), np.round(i, -1), i.round(1)),
        (EDGES, INTEGERS, 2),
    ),
    "replacing": (
        lambda x: (
            np.nan_to_num(x),
            np.select([x < 0, x > 1], [-x, 2], default=-1),
            np.divide(1, x, out=np.ones_like(x), where=x != 0),
            np.nan_to_num(x, copy=False, nan=1, posinf=2, neginf=3),
        ),
        (EDGES,),
    ),
    "curves": (lambda x: (np.polyval([2, 0, -1], x), np.sinc(x), np.angle(x), x.real, x.imag), (EDGES,)),
    "closeness": (
        lambda x: (np.isclose(x[:, None] + 1e-9, x, equal_nan=True), np.allclose(x, 1), np.isposinf(x)),
        (EDGES,),
    ),
    "counts": (
        lambda i: (np.count_nonzero(i), np.count_nonzero(i, 1), np.ptp(i, 1), i.trace(1)),
        (INTEGERS,),
    ),
    "averages": (
        lambda a, v: (np.average(a, 1, v, returned=True), np.average(a, weights=a), np.average(a, 0)),
        (A, V),
    ),
    "skipping NaN": (
        lambda x: (
            [f(x, 0) for f in (np.nansum, np.nanmean, np.nanmax, np.nanmin, np.nancumsum)]
            + [np.nanstd(x, 0, ddof=2), np.nanargmax(x, 1), np.nanargmin(x)]
        ),
        (GAPS,),
    ),
    "where": (lambda a, m: (a.mean(0, where=m), a.var(0, where=m, ddof=1)), (A, V > 0)),
    "covariances": (lambda a, b: (np.cov(a, b, False), np.cov(a[0], bias=True), np.corrcoef(a)), (A, B)),
    "norms": (
        lambda a: (
            [np.linalg.norm(a, x, 1) for x in (None, 0, 1, 3, np.inf, -np.inf)]
            + [np.linalg.norm(a, x, keepdims=True) for x in ("fro", 1, -np.inf)]
        ),
        (A,),
    ),
    "products": (
        lambda a, t: (
            np.cross(t, t[0, 0]),
            np.cross(t, t.T, axis=0),
            np.kron(a, a[0]),
            np.vecdot(a, a[0]),
            np.vdot(a, a),
            np.outer(a[0], a),
            [np.linalg.matrix_power(a[1:], n) for n in (0, 5)],
        ),
        (A, T),
    ),
    "diagonals": (
        lambda a, v: (np.diag(a, 1), [np.diag(v, k) for k in (0, 2, -1)], np.fill_diagonal(a, v)),
        (A, V),
    ),
    "differences": (
        lambda a: (np.diff(a, 2, 0), np.diff(a, prepend=0.0, append=a[:, :2]), np.diff(a > 0)),
        (A,),
    ),
    "gradients": (
        lambda a, x: (
            np.gradient(a, 0.5),
            np.gradient(a, x, axis=0, edge_order=2),
            np.trapezoid(a, x, axis=0),
        ),
        (A, np.array([0, 1, 1.5, 4, 5])),
    ),
    "even coordinates": (np.gradient, (np.array([1, np.nan, 2, 4]), np.arange(4.0))),
    "convolutions": (
        lambda w, v: [
            f(*pair, mode)
            for f in (np.convolve, np.correlate)
            for pair in ((w, v), (v, w), (v[1:], w), (v, v))
            for mode in ("valid", "same", "full")
        ],
        (W, np.array([np.inf, 1, -2, 3])),
    ),
    "grids": (
        lambda v, w, n: (
            np.meshgrid(v, w),
            np.meshgrid(v, w, v, indexing="ij", sparse=True),
            np.indices((n, 2)),
            np.mgrid[:n, 1 : len(v)],
            np.mgrid[0:1:5j, 0:n],
            np.ogrid[:n, :2],
            np.ix_(v.astype(int), [1, 2]),
            np.r_[0, v, n, w[::2]],
            np.c_[v, w[:4]],
        ),
        (V, W, 3),
    ),
    "repeats": (
        lambda a, n: (
            [np.tile(a, x) for x in (n, (2, 1, n))],
            [a.repeat(n), np.repeat(a, n, 0), np.repeat(a, [1, 0, 2, 1], axis=1)],
            [np.rot90(a, k) for k in range(-1, 3)],
            np.unstack(a, axis=1),
            np.fft.fftshift(a),
            np.result_type(a.astype("int8"), 1, "uint8"),
        ),
        (A, 3),
    ),
    "tables": (
        lambda x, knots: (
            [np.searchsorted(knots, x, side) for side in ("left", "right")],
            np.interp(x, knots, knots * knots, left=7),
        ),
        (EDGES, np.array([-2.5, 0, 0.5, 0.5, 1.25, 2000])),
    ),
}


@pytest.mark.slow
@needs_numpy_2
@pytest.mark.parametrize("name", CASES)
def test_forms_give_numpys_results(name):
    function, arguments = CASES[name]
    agrees(function, *[np.copy(x) if np.ndim(x) else x for x in arguments])


@pytest.mark.one_isa
def test_a_sample_on_every_back_end(backend):
    def sample(x):
        centred = np.nan_to_num(x - np.nanmean(x, 1, keepdims=True))
        return np.round(np.diff(centred) / np.linalg.norm(centred), 2), x[x > 0].mean()[None]

    agrees(sample, GAPS.astype("float32"), backend=backend)


@pytest.mark.slow
def test_scipys_functions():
    special = pytest.importorskip("scipy.special")
    rows = np.array([[0, -40, -50], [1e3, 1e3, 0], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1]])
    agrees(
        lambda x: [f(x, 1) for f in (special.logsumexp, special.softmax, special.log_softmax)], rows, floor=0
    )
    agrees(lambda x, b: special.logsumexp(x, 1, b, return_sign=True), A, np.array([1, 0, -2, 3.0]))
    points = np.r_[EDGES, 0.5 + 1e-9, 0.25, 0.3, 0.9]
    unary = special.erfc, special.ndtr, special.gammaln, special.logit, special.entr, special.log_expit
    agrees(lambda x: [f(x) for f in unary], points, floor=0)
    agrees(lambda x: (special.xlogy(x[:, None], x), special.xlog1py(x[:, None], x)), points, floor=0)


@pytest.mark.slow
@needs_numpy_2
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_compares_with_a_python_number_as_in_numpy(dtype):
    def compared(x, y):
        return (x == y) * 1 + (x < y) * 2 + (y <= x) * 4 + (x != 0.1) * 8 + (x > 2049) * 16

    x, fused = np.arange(2**16, dtype="uint16").view(dtype), ng.fuse(compared)
    for y in (0.1, -0.0, 1e-7, 1 + 2**-11 + 2**-40, 65519.9, 1e5, 1e300, float("nan"), 257, 2049, -70000):
        assert_alike(fused(x, y), plainly(compared, x, y), f"beside {y}")


@needs_numpy_2
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32", "complex64"])
def test_types_and_shapes_are_numpys(dtype):
    """Nothing is compiled: the trace itself reports them."""
    forms = {
        "average": lambda x: np.average(x, 0, x[:, 0]),
        "angle": np.angle,
        "convolve": lambda x: np.convolve(x[0], x[1]),
        "cov": np.cov,
        "isclose": lambda x: np.isclose(x, 1),
        "kron": lambda x: np.kron(x, x),
        "nan_to_num": np.nan_to_num,
        "nanmean": np.nanmean,
        "nansum": lambda x: np.nansum(x, 0),
        "nanvar": np.nanvar,
        "norm": lambda x: np.linalg.norm(x, 3, 0),
        "polyval": lambda x: np.polyval(x[0], x),
        "r_": lambda x: np.r_[1, x[0], 0.5],
        "round": np.round,
        "select": lambda x: np.select([x == 0], [x], 2),
        "trace": np.trace,
        "trapezoid": np.trapezoid,
        "vecdot": lambda x: np.vecdot(x, x),
        "imag": lambda x: x[0, 0].imag,
        "times i": lambda x: x * 1j,
        "wider": lambda x: x + np.complex64(1),
    }
    if dtype != "bool":
        forms |= {"gradient": lambda x: np.gradient(x, axis=0), "cross": lambda x: np.cross(x, x)}

    def described(x):
        found = {name: form(x) for name, form in forms.items()}
        return {name: f"{y.dtype} {y.shape} {isinstance(y, np.ndarray)}" for name, y in found.items()}

    x = np.arange(1, 7).reshape(2, 3).astype(dtype)
    assert ng.fuse(described)(x) == described(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.average(a, weights=a[0]),
        lambda a: np.average(a, 0, a[0]),
        lambda a: np.convolve(a, a),
        lambda a: np.convolve(a[0], a[0], "all"),
        lambda a: np.diag(a[None]),
        lambda a: np.diff(a, -1),
        lambda a: np.gradient(a[:1]),
        lambda a: np.gradient(a, 1, 2, 3),
        lambda a: np.linalg.matrix_power(a, 2),
        lambda a: np.linalg.norm(a, 3),
        lambda a: np.linalg.norm(a[0], "fro"),
        lambda a: np.meshgrid(a, a, indexing="yx"),
        lambda a: np.nanmax(a[:0]),
        lambda a: np.repeat(a, -1),
        lambda a: np.select([a], [a]),
        lambda a: np.vdot(a, a[:, :1]),
        lambda a: np.sqrt(a.astype(int), dtype=int),
        lambda a: a.sum(where=a),
        lambda a: np.add(a, 1, where=a, out=a + 1),
        lambda a: a.imag.fill(1),
    ],
)
def test_bad_input_raises_as_in_numpy(function):
    fails_alike(function, A)


@pytest.mark.slow
def test_nanargmax_raises_where_all_are_nan():
    with pytest.raises(IndexError, match="out of range"):
        ng.fuse(lambda x: np.nanargmax(x, 1))(GAPS.T.copy())


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("median", lambda a: np.median(a)),
        ("sort", lambda a: np.sort(a)),
        ("fft.fft", lambda a: np.fft.fft(a)),
        ("linalg.norm with ord=2", lambda a: np.linalg.norm(a, 2)),
        ("cov .*aweights", lambda a: np.cov(a, aweights=a[0])),
        ("interp .*period", lambda a: np.interp(a, a[0], a[0], period=1)),
        ("fill_diagonal .*wrap", lambda a: np.fill_diagonal(a + 1, 0, wrap=True)),
        ("nanmax .*initial", lambda a: np.nanmax(a, initial=0)),
        ("add with casting", lambda a: np.add(a, 1, casting="no")),
        ("matmul .*axes", lambda a: np.matmul(a, a, axes=[(0, 1), (1, 0), (0, 1)])),
        ("directive", lambda a: np.r_["1", a, a]),
        ("add.at", lambda a: np.add.at(a + 1, [0], 1)),
    ],
)
def test_what_has_no_form_is_named_with_its_line(name, function):
    with pytest.raises(TypeError, match=rf"line {function.__code__.co_firstlineno} of .*{name}"):
        ng.fuse(function)(A)
