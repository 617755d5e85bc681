"""Fused functions give what NumPy gives, on every back end."""

import itertools
import math
import random as python_random

import ml_dtypes
import numpy as np
import pytest

import numgemm as ng
from numgemm.core import cache
from tests.harness import assert_same_bits, counted_traces, refused, tiers, untouched
from tests.operands import LAYOUTS, array, place, poisoned, random
from tests.oracle import fused as oracle

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 3.0, 1e-3, 100.0, np.inf, -np.inf, np.nan]


def listed(results):
    return results if isinstance(results, tuple) else (results,)


def run(backend, fused, *arguments, **options):
    return [backend.to_host(x) for x in listed(backend.call(fused, *arguments, **options))]


def check(backend, function, *arguments, layout="C", fused=None, **options):
    """Both new results, and results in poisoned arrays."""
    fused, expected = fused or ng.fuse(function), oracle.results(function, *arguments, **options)
    with untouched([arguments, options]):
        returned = backend.call(fused, *arguments, **options)
    outs = tuple(poisoned(x.shape, x.dtype, layout) for x in expected)
    with untouched([arguments, options]):
        backend.call(fused, *arguments, out=outs if isinstance(returned, tuple) else outs[0], **options)
    for index, (each, new, out) in enumerate(zip(expected, listed(returned), outs, strict=True)):
        try:
            each.check(backend.to_host(new))
            each.check(out)
        except AssertionError as error:
            error.add_note(f"in result {index}, for {[np.shape(x) for x in arguments]}")
            raise


def gated(x, gate):
    y = x * gate / (1 + np.exp(-gate))
    return y / np.sqrt((y * y).mean(axis=-1, keepdims=True) + 1e-6)


@pytest.mark.parametrize("dtype", tiers(["float32"], ["float16"], ["float64"], slow=["bfloat16"]))
def test_any_shape_and_layout(backend, dtype):
    fused = ng.fuse(gated)
    for layout, shape in zip(itertools.cycle(LAYOUTS), itertools.product((1, 3, 70), (1, 2, 17, 130, 5000))):
        x, gate = place(random(shape, dtype), layout), random(shape, dtype)
        check(backend, gated, x, gate, layout=layout, fused=fused)
    for shapes in [[(2, 3, 9), (9,)], [(4, 1), (2, 1, 9)], [(9,), (9,)], [(0, 4), (4,)], [(3, 0), (3, 1)]]:
        check(backend, gated, *(random(shape, dtype) for shape in shapes), fused=fused)


def ufuncs(names):
    return [getattr(np, name) for name in names.split() if hasattr(np, name)]


ON_FLOATS = {
    "arithmetic": "add subtract multiply divide negative positive absolute fabs square sqrt reciprocal",
    "rounding": "floor ceil trunc rint sign copysign heaviside minimum maximum fmin fmax modf conjugate",
    "tests": "less less_equal greater greater_equal equal not_equal isnan isinf isfinite signbit",
    "logic": "logical_and logical_or logical_xor logical_not degrees radians deg2rad rad2deg",
    "exponentials": "exp exp2 expm1 log log2 log10 log1p sinh cosh tanh",
    "powers": "power float_power cbrt hypot arcsinh arccosh arctanh",
    "angles": "sin cos tan arcsin arccos arctan arctan2",
    "remainders": "fmod remainder floor_divide divmod nextafter spacing frexp",
}
ON_INTEGERS = {
    "arithmetic": "add subtract multiply negative positive absolute square sign minimum maximum fmin fmax",
    "bits": "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift bitwise_count logical_xor",
    "division": "divide floor_divide remainder fmod divmod gcd lcm",
    "tests": "less greater_equal equal not_equal isnan isinf isfinite signbit logical_and",
}


def each_of(functions):
    return lambda *xs: tuple(result for f in functions for result in listed(f(*xs[: f.nin])))


@pytest.mark.parametrize("group", ON_FLOATS)
@pytest.mark.parametrize("dtype", tiers((), ["float32"], ["float16", "float64"]))
def test_ufuncs_of_floats(backend, group, dtype):
    x, y = (
        np.concatenate([array(specials, dtype), random(300, dtype)])
        for specials in zip(*itertools.product(SPECIALS, repeat=2), strict=True)
    )
    check(backend, each_of(ufuncs(ON_FLOATS[group])), x, y)


@pytest.mark.parametrize("group", ON_INTEGERS)
@pytest.mark.parametrize(
    ("x_type", "y_type"),
    tiers((), [("int8", "int8")], [("uint8", "int16"), ("uint32", "uint32"), ("int64", "int64")]),
)
def test_ufuncs_of_integers(backend, group, x_type, y_type):
    x, y = (np.concatenate([random(200, dtype), random(200, dtype, 9)]) for dtype in (x_type, y_type))
    check(backend, each_of(ufuncs(ON_INTEGERS[group])), x, y)


@pytest.mark.one_isa
def test_ufuncs_of_bools(backend):
    names = "add multiply absolute invert minimum maximum bitwise_xor less greater_equal equal isnan exp"
    check(backend, each_of(ufuncs(names)), *array([[0, 0, 1, 1], [0, 1, 0, 1]], "bool"))


@pytest.mark.one_isa
def test_the_remaining_functions(backend):
    special = pytest.importorskip("scipy.special")

    def function(x, y, n):
        sums = np.logaddexp(abs(x), y), np.logaddexp2(abs(x), y)
        return *sums, special.erf(x), special.expit(x), np.ldexp(x, n), np.ldexp(x, 3), n ** abs(n)

    check(backend, function, random(99), random(99), random(99, "int32", 20))


@pytest.mark.one_isa
def test_operators_and_powers(backend):
    def function(x, n, p):
        powers = x**2, x**3, x**-1, abs(x) ** 0.5, x**0, 2**x, abs(x) ** p, n**3, n**7
        return *powers, +x, 1 - x, 1 / x, 7 % n, 7 // n, *divmod(n, 3), 1 << (n & 3), n >> 1, ~n ^ 5 | 64

    check(backend, function, random(70), random(70, "int8"), 1.5)


@pytest.mark.one_isa
def test_integers_wrap_at_each_step_and_astype_truncates(backend):
    def function(a, x):
        converted = x.astype(np.int32), x.astype("int8"), x.astype(bool), x.astype(np.float16) * x
        return (a + a) // 2, (a * a).astype(np.int32), a.astype(np.int16) * a, a.astype(np.uint16), *converted

    check(backend, function, random(99, "int8"), np.clip(random(99) * 50, -127, 127))


@pytest.mark.one_isa
def test_comparisons_of_integers_are_exact(backend):
    fused = ng.fuse(lambda s, u, n: (s < u, u == s, u > n, n >= s.astype(np.int8), u != -1, s == 2**63 - 1))
    signed, unsigned = [-1, 2**63 - 1, 2**63 - 2, 5], [2**64 - 1, 2**63, 2**63 - 2, 0]
    for n in (0, -1, 200, -200, 2**63, 2**64, -(2**70)):
        got = run(backend, fused, np.int64(signed), np.uint64(unsigned), n)
        for *row, s, u in zip(*got, signed, unsigned, strict=True):
            assert row == [s < u, u == s, u > n, n >= (s + 128) % 256 - 128, True, s == 2**63 - 1]


@pytest.mark.one_isa
def test_where_and_clip(backend):
    def function(x, n, low):
        chosen = np.where(x > 0, x, 0), np.where(n, n, 1.5), np.where(x < 0, 1, n)
        return *chosen, np.clip(x, low, 1), np.clip(x, None, n), np.clip(n, 3, None), np.clip(x, 1, -1)

    check(
        backend,
        function,
        np.concatenate([array(SPECIALS, "float32"), random(50)]),
        random(63, "int8", 9),
        -0.5,
    )
    clipped, wrapped = run(
        backend, ng.fuse(lambda n: (n.clip(-1, 300), np.where(n, n, -1))), np.uint8([0, 255])
    )
    assert_same_bits(clipped, np.uint8([0, 255]))
    assert_same_bits(wrapped, np.uint8([255, 255]))


def statistics(x):
    kept = x.sum(-1, keepdims=True), np.max(x, axis=-1, keepdims=True), x.argmin(-1, keepdims=True)
    spreads = x.var(-1), np.var(x, axis=-1, ddof=1), x.std(-1)
    return *kept, *spreads, np.sum(x, -1), x.mean(axis=x.ndim - 1), x.min(-1), np.argmax(x, -1)


@pytest.mark.parametrize(
    "dtype", tiers(["float32"], ["float16", "int8", "bool"], ["bfloat16", "float64", "uint32", "int64"])
)
def test_every_reduction(backend, dtype):
    fused = ng.fuse(statistics)
    for shape in [(5, 1), (70, 3), (3, 100), (2, 20_001), (0, 4), (9,), (2, 3, 40)]:
        check(backend, statistics, random(shape, dtype), fused=fused)


def test_reductions_of_special_values(backend):
    check(
        backend, statistics, array([*itertools.product([0, 1, np.inf, -np.inf, np.nan], repeat=3)], "float32")
    )
    x = random((4, 300))
    x[0, [77, 200]], x[1, [5, 250]], x[2] = np.nan, 9, -np.inf
    check(backend, statistics, x)


@pytest.mark.one_isa
def test_empty_rows(backend):
    check(backend, lambda x: (x.sum(-1), x.mean(-1), x.var(-1, keepdims=True), x + 1), random((3, 0)))
    with refused(ValueError, "empty"):
        backend.call(ng.fuse(lambda x: x.argmax(-1)), random((3, 0)))


@pytest.mark.one_isa
def test_a_long_sum_is_as_accurate_as_a_blocked_one(backend):
    (total,) = run(backend, ng.fuse(lambda x: x.sum()), np.full(3_000_000, 0.1, np.float32))
    assert abs(total / (3_000_000 * float(np.float32(0.1))) - 1) < 2e-5


@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_are_rounded_once(backend, dtype):
    fused = ng.fuse(lambda x: ((x + 4096).astype(x.dtype) - 4096, x * 60_000 * 4 / 2**18))
    x = array(np.arange(-32, 32) / 8, dtype)
    same, scaled = run(backend, fused, x)
    assert_same_bits(same, x)
    assert_same_bits(scaled, (x.astype(np.float32) * 240_000 / 2**18).astype(x.dtype))


@pytest.mark.one_isa
def test_8_bit_floats_compute_in_float32(backend):
    x = (np.arange(-12, 12).reshape(2, 12) / 4).astype(ml_dtypes.float8_e4m3fn)
    got = backend.call(ng.fuse(lambda x: (x + 256) - 256 + x.max(-1, keepdims=True)), x, out=np.empty_like(x))
    wide = x.astype(np.float32)
    assert_same_bits(got, (wide + wide.max(-1, keepdims=True)).astype(x.dtype))


ODD_SHAPES = {
    "a row's own operand": (lambda x, b: x.sum(-1) * b, [(6, 6), (6,)], [(2, 3, 5), (3,)], [(1, 5), (4,)]),
    "a kept one": (
        lambda x, b: x.sum(-1, keepdims=True) + b,
        [(4, 5), (4, 1)],
        [(4, 5), (7,)],
        [(4, 0), (1,)],
    ),
    "both ways at once": (lambda x, w: (x * w).sum(-1) + w, [(5, 5), (5,)], [(4, 1), (1,)]),
    "two lengths": (lambda x, y: x.max(-1) - y.mean(-1), [(4, 5), (4, 5)], [(4, 5), (4, 9)], [(4, 5), (3,)]),
    "a row of one": (lambda x, y: x * y.sum(-1, keepdims=True), [(4, 5), (4, 1)], [(4, 5), (5,)]),
    "twice over": (lambda x, y: x.sum(-1, keepdims=True).max(-1) + y, [(4, 5), (4,)], [(4, 1), (4,)]),
    "rows across rows": (lambda x, y: x.sum(-1) + y.sum(-1, keepdims=True), [(4, 4, 4), (4, 4)]),
    "results apart": (
        lambda x, y: (x * 2, y + 1),
        [(4, 5), (4, 5)],
        [(4, 5), (5,)],
        [(0, 2), (3,)],
        [(), ()],
    ),
    "fewer rows": (lambda x, y: (x * y, y.sum(-1)), [(4, 5), (4, 5)], [(4, 5), (5,)], [(0, 5), (1, 5)]),
}


@pytest.mark.one_isa
@pytest.mark.parametrize("case", ODD_SHAPES)
def test_shapes_that_share_no_rows(backend, case):
    function, *examples = ODD_SHAPES[case]
    for shapes in examples:
        check(backend, function, *map(random, shapes))


@pytest.mark.one_isa
def test_scalars_follow_python_and_then_numpy(backend):
    def function(x, n, a, k, flag, *, scale=2):
        width = x.shape[-1]
        floats = x * (1 - a) / math.sqrt(width * k), x * (k / width) ** 0.5 * scale, x * np.sqrt(a)
        return *floats, n * (k // 2 + flag), n + (width > k), n * np.int16(300), x * np.float32(3)

    for a, k, flag in [(0.25, 3, True), (1e-3, 40, False)]:
        check(backend, function, random((3, 9)), random((3, 9), "int8"), a, k, flag)
    check(backend, lambda x, y, z: x * y + z, np.float16(2), np.array(3, np.int8), z=0.5)
    check(backend, lambda n, k: (n + (2**62 + 1), n ^ k), random(9, "uint64"), 2**64 - 3)


@pytest.mark.one_isa
def test_new_scalars_sizes_and_strides_compile_nothing(backend):
    def function(x, b, a, k):
        return (x - x.mean(-1, keepdims=True)) * a / x.shape[-1] + b * k

    fused, builds, traced = ng.fuse(function), set(), 0
    for a, k, shape, b_shape, layout in [
        (0.5, 1, (3, 9), (3, 9), "C"),
        (2.5, 2**40, (5, 11), (5, 1), "F"),
        (-1.0, -7, (4, 2), (1, 2), "stepped"),
    ]:
        arguments = place(random(shape), layout), random(b_shape), a, k
        with counted_traces() as traces:
            (got,) = run(backend, fused, *arguments)
        traced += len(traces)
        oracle.results(function, *arguments)[0].check(got)
        builds.add(cache.builds)
    assert traced == len(builds) == 1


@pytest.mark.one_isa
def test_out_dtype_rounds_and_saturates(backend):
    x = np.concatenate([array(SPECIALS, "float32"), random(50) * 200])
    check(backend, lambda x, n: (x, -x, n + n), x, random(63, "int16"), out_dtype=("int8", None, "uint8"))


@pytest.mark.one_isa
def test_in_place_operators_change_every_name_of_a_temporary(backend):
    def function(x, n):
        y = same = x * 2
        y -= y.max(-1, keepdims=True)
        np.exp(y, out=y)
        m = n + 1
        m *= n.astype(np.int32)
        return same, m

    check(backend, function, random((3, 9)), random((3, 9), "int8"))


OVERLAPS = {
    "in place": (gated, lambda z: (z[:6], z[6:]), lambda z: z[:6]),
    "shifted": (gated, lambda z: (z[:6], z[6:]), lambda z: z[1:7]),
    "a row's result": (lambda x: x.sum(-1), lambda z: (z,), lambda z: z[::-1, 0]),
    "swapped": (lambda x, y: (y, x + y), lambda z: (z[:6], z[6:]), lambda z: (z[:6], z[6:])),
    "interleaved": (
        lambda x, y: (x - y, x + y),
        lambda z: (z[:, ::2], z[:, 1::2]),
        lambda z: (z[:, ::2], z[:, 1::2]),
    ),
    "rows of one": (
        lambda x: (x.sum(-1, keepdims=True) * 2, x + 1),
        lambda z: (z[:6, :1],),
        lambda z: (z[:6, :1], z[6:, :1]),
    ),
    "launch by launch": (
        lambda x, y: (x * 2, x.sum(-1) + y),
        lambda z: (z[:6], z[6:, 0][:1]),
        lambda z: (z[:6], z[6:, 1]),
    ),
    "apart": (lambda x, y: (y * 2, x + y), lambda z: (z[:6], z[6]), lambda z: (z[6], z[:6])),
}


@pytest.mark.one_isa
@pytest.mark.parametrize("case", OVERLAPS)
def test_out_may_overlap_inputs(backend, case):
    function, inputs, outs = OVERLAPS[case]
    fused = ng.fuse(function)
    for z in (random((12, 70)), random((12, 70))):
        expected = oracle.results(function, *[x.copy() for x in inputs(z)])
        backend.call(fused, *inputs(z), out=outs(z))
        for each, out in zip(expected, listed(outs(z)), strict=True):
            each.check(out)


@pytest.mark.one_isa
def test_arrays_that_it_closes_over_are_read_at_each_call(backend):
    weights, x = random(9), random((3, 9))
    function = lambda x: (weights * x).sum(-1) + [1, 2, 3]  # noqa: E731
    fused = ng.fuse(function)
    for _ in range(3):
        oracle.results(function, x)[0].check(*run(backend, fused, x))
        weights += 1


FLOAT_FORMS = (
    *("({} + {})", "({} - {})", "({} * {})", "({} / (1 + abs({})))", "np.maximum({}, {})", "np.tanh({})"),
    *(
        "np.exp(-abs({}))",
        "np.sqrt(abs({}) + 1)",
        "np.where(x > y, {}, {})",
        "np.clip({}, -1, a)",
        "({} * a)",
    ),
    *(
        "({} + x).mean(-1, keepdims=True)",
        "({} * y).max(-1, keepdims=True)",
        "(x - {}).var(-1, keepdims=True)",
    ),
)
INTEGER_FORMS = (
    *(
        "({} + {})",
        "({} - {})",
        "({} * {})",
        "({} // ({} | 1))",
        "({} % 7)",
        "({} ^ {})",
        "np.minimum({}, {})",
    ),
    *("({} >> 2)", "np.where(x > y, {}, {})", "{}.astype('int8')", "{}.astype('uint16')", "({} * a)"),
    *("({} + x).sum(-1, keepdims=True).astype('int32')", "({} * y).argmax(-1, keepdims=True)"),
)


def expression(generator, forms, depth):
    if not depth:
        return generator.choice("xy")
    form = generator.choice(forms)
    operands = [expression(generator, forms, generator.randrange(depth)) for _ in range(form.count("{}") - 1)]
    operands.insert(generator.randint(0, len(operands)), expression(generator, forms, depth - 1))
    return form.format(*operands)


@pytest.mark.parametrize("seed", tiers(range(2), range(3), range(120), slow=range(8)))
def test_random_expressions(backend, seed):
    generator = python_random.Random(seed)
    forms, types, a = [
        (FLOAT_FORMS, ("float32", "float32", "float16", "float64"), 0.75),
        (INTEGER_FORMS, ("int8", "uint8", "int16", "uint32", "int64"), 3),
    ][seed % 2]
    ends = [generator.choice(["", "", ".min(-1)", ".sum(axis=-1)"]) for _ in range(generator.randint(1, 3))]
    source = f"lambda x, y, a: ({''.join(expression(generator, forms, 4) + end + ', ' for end in ends)})"
    print(source)
    function, x_type, y_type = eval(source), generator.choice(types), generator.choice(types)
    fused = ng.fuse(function)
    for _ in range(3):
        shape = generator.choice([1, 3, 40]), generator.choice([2, 7, 64, 700])
        x = place(random(shape, x_type), generator.choice(LAYOUTS))
        y = random(generator.choice([shape, shape, shape[1:], (shape[0], 1)]), y_type)
        check(backend, function, x, y, a, fused=fused, layout=generator.choice(LAYOUTS))
