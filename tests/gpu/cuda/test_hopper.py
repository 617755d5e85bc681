"""Every tensor-core route against the oracle. These need a Hopper GPU and PyTorch."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numgemm as ng
from numgemm.core.dtypes import BY_NAME
from numgemm.gpu.cuda.hopper import routes
from numgemm.gpu.cuda.toolchain import driver
from tests import backends, specs
from tests.gpu.cuda.hopper_routes import ROUTES, forced
from tests.gpu.cuda.layers import check_quantised_layer
from tests.gpu.devices import choosing_again
from tests.harness import assert_same_bits, check_matmul
from tests.operands import array, factors, place, poisoned, random, scales
from tests.oracle.dtypes import FLOAT8S

if "cuda:0" not in ng.devices() or driver.device(0).capability != (9, 0):
    pytest.skip("needs a Hopper GPU", allow_module_level=True)

torch = pytest.importorskip("torch")

E4M3, E5M2 = FLOAT8S
MAIN_ROUTES = ["large_pairs", "wide", "medium_transposed", "small", "split_3", "shares_5", "gathering"]
FLOAT32_ROUTES = ["medium", "medium_pairs", "medium_transposed"]
TYPES = [("bfloat16",) * 2, ("float16",) * 2, ("uint8", "int8")]


@pytest.fixture
def cuda():
    with backends.opened("cuda") as backend:
        yield backend


@pytest.fixture
def route(request):
    with forced(request.param) as taken:
        yield
    assert taken and None not in taken


def on_routes(names=ROUTES):
    return pytest.mark.parametrize("route", names, indirect=True)


@on_routes()
@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_orders_and_edges(cuda, route, types):
    # Multiples of 16 are read in place, and the others through a copy.
    for m, n, k in [(272, 304, 1040), (16, 48, 80), (131, 261, 203), (1, 70, 528), (70, 1, 16), (9, 5, 1)]:
        a, b = factors(m, n, k, *types)
        for a_layout, b_layout in itertools.product(("C", "transposed"), repeat=2):
            check_matmul(cuda, place(a, a_layout), place(b, b_layout))
        check_matmul(cuda, a, specs.Packed(b))


@on_routes(MAIN_ROUTES)
@pytest.mark.parametrize(
    "types", [("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8"), ("bool", "int8")], ids="-".join
)
def test_signs(cuda, route, types):
    a, b = factors(150, 272, 400, *types)
    check_matmul(cuda, a, b)
    check_matmul(cuda, a, specs.Packed(b))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stacks_of_small_matrices_that_tma_cannot_address(cuda, dtype):
    """NaN lies around each matrix, and is what the last product left in local memory."""

    def among_nan(x, margin):
        room = np.full((*x.shape[:-1], x.shape[-1] + margin), np.nan, x.dtype)
        room[..., : x.shape[-1]] = x
        return room[..., : x.shape[-1]]

    for m, n, k in [(34, 60, 2), (64, 34, 130), (100, 100, 100), (65, 127, 67), (13, 126, 258)]:
        a, b = random((2, 70, m, k), dtype), random((70, k, n), dtype)
        for margin in (0, 1, 2):
            cuda.call(ng.matmul, np.full_like(a, np.nan), np.full_like(b, np.nan))
            check_matmul(cuda, among_nan(a, margin), among_nan(b, margin))
        check_matmul(cuda, a, place(b, "transposed"), bias=random(n), post_ops=["gelu"])


def test_a_narrow_factor_beside_a_large_one(cuda):
    a, b = factors(4104, 24, 1024, "bfloat16")
    check_matmul(cuda, a, b)
    check_matmul(cuda, b.T, a.T)


@on_routes(["tiny", "gathering"])
def test_any_nonzero_byte_is_true(cuda, route):
    a, b = (place(random((80, 80), "uint8", limit=3)).view(bool) for _ in range(2))
    counts = (a.view(np.uint8) != 0).astype(int) @ (b.T.view(np.uint8) != 0).astype(int)
    for weights in (b.T, specs.Packed(b.T)):
        np.testing.assert_array_equal(cuda.call(ng.matmul, a, weights, out_dtype="int32"), counts)


@on_routes(MAIN_ROUTES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_strides_and_batches(cuda, route, dtype):
    a, b = factors(72, 136, 200, dtype)
    for layout in ("transposed", "padded", "padded_transposed", "stepped", "reversed"):
        check_matmul(cuda, place(a, layout), place(b, layout), out=poisoned((72, 136), dtype, layout))
    # Pitches that TMA takes, at addresses that it does not.
    wide_a, wide_b = factors(72, 144, 208, dtype)
    check_matmul(cuda, wide_a[:, 1:201], wide_b[:200, :136])
    check_matmul(cuda, wide_a[:, :200], wide_b[:200, 3:139])
    for k in (136, 37):
        for a_batch, b_batch in [((5,), (5,)), ((), (3,)), ((2, 1, 3), (4, 1)), ((2, 1, 2, 1), (3, 1, 2))]:
            check_matmul(cuda, random((*a_batch, 40, k), dtype), random((*b_batch, k, 24), dtype))
    heads = random((2, 50, 3, 64), dtype).transpose(0, 2, 1, 3)
    check_matmul(cuda, heads, heads.swapaxes(-1, -2))


@on_routes(MAIN_ROUTES)
def test_fused_operands_of_every_shape(cuda, route):
    for m, n in [(272, 520), (77, 131)]:
        a, b = random((2, m, 1200), "bfloat16"), random((2, 1200, n), "bfloat16")
        for bias, residual in [((n,), (2, m, n)), ((m, 1), (m, n)), ((2, 1, 1), (2, 1, n))]:
            for layout in ("C", "transposed"):
                post_ops = ["gelu", specs.Binary("add", place(random(residual, "bfloat16"), layout))]
                check_matmul(cuda, a, b, bias=random(bias), post_ops=post_ops)


@on_routes(MAIN_ROUTES)
def test_quantised_layer(cuda, route):
    for m, n in [(140, 272), (33, 75)]:
        check_quantised_layer(cuda, m, n)


@on_routes(["large", "split_3"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float32", "float64"])
def test_accumulating_into_each_width(cuda, route, dtype):
    for n in (144, 67):
        a, b = random((70, 400), "int8", limit=2), random((400, n), "int8", limit=2)
        check_matmul(cuda, a, b, post_ops=[specs.Accumulate()], out=place(random((70, n), dtype, limit=99)))


@on_routes(["large", "tiny"])
def test_users_function(cuda, route):
    def bump(x):
        return math.sqrt(x) if x > 1 else x

    a, b = factors(130, 140, 64, "float16")
    plain = cuda.call(ng.matmul, a, b, out_dtype="float32")
    fused = cuda.call(ng.matmul, a, b, post_ops=[bump], out_dtype="float32")
    np.testing.assert_allclose(fused, np.where(plain > 1, np.sqrt(abs(plain)), plain), rtol=2**-22)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rows_have_the_same_bits_on_every_route_that_keeps_k_whole(cuda, dtype):
    a, b = factors(600, 300, 2056, dtype)
    with forced("large"):
        whole = cuda.call(ng.matmul, a, b, out_dtype="float32")
    for name in (name for name, route in ROUTES.items() if route.splits == route.shares == 1):
        for rows, layout in [(slice(7, 8), "C"), (slice(8, 408), "transposed"), (slice(0, 600, 3), "padded")]:
            with forced(name):
                part = cuda.call(ng.matmul, place(a[rows], layout), specs.Packed(b), out_dtype="float32")
            assert_same_bits(part, whole[rows])


@on_routes(["split_3", "split_8"])
def test_parts_of_k_add_up_in_a_fixed_order(route):
    a, b = torch.randn(100, 9000, device="cuda").half(), torch.randn(9000, 200, device="cuda").half()
    first, *others = (ng.matmul(a, b, out_dtype="float32") for _ in range(100))
    assert all(torch.equal(first, other) for other in others)


def whole_numbers(shape, dtype):
    """So small that the tensor cores sum 128 products of them exactly, even in fp8."""
    return array(random(shape, "int8", limit=4), dtype)


@on_routes()
@pytest.mark.parametrize("types", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)], ids="-".join)
def test_float8_orders_and_edges(cuda, route, types):
    for m, n, k in [(272, 304, 1040), (131, 261, 203), (1, 70, 528), (9, 5, 1)]:
        a, b = whole_numbers((m, k), types[0]), whole_numbers((k, n), types[1])
        for a_layout, b_layout in itertools.product(("C", "transposed"), repeat=2):
            check_matmul(cuda, place(a, a_layout), place(b, b_layout))
        check_matmul(cuda, a, specs.Packed(b))


@on_routes(MAIN_ROUTES)
def test_float8_layer(cuda, route):
    a, b = whole_numbers((2, 140, 400), E5M2), whole_numbers((400, 272), E4M3)
    a[0, 3, 5], a[1, 70, 399], b[130, 200] = np.inf, np.nan, np.nan
    terms = {"bias": random(272), "post_ops": [specs.Binary("add", random((140, 272), "bfloat16")), "relu"]}
    weights = specs.Packed(specs.Quantized(b, scales(272, 0.1)))
    check_matmul(cuda, a, weights, a_scale=scales((140, 1), 0.1), out_dtype="bfloat16", **terms)


@on_routes(["large_pairs", "split_3", "gathering"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_pair_of_float8_values(cuda, route, dtype):
    a, b = (np.arange(256, dtype=np.uint8).view(BY_NAME[name]) for name in (dtype, E4M3))
    check_matmul(cuda, a[:, None], b[None])


@on_routes(["large_pairs", "wide", "small", "split_3", "gathering"])
@pytest.mark.parametrize("kind", ["normal", "positive"])
@pytest.mark.parametrize("types", [(E4M3, E4M3), (E5M2, E4M3)], ids="-".join)
def test_float8_is_as_accurate_as_cublas(route, kind, types):
    torch.manual_seed(0)
    one = torch.ones((), device="cuda")
    for k in (128, 1040, 16384):
        a, b = (DISTRIBUTIONS[kind](512, k).to(getattr(torch, name)) for name in types)
        exact = a.double() @ b.T.double()
        ours = ng.matmul(a, b.T) - exact
        theirs = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=False) - exact
        assert ours.norm() <= 2 * theirs.norm()
        assert ours.abs().max() <= 2 * theirs.abs().max()


@on_routes(FLOAT32_ROUTES)
def test_float32_edges(cuda, route):
    for m, n, k in [(272, 304, 1040), (131, 261, 203), (1, 70, 64), (9, 5, 1)]:
        a, b = factors(m, n, k)
        for a_layout, b_layout in itertools.product(("C", "transposed"), repeat=2):
            check_matmul(cuda, place(a, a_layout), place(b, b_layout))
        check_matmul(cuda, a, specs.Packed(b))


DISTRIBUTIONS = {
    "normal": lambda *shape: torch.randn(shape, device="cuda"),
    "positive": lambda *shape: torch.rand(shape, device="cuda"),
    "wide": lambda *shape: (
        torch.randn(shape, device="cuda") * 2 ** (60 * torch.rand(shape, device="cuda") - 30)
    ),
}


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
@pytest.mark.parametrize(
    "shape",
    [(4096, 4096, 128), (2048, 2048, 256), (2048, 2048, 4096), (1024, 1024, 32768), (1536, 1536, 65536)],
)
def test_float32_is_as_accurate_as_cublas(kind, shape):
    (m, n, k), _ = shape, torch.manual_seed(0)
    assert "wgmma" in implementation(m, n, k, "float32")
    assert not torch.backends.cuda.matmul.allow_tf32
    a, b = DISTRIBUTIONS[kind](m, k), DISTRIBUTIONS[kind](k, n)
    exact = a.double() @ b.double()
    ours, theirs = ng.matmul(a, b) - exact, a @ b - exact
    assert ours.norm() <= 2 * theirs.norm()
    assert ours.abs().max() <= 2 * theirs.abs().max()


@on_routes(FLOAT32_ROUTES)
def test_float32_extremes(cuda, route):
    largest, least = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal
    values = [
        np.inf,
        -np.inf,
        np.nan,
        largest,
        -largest,
        2.0**111,
        1e30,
        1e31 / 3,
        1e23 / 3,
        1e-35 / 3,
        1e-30,
        1e-38,
        3 * least,
        -least,
        0,
        1 / 3,
        2.0**60,
    ]
    # One term in each sum, so that every order gives the same correctly rounded result.
    a, b = np.zeros((140, 150), np.float32), np.zeros((150, 154), np.float32)
    a[:, 77], b[77] = np.resize(array(values, "float32"), 140), np.resize(array(values, "float32"), 154)
    with np.errstate(all="ignore"):
        expected = a[:, 77:78] * b[77]
    np.testing.assert_allclose(cuda.call(ng.matmul, a, b), expected, rtol=2**-22, atol=float(least))
    # Subnormal operands keep every bit.
    tiny = random((140, 150), "int32", limit=2**23).astype(np.float32) * least
    assert_same_bits(cuda.call(ng.matmul, tiny, np.eye(150, dtype=np.float32)), tiny)
    a, b = factors(140, 154, 150)
    a[3, 5], a[3, 100], a[70, 149], b[5, 9], b[0, 153] = np.inf, -np.inf, np.nan, 0, np.inf
    check_matmul(cuda, a, b)
    check_matmul(cuda, a, specs.Packed(b))


def took_tensor_cores(cuda, a, b):
    """Their bits differ from those of the portable kernels, which stand by."""
    ours = cuda.call(ng.matmul, a, b)
    with choosing_again() as patch:
        patch.setattr(routes, "choose", lambda problem, limits: None)
        return not np.array_equal(ours, cuda.call(ng.matmul, a, b), equal_nan=True)


@on_routes(FLOAT32_ROUTES)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1), (1e15, 1e15), (1e15, 1), (1e-3, 1e33), (1e36, 1e-36), (1e-40, 1e5), (1e-15, 1e-15)],
    ids=str,
)
def test_float32_of_any_size_stays_on_the_tensor_cores(cuda, route, sizes):
    a, b = (place(x * np.float32(size)) for x, size in zip(factors(140, 154, 150), sizes, strict=True))
    a[3, 5], a[3, 100], a[4, 5], a[70, 149], a[80, 0] = np.inf, -np.inf, -np.inf, np.nan, 0
    b[5, 9], b[5, 10], b[0, 153], b[149, 20] = 0, np.inf, np.inf, np.nan
    check_matmul(cuda, a, b)
    check_matmul(cuda, a, specs.Packed(b))
    assert took_tensor_cores(cuda, a, b)


@on_routes(FLOAT32_ROUTES)
@pytest.mark.parametrize(("usual", "stray"), [(1, 1e36), (1e15, 1e-30), (1e30, 1e-44)])
def test_float32_out_of_range_goes_to_the_portable_kernels(cuda, route, usual, stray):
    for shape, side in itertools.product([(140, 154, 150), (70, 60, 3000)], (0, 1)):
        pair = factors(*shape)
        pair[side][...] *= usual
        pair[side][-1, -1], pair[side][0, 0] = stray, 1e-30
        check_matmul(cuda, *pair, post_ops=[specs.Accumulate(0.5)], out=place(random(shape[:2])))
        assert not took_tensor_cores(cuda, *pair)


def test_a_graph_chooses_by_the_data_of_each_replay():
    a, b = (torch.randint(-3, 4, (2048, 2048), device="cuda").float() for _ in range(2))
    ng.matmul(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ng.matmul(a, b)
    a[7] = 0
    for value, scale in [(2.0**120, 1), (1, 2.0**60), (math.inf, 1), (2.0**-140, 1), (1, 2.0**-60)]:
        a *= scale
        a[7, 9] = value
        graph.replay()
        torch.testing.assert_close(result, (a.double() @ b.double()).float(), rtol=0, atol=0, equal_nan=True)


@on_routes()
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float32", E4M3])
def test_stress(route, dtype):
    """Ragged products, back to back so that they overlap. Small integers make every sum exact."""
    generator, kind = np.random.default_rng(0), getattr(torch, dtype)
    torch.manual_seed(0)

    def operand(batch, rows, columns):
        flipped = generator.integers(2)
        rows, columns = (columns, rows) if flipped else (rows, columns)
        pitch = -(-columns // 16) * 16 if generator.integers(4) else columns
        x = torch.randint(-3, 4, (batch, rows, pitch), device="cuda").to(kind)[..., :columns]
        return x.mT if flipped else x

    wrong = []
    for _ in range(40):
        m, n, k = (int(2 ** generator.uniform(3, 11.7)) for _ in range(3))
        batch = int(generator.choice([1, 1, 3]))
        a, b = operand(batch, m, k), operand(batch, k, n)
        result = {"int8": torch.int32, E4M3: torch.float32}.get(dtype, kind)
        outs = torch.full((4, batch, m, n), 77, dtype=result, device="cuda")
        for out in outs:
            ng.matmul(a, b, out=out)
        wrong.append(((batch, m, n, k), (outs != (a.double() @ b.double()).to(outs.dtype)).sum()))
    assert [shape for shape, count in wrong if count] == []


def test_each_product_waits_for_the_one_before():
    """These kernels start early, and here each reads what the last one wrote."""
    torch.manual_seed(0)
    for size in (200, 203, 2048):
        order = torch.randperm(size, device="cuda")
        shuffle = torch.eye(size, dtype=torch.bfloat16, device="cuda")[:, order].contiguous()
        x = expected = torch.randn(size, size, device="cuda").bfloat16()
        for _ in range(50):
            expected = expected[:, order]
        torch.cuda._sleep(20_000_000)  # lets the host queue them all
        for _ in range(50):
            x = ng.matmul(x, shuffle)
        assert torch.equal(x, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_streams_threads_and_graphs(dtype):
    """The ragged K needs scratch, which must belong to each call's own stream."""
    a, b = (
        torch.randint(-3, 4, s, device="cuda").to(getattr(torch, dtype)) for s in [(2048, 1023), (1023, 2048)]
    )
    expected = (a.double() @ b.double()).to(a.dtype)
    torch.cuda.synchronize()

    def is_right_on_a_new_stream(factor):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(5_000_000)
            return all(torch.equal(ng.matmul(a * factor, b), expected * factor) for _ in range(5))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right_on_a_new_stream, [1, 2, 4, 8]))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ng.matmul(a, b)
    a *= 2
    graph.replay()
    assert torch.equal(result, expected * 2)


def test_offsets_past_32_bits():
    a = torch.randint(-3, 4, (2**25 + 70, 144), dtype=torch.int8, device="cuda")
    b = torch.randint(-3, 4, (144, 40), dtype=torch.int8, device="cuda")
    for left, right in ((a, b), (a[:, 1:], b[1:])):
        result = ng.matmul(left, right)
        for rows in (slice(300), slice(-300, None)):
            assert torch.equal(result[rows], (left[rows].double() @ right.double()).int())
        del result


def implementation(m, n, k, dtype):
    shapes = (m, k), (k, n), (m, n)
    return ng.MatmulPlan(*(ng.TensorDesc(shape, dtype) for shape in shapes), device="cuda").implementation


def test_plans_name_the_route():
    assert implementation(4096, 4096, 4096, "bfloat16").endswith("wgmma 128x256, in pairs")
    assert implementation(2048, 512, 13, "bfloat16").endswith("gathering")
    assert implementation(2048, 2048, 2047, "bfloat16").endswith("a repacked")
    assert "portable" in implementation(4, 4, 4, "bfloat16")
