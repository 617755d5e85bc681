"""Fused functions give Dask arrays the results that they give in memory."""

import pickle
import tracemalloc

import numpy as np
import pytest

import numgemm as ng
from tests.api.test_dask import computed, da, never_computed
from tests.harness import assert_same_bits, refused
from tests.operands import random
from tests.ops.test_fuse import ODD_SHAPES, gated, listed
from tests.oracle import fused as oracle
from tests.process.harness import run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WEIGHTS = np.arange(7, dtype=np.float32)
CASES = {
    **ODD_SHAPES,
    "rows": (gated, [(5, 7), (5, 7)], [(3, 5, 7), (7,)], [(7,), ()], [(5, 1), (1, 7)]),
    "a whole row's length": (lambda x, y: x / x.shape[-1] + y * WEIGHTS, [(5, 7), (7,)]),
    "several": (lambda x, y: (x + y, x.argmax(-1), x.max(-1, keepdims=True)), [(5, 7), (5, 7)], [(7,), (7,)]),
}


@pytest.mark.parametrize("case", CASES)
def test_results(case):
    function, *examples = CASES[case]
    fused = ng.fuse(function)
    for x, y in (map(random, shapes) for shapes in examples):
        for other in (da.from_array(y, 3), y):
            results = listed(fused(da.from_array(x, 2), other))
            for expected, lazy in zip(oracle.results(function, x, y), results, strict=True):
                expected.check(computed(lazy))


def test_results_keep_the_chunks_and_share_their_work():
    x = da.from_array(random((6, 8)), (2, 4))
    assert ng.fuse(lambda x, a: x * a)(x, 2).chunks == x.chunks
    doubled, total = ng.fuse(lambda x: (x * 2, x.sum(-1)))(x.rechunk((2, 8)), out_dtype=("float16", None))
    assert (doubled.chunks, total.chunks, doubled.dtype) == (((2, 2, 2), (8,)), ((2, 2, 2),), np.float16)
    assert len({*doubled.__dask_graph__()} - {*total.__dask_graph__()}) == 3


def test_workers_get_the_trace_and_not_the_function():
    class Unpicklable:
        shift = 1

        def __reduce__(self):
            raise AssertionError("the function was pickled")

    def function(x, a):
        return x * (a + state.shift)

    state, x = Unpicklable(), np.float32([1, 2, 3])
    lazy = ng.fuse(function)(da.from_array(x, 2), a=1)
    state.shift = 5
    assert computed(pickle.loads(pickle.dumps(lazy))).tolist() == [2, 4, 6]


def test_mistakes_are_found_at_once():
    x = never_computed((6, 6), "int8")
    for error, word, function, other in [
        (ValueError, "broadcast", np.add, never_computed((5,))),
        (ValueError, "axis", lambda x, y: x.sum(2), 1),
        (OverflowError, "int8", np.add, 300),
    ]:
        with refused(error, word):
            ng.fuse(function)(x, other)
    with refused(TypeError, "out"):
        ng.fuse(np.abs)(x, out=np.empty((6, 6), np.int8))


def test_what_cannot_be_lazy_is_refused_with_its_line():
    def adds(x, host):
        x += 1

    def assigns(x, host):
        host[0] = x.sum()

    def reads_a_stale_reshape(x, host):
        flat = (y := x * 2).T.reshape(-1)
        y[0] = 1
        return flat + y.sum()

    x, host = never_computed((6, 6)), np.zeros(6, np.float32)
    for function, cause, offset in [
        (adds, "writes to x", 1),
        (assigns, "writes to host", 1),
        (reads_a_stale_reshape, "reshape", 2),
        (lambda x, host: x[host.astype(int)], "rechunk", 0),
    ]:
        with refused(TypeError, cause, f"line {function.__code__.co_firstlineno + offset}"):
            ng.fuse(function)(x, host)
    assert not host.any()


def test_a_trace_serves_only_the_calls_that_it_suits():
    def function(x, a):
        return x * a if a > 0 and len(x) > 3 else x - a

    fused, x = ng.fuse(function), np.arange(6, dtype=np.float32)
    for given, a in [(x, 2.0), (x, -2.0), (x[:3], 2.0), (np.int8(x), 2), (x, 3.0), (x.reshape(6, 1), 2.0)]:
        assert_same_bits(fused(given, a), function(given, a))
        assert_same_bits(computed(fused(da.from_array(given, 2), a)), function(given, a))
    scaled = ng.fuse(np.multiply)
    for a in (np.float32(2), da.from_array(x, 2).sum(), np.array(4, np.float32)):
        assert_same_bits(computed(scaled(da.from_array(x, 2), a)), x * np.asarray(a))
    product = ng.fuse(lambda a, b: ng.matmul(a, b) + 1)
    product(never_computed((6, 3)), never_computed((3, 6)))
    with refused(ValueError, "K"):
        product(never_computed((6, 3)), never_computed((2, 6)))


def test_a_closed_over_dask_array_is_lazy_too():
    table = never_computed((6, 4))
    fused, x = ng.fuse(lambda x: (table * x).sum(0)), np.float32([1, 2, 3, 4])
    assert isinstance(fused(x), da.Array)
    table = da.ones((5, 4), dtype=np.float32, chunks=2)
    assert_same_bits(computed(fused(x)), 5 * x)


@pytest.mark.parametrize("block", [np.ones(2), np.ones(3, np.float32)], ids=["shape", "type"])
def test_a_block_that_is_not_as_declared_is_refused(block):
    x = da.ones((2, 3), chunks=(1, 3))
    lazy = ng.fuse(np.add)(x, x.map_blocks(lambda _: block[None], meta=x._meta))
    with refused(ValueError, "block", "declares"):
        lazy.compute()


PACKED = ng.pack(ng.quantize(random((8, 6)), per="column"))
BYTES, SCALES = random((8, 6), "int8"), np.float32([[1, 2, 3, 4, 5, 6]])
OWN = {
    "packed": lambda x, w, s: ng.matmul(x * s, PACKED, bias=w[0], post_ops=["relu"]) + 1,
    "post-ops": lambda x, w, s: ng.matmul(x, w, a_scale=s, post_ops=[ng.Binary("mul", x[:, :6]), "tanh"]),
    "vector": lambda x, w, s: ng.matmul(x, w[:, 0], bias=x[:, 0]),
    "norms": lambda x, w, s: ng.layer_norm(x, w[:, 0], eps=s) + ng.rms_norm(x + 1) + ng.softmax(x, axis=0),
    "elementwise": lambda x, w, s: ng.sum([x, ng.binary("mul", x, w[:, 1], x_scale=s)], [s, 2]),
    "einsum": lambda x, w, s: ng.einsum("ik,kj->ji", x, w) * s,
    "top_k": lambda x, w, s: (lambda values, places: values + places)(*ng.top_k(x, w, 2)),
    "take": lambda x, w, s: PACKED.take((x > 0).sum(1) % 6) + w[:, 0],
}


@pytest.mark.parametrize("case", OWN)
def test_numgemms_own_functions(case):
    function, x, w = OWN[case], random((7, 8)), random((8, 6))
    fused = ng.fuse(function)
    for chunks, scale in (((3, -1), 0.5), ((3, 5), 0.25)):
        lazy = fused(da.from_array(x, chunks), da.from_array(w, (chunks[1], 4)), scale)
        np.testing.assert_allclose(computed(lazy), function(x, w, scale), rtol=1e-4, atol=1e-4, strict=True)


def test_a_worker_packs_weights_anew_and_finds_their_sums():
    x, packed = random((5, 8), "uint8"), ng.pack(BYTES)
    lazy = ng.fuse(lambda x: ng.matmul(x, packed, a_zero_point=3) + 1)(da.from_array(x, (2, 8)))
    assert_same_bits(computed(pickle.loads(pickle.dumps(lazy))), (np.int32(x) - 3) @ BYTES + 1)


def test_weights_that_hold_dask_arrays():
    fused, x = ng.fuse(lambda x, w: ng.matmul(x, w) * 2), np.float32(random((5, 8), "int8"))
    lazy = fused(x, ng.Quantized(da.from_array(BYTES, 3), SCALES))
    assert lazy.chunks[1] == (3, 3)
    assert_same_bits(computed(lazy), x @ (BYTES * SCALES) * 2)


def attend(q, k, v):
    weights = np.exp((scores := q @ k.T) - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def test_attention_and_gathers_keep_the_chunks_of_rows():
    q, k, v = random((7, 4)), random((9, 4)), random((9, 3))
    lazy = ng.fuse(attend)(*(da.from_array(x, (4, -1)) for x in (q, k, v)))
    assert lazy.chunks == ((4, 3), (3,))
    np.testing.assert_allclose(computed(lazy), attend(q, k, v), rtol=1e-4, atol=1e-5)
    places = np.array([8, 0, -1, 3, 3])
    assert_same_bits(computed(ng.fuse(lambda v, i: v[i] * 2)(v, da.from_array(places, 2))), v[places] * 2)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool"])
def test_reductions_across_chunks(dtype):
    def function(x):
        return x.sum(0), x.prod(0), x.max(0), x.argmax(0), x.argmin(0), x.any(0), x.all(0), x.var(0, ddof=1)

    x = np.array([[1, 1, 0, 3, 0], [2, 3, 0, 1, 0], [0, 3, 1, 2, 0], [2, 1, 1, 3, 0], [1, 3, 0, 1, 0]], dtype)
    if x.dtype.kind == "f":
        x[[2, 4, 1, 3], [0, 0, 2, 3]] = np.nan, np.nan, np.inf, -np.inf
    for lazy, right in zip(ng.fuse(function)(da.from_array(x, (2, 3))), function(x), strict=True):
        np.testing.assert_allclose(
            computed(lazy), right, rtol=1e-3 if dtype == "float16" else 1e-6, strict=True
        )


def test_a_softmaxs_divisor_across_chunks_meets_infinities_as_numpy_does():
    x = np.array(
        [[-np.inf, -np.inf, 1, 0, 900], [-np.inf, -np.inf, np.inf, np.nan, 1], [-900, -np.inf, 2, 1, 2]]
    )
    found = computed(ng.fuse(log_sum_exp)(da.from_array(x, (1, 5)), 0))
    np.testing.assert_array_equal(found, log_sum_exp(x, 0))


def test_a_variance_across_chunks_survives_a_large_mean():
    x = np.float32(np.random.default_rng(0).standard_normal((600, 3)) + 10**5)
    found = computed(ng.fuse(lambda x: x.var(0))(da.from_array(x, (7, 3))))
    np.testing.assert_allclose(found, np.float64(x).var(0), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_a_diagonal_is_filled_across_chunks(dtype):
    def nearest(a, b):
        distances = np.abs(a[:, None] - b)
        np.fill_diagonal(distances, np.inf)
        return distances, distances.argmin(1)

    a = np.array([0, 1, 5, 7, 8, 20, 3], dtype)
    for lazy, right in zip(
        ng.fuse(nearest)(da.from_array(a, 3), da.from_array(a[:5], 2)), nearest(a, a[:5]), strict=True
    ):
        assert_same_bits(computed(lazy), right)


def test_complex_results():
    x, turns = random((5, 4)), np.complex64([1, 1j, -1, -1j])
    lazy = ng.fuse(lambda x: (x * turns).sum(0))(da.from_array(x, 2))
    np.testing.assert_allclose(computed(lazy), (x * turns).sum(0), rtol=1e-5, atol=1e-6, strict=True)


def gradients(x, w, v):
    hidden = np.maximum(x @ w, 0)
    error = hidden @ v - x[:, :2]
    return x.T @ ((error @ v.T) * (hidden > 0)), hidden.T @ error


def normalised(x, w, v):
    y = np.tanh(x * 2 + 1) @ w
    y[:, 0] = 0
    return (ng.softmax(y - y.mean(-1, keepdims=True))[:, ::-1] @ v,)


@pytest.mark.parametrize("function", [gradients, normalised])
def test_each_block_is_one_program_that_is_made_once(function, monkeypatch):
    from numgemm.dask.fused import programs

    runs, traces, run, Trace = [], [], programs._run, programs.Trace
    monkeypatch.setattr(programs, "_run", lambda *given: runs.append(None) or run(*given))
    monkeypatch.setattr(programs, "Trace", lambda *given: traces.append(None) or Trace(*given))
    programs._variants.cache_clear()
    fused, w, v = ng.fuse(function), random((4, 3)), random((3, 2))
    for x in random((20, 4)), random((23, 4)):
        found = da.compute(*fused(da.from_array(x, (6, 4)), w, v))
        for ours, right in zip(found, function(x, w, v), strict=True):
            np.testing.assert_allclose(ours, right, rtol=1e-4, atol=1e-4)
    assert (len(runs), len(traces)) == (8, 1)


def peak_bytes(results):
    da.compute(*results, scheduler="synchronous")  # It compiles.
    tracemalloc.start()
    try:
        return da.compute(*results, scheduler="synchronous"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def log_sum_exp(x, axis):
    peak = x.max(axis, keepdims=True)
    return np.log(np.exp(x - peak).sum(axis)) + peak.squeeze(axis)


STREAMED = {
    "statistics": lambda x: (x.mean(0), x.std(0), x.argmax(0), (x > 0).all(), np.sqrt(x.var() + 1)),
    "products": lambda x: (np.tanh(x).T @ x, x.T @ (x @ x.sum(1)[:16])),
    "stencil": lambda x: (np.abs(x[2:] - 2 * x[1:-1] + x[:-2]).max(0), (np.roll(x, 1, 0) * x).max()),
    "log of sums": lambda x: (log_sum_exp(x, 0),),
}


@pytest.mark.parametrize("case", STREAMED)
def test_memory_follows_the_chunks(case):
    def make_block(block_id):
        return np.tile(np.arange(16.0) % (block_id[0] + 2), (6000, 1))

    x = da.map_blocks(make_block, chunks=((6000,) * 64, (16,)), meta=np.empty((0, 0)))
    found, peak = peak_bytes(ng.fuse(STREAMED[case])(x))
    assert peak < x.nbytes / 3
    for ours, right in zip(found, STREAMED[case](x.compute()), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "function",
    [lambda a, b: np.exp(-((a[:, None] - b) ** 2).sum(-1)).sum(1), lambda a, b: log_sum_exp(a @ b.T, 1)],
    ids=["broadcast", "product"],
)
def test_pairs_are_never_held(function):
    a, b = np.random.default_rng(0).random((2, 4000, 3))
    (found,), peak = peak_bytes([ng.fuse(function)(da.from_array(a, (500, 3)), da.from_array(b, (400, 3)))])
    assert peak < 3 * 500 * 400 * 8
    np.testing.assert_allclose(found[::100], function(a[::100], b))


def test_a_long_loop_across_chunks():
    def function(x):
        for _ in range(150):
            x = 0.5 * (x + np.roll(x, 1)) - x.mean()
        return x

    x = np.arange(8.0) ** 2
    np.testing.assert_allclose(computed(ng.fuse(function)(da.from_array(x, 4))), function(x), atol=1e-12)


def test_expression_mode():
    script = """
        import dask.array as da

        def function(x, w):
            return x * w, x.var(0), x.argmax(-1), x.T @ x, x[1:] - x[:-1], np.roll(x, 1, 0), x.sum()

        assert da.array_expr_enabled()
        x = np.arange(36.0).reshape(6, 6) % 7
        for chunks in (4, (4, 6)):
            results = ng.fuse(function)(da.from_array(x, chunks), x[0])
            for result, right in zip(results, function(x, x[0]), strict=True):
                assert result.shape == right.shape and np.allclose(result.compute(), right)
                assert not right.shape or np.allclose(result[1:5].compute(), right[1:5])
        try:
            ng.fuse(lambda x: x.cumsum(0))(da.from_array(x, 4))
        except TypeError as error:
            assert "expression mode" in str(error)
        else:
            raise AssertionError("it was not refused")
    """
    run(script, DASK_ARRAY__QUERY_PLANNING=True)


def test_attention_with_a_window_and_sinks_is_lazy_over_the_batch():
    def function(q, k, sinks):
        return ng.attention(q, k, k, window=(3, 0), softcap=2.0, sinks=sinks)

    q, k, sinks = random((4, 4, 9, 4)), random((4, 2, 9, 4)), random(4)
    found = ng.fuse(function)(da.from_array(q, (1, -1, -1, -1)), da.from_array(k, (2, -1, -1, -1)), sinks)
    np.testing.assert_allclose(found.compute(), function(q, k, sinks), atol=1e-6)
