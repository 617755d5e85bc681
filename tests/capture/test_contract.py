"""What a fused function promises beside its values: no new traces, little memory, and no stale state."""

import concurrent.futures
import contextlib
import gc
import math
import weakref

import numpy as np
import pytest

import numgemm as ng
from numgemm.capture import gathering
from numgemm.core import cache
from numgemm.graph import costs
from numgemm.lowering.scripts import write_script
from tests.backends import leaves
from tests.harness import assert_same_bits, counted_traces, refused
from tests.lowering.interpreter import interpreting
from tests.operands import random


@pytest.fixture
def interpreted():
    with interpreting():
        yield


def whole(shape, dtype="float32"):
    return random(shape, "int8", 3).astype(dtype)


def agrees(function, fused, *arguments):
    """Arrays are compared afterwards too. Views of one array stay so only if the function makes them."""
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    np.testing.assert_equal([fused(*arguments), arguments], [function(*copies), tuple(copies)])


def step(keys, new, position, scale):
    keys[position] = new * scale
    return keys[: position + 1].sum(0) + position


def test_sizes_scalars_and_indices_need_no_new_trace_or_kernel():
    fused, builds = ng.fuse(step), []
    with counted_traces() as traces:
        for size in range(4, 24):
            agrees(step, fused, whole((size + 3, size)), whole(size), size - 2 + size % 3, size / 4)
            builds.append(cache.builds)
    assert len(traces) == 1 and builds[3] == builds[-1]
    for position in (26, -27, 2**40, -(2**70)):
        with refused(IndexError, out=(keys := whole((26, 23)))):
            fused(keys, whole(23), position, 1.0)


def test_odd_integers_after_a_tape(interpreted):
    def function(x, n, k):
        return x[n // k :: 2].sum() + x[: n % k - n].sum() + np.roll(x, n * k)[0]

    fused = ng.fuse(function)
    for n, k in [
        *zip(range(8, 16), [2, 3] * 4, strict=True),
        (9, -2),
        (-9, 2),
        (-9, -3),
        (2**61, 3),
        (2**70, 3),
    ]:
        agrees(function, fused, whole(30), n, k)
    with pytest.raises(ZeroDivisionError):
        fused(whole(30), 9, 0)


def test_numpys_integers_are_indices_too(interpreted):
    fused = ng.fuse(step)
    with counted_traces() as traces:
        for position in np.arange(5):
            agrees(step, fused, whole((6, 3)), whole(3), position, 2.0)
    assert len(traces) == 1


def softly_summed(x):
    peak = x.max(1)
    return np.log(np.exp(x - peak[:, None]).sum(1)) + peak


def nearest_other(a, b):
    distances = ((a[:, None] - b) ** 2).sum(-1)
    np.fill_diagonal(distances, np.inf)
    return distances.min(1)


def turned(x):
    return x + 1j * x[::-1]


NEVER_WHOLE = {
    "kernel sums": lambda a, b: np.exp(-((a[:, None] - b) ** 2).sum(-1)).sum(1),
    "column sums": lambda a, b: np.exp(-((a[:, None] - b) ** 2).sum(-1)).sum(0),
    "nearest": lambda a, b: ((a[:, None] - b) ** 2).sum(-1).argmin(1),
    "all pairs": lambda a, b: np.sqrt(((a[:, None] - b) ** 2).sum(-1)).mean(),
    "both ways": lambda a, b: (d := abs(a[:, None] - b).sum(-1)).min(0).mean() + d.min(1).mean(),
    "spread of pairs": lambda a, b: abs(a[:, None] - b).sum(-1).std(),
    "forces": lambda a, b: ((d := a[:, None] - b) / (1 + (d * d).sum(-1, keepdims=True))).sum(1),
    "outer": lambda a, b: np.exp(np.outer(a[:, 0], b[:, 0])).sum(),
    "greatest": lambda a, b: (a @ b.T).max(),
    "place of the greatest": lambda a, b: (a @ b.T).argmax(),
    "greatest of columns": lambda a, b: (a @ b.T).max(0),
    "rows and columns": lambda a, b: ((p := a @ b.T).max(0), p.sum(1)),
    "spread of a product": lambda a, b: (a @ b.T).var(),
    "logsumexp": lambda a, b: softly_summed(a @ b.T),
    "distances": lambda a, b: ((a * a).sum(1)[:, None] - 2 * a @ b.T + (b * b).sum(1)).argmin(1),
    "into an argument": lambda a, b: np.add(a[:, 0], np.tanh(a @ b.T).sum(1), out=a[:, 0]),
    "einsum": lambda a, b: np.einsum("ik,jk->ij", a, b).max(1),
    "numgemm's product": lambda a, b: ng.matmul(a, b.T).max(1),
    "with its options": lambda a, b: softly_summed(ng.matmul(a, b.T, bias=b[:, 0], a_scale=a[:, :1])),
    "a softmax of all": lambda a, b: np.exp((p := a @ b.T) - p.max()).sum(),
    "place of the nearest pair": lambda a, b: abs(a[:, None] - b).sum(-1).argmin(),
    "trace": lambda a, b: np.trace(a @ b.T, 1),
    "neighbours": nearest_other,
    "a column and a row": lambda a, b: np.exp(a[:, :1] * b.T[:1]).var(),
    "a stack": lambda a, b: (a.reshape(2, -1, a.shape[1]) @ b.T).max(-1),
    "two products": lambda a, b: (a @ b.T - (a * a) @ (b * b).T).max(1),
    "complex sizes": lambda a, b: abs(turned(a) @ turned(b).conj().T).max(1),
    "complex rows": lambda a, b: (turned(a) @ turned(b).T).sum(1),
    "complex columns": lambda a, b: (turned(a) @ turned(b).T).sum(0),
    "complex total": lambda a, b: ng.matmul(turned(a), turned(b).T).sum(),
    "complex spread": lambda a, b: (turned(a) @ b.T).var(),
    "waves": lambda a, b: np.exp(1j * (a @ b.T)).sum(1),
    "joined sums": lambda a, b: np.concatenate([(p := a @ b.T).sum(1), p.max(1), p.min(0)]),
    "flat": lambda a, b: np.tanh((a @ b.T).flatten()).sum(),
    "flat place": lambda a, b: (a @ b.T).reshape(-1).argmax(),
    "flat spread": lambda a, b: (a @ b.T).ravel().std(),
    "flat dot": lambda a, b: (p := (a @ b.T).ravel()) @ p,
    "flat pairs": lambda a, b: abs(a[:, None] - b).ravel().mean(),
    "flat matrices": lambda a, b: (a.reshape(2, -1, a.shape[1]) @ b.T).reshape(2, -1).max(1),
    "merged rows": lambda a, b: softly_summed((a.reshape(2, -1, a.shape[1]) @ b.T).reshape(-1, len(b))),
    "weighted rows": lambda a, b: (
        (a.reshape(2, -1, a.shape[1]) @ b.T).reshape(len(a), len(b)) * a[:, :1]
    ).sum(0),
    "place among numbers": lambda a, b: np.nanargmax(a @ b.T, 1),
    "place in columns": lambda a, b: np.nanargmin(a @ b.T, 0),
}


@pytest.mark.parametrize("case", NEVER_WHOLE)
@pytest.mark.parametrize("depth", [3, 64])
@pytest.mark.slow
def test_what_only_feeds_reductions_is_never_stored_whole(case, depth):
    a, b = np.empty((20_000, depth), np.float32), np.empty((30_000, depth), np.float32)
    needed = write_script(ng.fuse(NEVER_WHOLE[case])._describe((a, b), {}).program())[0].arena_bytes
    assert needed < 20_000 * 30_000 * (8 if "complex" in case else 4) // 40


@pytest.mark.parametrize("case", NEVER_WHOLE)
def test_slabs_give_numpys_values(interpreted, monkeypatch, case):
    monkeypatch.setattr(gathering, "_CPU_SLAB_BYTES", 256)
    monkeypatch.setattr(costs, "LARGE", 64)
    function, fused = NEVER_WHOLE[case], ng.fuse(NEVER_WHOLE[case])
    for m, n, depth in [(70, 50, 3), (38, 61, 3), (40, 41, 11), (2, 700, 2), (700, 1, 2)]:
        a, b = whole((m, depth), "float64") / 2, whole((n, depth), "float64") / 2
        expected, found = leaves(function(a.copy(), b)), leaves(fused(a, b))
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_too_many_operations():
    def function(x, a):
        for _ in range(100_001):
            a = a + 1
        return x + a

    with refused(TypeError, "100,000", "body", "line"):
        ng.fuse(function)(whole(3), 1.5)


def test_no_array_is_kept(interpreted):
    def make(w):
        def function(x, y, z):
            x[0] = np.median(w)
            y += ng.matmul(x, w).reshape(-1).sum()
            return z * w.sum()

        return ng.fuse(function)

    gc.disable()
    try:
        arrays = [whole((3, 3)) for _ in range(4)]
        fused, held = make(arrays[0]), [*map(weakref.ref, arrays)]
        for _ in range(3):
            fused(*arrays[1:])
        del arrays
        assert [x() is None for x in held] == [False, True, True, True]
    finally:
        gc.enable()
    del fused
    gc.collect()
    assert held[0]() is None


def test_threads_trace_at_once(interpreted):
    def function(x, count):
        for _ in range(count):
            x = np.roll(x, 1, 0) + x.max(-1, keepdims=True) % 3
        return x

    fused = ng.fuse(function)
    calls = [(whole((3 + i % 5, 4), ("float32", "int32")[i % 2]), 20 + i % 3) for i in range(24)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        [*pool.map(lambda x: agrees(function, fused, *x), calls)]


def test_an_old_traces_errors_do_not_count(interpreted):
    def function(x, y, count):
        for _ in range(count):
            x += 1
        return y if len(y) > 2 else y[0]

    fused, x = ng.fuse(function), whole(2)
    fused(x, whole(3), 1, out=whole(3))
    assert fused(x, np.float32([7]), 1, out=whole(())) == 7
    x.flags.writeable = False
    agrees(function, fused, x, whole(3), 0)


def test_numpy_works_on_what_is_closed_over_at_each_call(interpreted):
    w, order = whole(5), [0, 1]

    def function(x):
        before = w * 2
        w[:] = w[::-1] + x[order[0]]
        return (x if before.sum() > 0 else -x)[: int(abs(before).max()) % 3 + 1] * np.median(before)

    fused = ng.fuse(function)
    for _ in range(12):
        w[:], order[0], x = whole(5), 1 - order[0], whole(4)
        start = w.copy()
        expected, w[:] = (function(x), w.copy()), start
        np.testing.assert_equal((fused(x), w), expected)


def counts_with_at(x, w):
    counts = np.ones(4)
    np.add.at(counts, [0, 0, 2], w[0])
    np.add.at(w, [1, 1], 1)
    return x + counts


def sorts_in_place(x, w):
    ordered = w * 2
    first = ordered[:1]
    ordered.sort()
    return x + first


def writes_after_a_copy(x, w):
    table = np.arange(16.0).reshape(4, 4)
    columns = table.T.ravel()
    table[1] = 7
    return x + table + columns[:4]


@pytest.mark.parametrize("body", [counts_with_at, sorts_in_place, writes_after_a_copy])
def test_writes_on_the_host(interpreted, body):
    w = whole(4)
    fused = ng.fuse(lambda x: body(x, w))
    for _ in range(3):
        w[:], x = whole(4), whole(4)
        np.testing.assert_equal((body(x, changed := w.copy()), changed), (fused(x), w))


def test_numpy_is_never_given_what_a_write_has_changed(interpreted):
    w = whole(5)

    def function(x):
        x += 1
        return np.median(w)

    fused = ng.fuse(function)
    for _ in range(2):
        assert fused(whole(5)) == np.median(w)
    for x in (w, w[:], w[1:]):
        with refused(TypeError, "fused", out=w):
            fused(x)


def test_an_error_that_is_caught_is_a_branch(interpreted):
    w = np.eye(2)

    def function(a, b):
        for attempt in (
            lambda: ng.matmul(a, b),
            lambda: a.reshape(2, -1),
            lambda: a.sum() * np.linalg.cholesky(w),
        ):
            with contextlib.suppress(ValueError, np.linalg.LinAlgError):
                return attempt()
        return a

    fused = ng.fuse(function)
    for rows, depth, sign in [
        (3, 4, -1),
        (3, 4, 1),
        (2, 4, 1),
        (3, 3, 1),
        (3, 4, -1),
        (3, 3, -1),
        (4, 4, -1),
    ]:
        w[1, 1] = sign
        agrees(function, fused, whole((rows, 3)), whole((depth, 2)))


def test_a_view_of_new_constants(interpreted):
    def function(x):
        return x + np.transpose([np.arange(2.0), np.arange(2.0) + 5]) + np.flip([np.ones(2), np.arange(2.0)])

    agrees(function, ng.fuse(function), whole((2, 2)))


def test_numgemms_functions_follow_their_numbers(interpreted):
    def function(a, b, k, axis, zero_point, low, scale):
        integers = ng.matmul(a.astype(np.int8), b.astype(np.int8), a_zero_point=zero_point)
        post_ops = [ng.Binary("max", low), ng.Eltwise("relu", alpha=scale)]
        best = ng.top_k(a, b, k, a_scale=scale)[0]
        return (
            integers,
            best,
            ng.softmax(a, axis),
            ng.matmul(a, b, post_ops=post_ops),
            ng.rms_norm(a, eps=-low),
        )

    fused = ng.fuse(function)
    for numbers in [
        (2, 0, 1, -1.0, 2.0),
        (3, 0, 1, -1.0, 2.0),
        (3, 1, 1, -2.0, 0.0),
        (3, 1, 0, -2.0, 1.0),
    ] * 2:
        agrees(function, fused, whole((3, 4)), whole((4, 5)), *numbers)


def through_a_reshape(x):
    x.reshape(-1)[1] = 9


def through_a_temporary(x):
    y = x * 2
    y.reshape(-1)[1] = 9
    return y


def through_one_of_two(x):
    y = np.divmod(x, 2)[0]
    y.ravel()[1] = 9
    return y


def before_reading_a_reshape(x):
    y = np.zeros_like(x)
    flat = y.ravel()
    y += 1
    return flat


def through_ravel(x):
    x[:, 0].ravel()[1] = 9


@pytest.mark.one_isa
@pytest.mark.parametrize(
    "function", [through_a_reshape, through_a_temporary, through_one_of_two, before_reading_a_reshape]
)
def test_a_write_through_a_reshape_that_would_copy_is_refused(backend, function):
    fused, elsewhere = ng.fuse(function), {} if backend.device == "cpu" else {"device": backend.device}
    for size in range(3, 9):
        agrees(function, lambda x: fused(x, **elsewhere), whole((size, 4)))
    for x in (whole((4, 5)).T, whole((4, 5), ">f4").T):
        with refused(TypeError, "reshape", "line", out=x):
            fused(x, **elsewhere)


def test_ravel_copies_what_has_gaps(interpreted):
    def function(x):
        flat = x[:, 0].ravel()
        x += 1
        return flat

    agrees(function, ng.fuse(function), whole((3, 4)))
    agrees(function, ng.fuse(function), whole((3, 1)))
    with refused(TypeError, "reshape", "line", out=(x := whole((3, 4)))):
        ng.fuse(through_ravel)(x)


def test_one_integer_picks_a_view_unless_it_is_an_array(interpreted):
    def function(x, y, index):
        row, copy = x[x[:, 0].argmax()], x[index]
        part = y[y.argmin() % len(y), ::-1].T
        x += 1
        y[:, 0] = copy[0] = 7
        pair = (z := x * 1j)[x[:, 1].argmin()]
        z += 1
        return row, copy, part, pair

    fused = ng.fuse(function)
    for index in (np.array(1), np.int64(1), np.array(2)):
        agrees(function, fused, whole((4, 3)), whole((3, 2, 2)), index)
    with refused(TypeError, "picked", "line", out=(x := whole((4, 3)))):
        ng.fuse(lambda x: x[x[:, 0].argmax()].fill(0))(x)


@pytest.mark.one_isa
def test_an_array_of_indices_that_is_out_of_range(backend):
    fused, x = ng.fuse(lambda x, places: x[places] + 1), np.float32([1, 2, 3])
    for size in range(1, 7):
        assert backend.call(fused, x, np.full(size, -3)).tolist() == [2] * size
    if backend.device == "cpu":
        with refused(IndexError):
            fused(x, np.arange(7))
    else:
        np.testing.assert_array_equal(backend.call(fused, x, np.arange(5)), [2, 3, 4, np.nan, np.nan])


@pytest.mark.slow
def test_weights_are_read_at_each_call(monkeypatch):
    monkeypatch.setattr(gathering, "_CPU_SLAB_BYTES", 1024)

    def function(a, tokens, zero_point):
        scores = ng.matmul(a, model["head"], a_quantize="int8", bias=1.0)
        shifted = ng.matmul(a.astype(np.int8), model["bytes"], a_zero_point=zero_point)
        return scores.max(1), model["head"].take(tokens), shifted

    fused, model = ng.fuse(function), {}
    for rows, depth, group_size in [(70, 64, 32), (75, 64, 32), (3, 128, 32), (90, 128, 64), (91, 64, 32)]:
        model["head"] = ng.pack(ng.quantize(random((depth, 40)), "int4", per="column", group_size=group_size))
        model["bytes"] = ng.pack(random((depth, 9), "int8"))
        for zero_point in (0, 3):
            arguments = whole((rows, depth)), np.arange(rows) % 40, zero_point
            for pair in zip(fused(*arguments), function(*arguments), strict=True):
                np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-4)


def shifted(x, y, z):
    x += y
    z[...] = x * 2 + y
    return y.sum()


@pytest.mark.one_isa
def test_overlapping_arrays_are_written_under_device(backend):
    fused = ng.fuse(shifted)
    for parts in [
        lambda z: (z[:6], z[2:8], z[5:11]),
        lambda z: (z[::2], z[1::2], z[:5:-1]),
        lambda z: (z[:6], z[3:9], z[6:] + 0),
    ] * 2:
        expected = shifted(*parts(plain := (z := whole(12)).copy()))
        np.testing.assert_equal((fused(*parts(z), device=backend.device), z), (expected, plain))
        shifted(*parts(plain))
        plain[4] = shifted(*parts(plain))
        fused(*parts(z), device=backend.device)
        fused(*parts(z), out=z[4, ...], device=backend.device)
        np.testing.assert_equal(z, plain)


@pytest.mark.parametrize("size", [6, 300_000])
def test_the_other_byte_order(interpreted, size):
    def function(x, y):
        x[1:] += y[:-1]
        return x.sum(), y[::-1] * 2

    fused = ng.fuse(function)
    for types in [("f4", "f4"), (">f4", "f4"), ("f4", ">f4"), (">f4", ">f4")] * 2:
        agrees(function, fused, *[whole(size, x) for x in types])
    x = whole(size, ">f4")
    for pair in [(x, x[::-1]), (x, x.view("f4")), (x.view("f4"), x)]:
        with refused(TypeError, "overlaps", out=x):
            fused(*pair)


def test_autograd_notices_each_tensor_that_is_written():
    torch = pytest.importorskip("torch")
    state = {"total": torch.zeros(3)}

    @ng.fuse
    def function(x, y):
        x *= y
        state["total"] += x

    x, y = torch.ones(3), torch.full((3,), 2.0)
    for _ in range(3):
        before = [z._version for z in (x, state["total"], y)]
        assert function(x, y) is None
        assert [z._version > old for z, old in zip((x, state["total"], y), before, strict=True)] == [1, 1, 0]
    assert state["total"].tolist() == [14] * 3


def test_copyto_drops_leading_axes(interpreted):
    agrees(np.copyto, ng.fuse(lambda x, y: np.copyto(x, y)), whole(3), whole((1, 1, 3)))


def test_scalars_have_no_views(interpreted):
    def function(x):
        total = x.sum()
        total.reshape(-1)[0] = total[None][0] = 5
        total.fill(3)
        x[..., 0][...] += total.max(-1) + math.prod(x.shape)
        return total

    agrees(function, ng.fuse(function), whole(4))
    assert_same_bits(ng.fuse(lambda x: x.cumsum(-1))(np.float32(2)), np.float32([2]))
