"""einsum, tensordot and complex products against NumPy's. Small whole numbers make every sum exact."""

import itertools
import random as stdlib_random
import string

import numpy as np
import pytest

import numgemm as ng
from tests.harness import refused, tiers, untouched
from tests.operands import LAYOUTS, place, poisoned, random
from tests.oracle import dtypes

pytestmark = pytest.mark.one_isa  # all of it is lowering


def whole(shape, dtype="float32", layout="C"):
    if not dtype.startswith("complex"):
        values = random(shape, "int8", 3)
        return place((abs(values) if dtype[0] == "u" else values).astype(dtypes.dtype(dtype)), layout)
    values = np.asarray(random(shape, "int8", 3) + 1j * random(shape, "int8", 3), dtype)
    if layout in ("reversed", "stepped") and shape:
        return np.repeat(values, 2, -1)[..., :: 2 if layout == "stepped" else -2]
    return values.copy("C" if layout == "C" else "F")


def wide(x):
    return x.astype(complex if x.dtype.kind == "c" else float) if isinstance(x, np.ndarray) else x


def check(backend, function, expected, dtype, /, *args, layout="C", **kwargs):
    """A new result, and then one into a poisoned `out`."""
    note = str([(x.dtype, x.shape, x.strides) if isinstance(x, np.ndarray) else x for x in args])
    with untouched(args):
        result = np.asarray(backend.call(function, *args, **kwargs))
    assert (result.dtype.name, result.shape) == (dtype, np.shape(expected)), note
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(wide(result), expected, note)
    if dtype.startswith("complex"):
        out = whole(result.shape, dtype, layout)
        out[...] = np.nan
    else:
        out = poisoned(result.shape, dtype, layout)
    with untouched(args if dtype.startswith("complex") else [args, out], None if "complex" in dtype else out):
        assert backend.call(function, *args, out=out, **kwargs) is out
    np.testing.assert_array_equal(wide(out), expected, note)


def check_einsum(backend, dtype, subscripts, *operands, **kwargs):
    expected = np.einsum(subscripts, *map(wide, operands))
    expected = expected != 0 if dtype == "bool" else expected
    check(backend, ng.einsum, expected, dtype, subscripts, *operands, **kwargs)


def shaped(subscripts, dtype="float32", **sizes):
    terms = subscripts.partition("->")[0].split(",")
    return [whole(tuple(sizes.get(x, 2 + ord(x) % 4) for x in term), dtype) for term in terms]


def drawn(choose, types, extents):
    """Subscripts with ellipses, diagonals and axes of size 1, and operands in any layout."""
    sizes = {letter: choose.choice(extents) for letter in "abcDE"}
    batch, terms, operands = [choose.choice((1, 2, 3)) for _ in range(choose.choice((0, 0, 1, 2)))], [], []
    for place_ in range(choose.choice((1, 2, 2, 2, 3, 4, 5))):
        letters = choose.choices(list(sizes), k=choose.randint(0, 4))
        own = {letter: 1 if choose.random() < 0.1 else size for letter, size in sizes.items()}
        shape = [own[letter] for letter in letters]
        if batch and choose.random() < 0.7:
            at = choose.randint(0, len(letters))
            letters.insert(at, "...")
            shape[at:at] = [choose.choice((n, n, 1)) for n in batch[choose.randint(0, len(batch)) :]]
        terms.append("".join(letters))
        dtype = choose.choice(types) if place_ else types[0]
        operands.append(whole(tuple(shape), dtype, choose.choice(LAYOUTS[:-1])))
    inputs = ",".join(terms)
    result = [letter for letter in sizes if letter in inputs and choose.random() < 0.6] + ["..."]
    choose.shuffle(result)
    return inputs if choose.random() < 0.2 else f"{inputs}->{''.join(result)}", operands


@pytest.mark.parametrize(
    ("types", "extents", "count"),
    [
        (("float32",), (1, 2, 3, 4), 100),
        (("complex64", "complex64", "float32"), (1, 2, 3, 4), 60),
        pytest.param(("float64",), (0, 1, 2, 5, 7, 9, 12), 300, marks=pytest.mark.exhaustive),
        pytest.param(
            ("complex128", "complex128", "float64"), (0, 1, 2, 5, 7, 9), 200, marks=pytest.mark.exhaustive
        ),
        pytest.param(("int64",), (1, 2, 3, 4), 60, marks=pytest.mark.exhaustive),
    ],
)
def test_random_subscripts(backend, types, extents, count):
    choose = stdlib_random.Random(count)
    for _ in range(count):
        subscripts, operands = drawn(choose, types, extents)
        check_einsum(backend, types[0], subscripts, *operands, layout=choose.choice(LAYOUTS[:-1]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_sizes_at_which_copies_pay(backend, dtype):
    for subscripts in ("ijk,jr->irk", "pqrs,qj->pjrs", "aebf,dfce->abcd", "ijb,jkb->ikb", "aib,cid->acbd"):
        sizes = {letter: 9 + ord(letter) % 7 for letter in subscripts}
        check_einsum(backend, dtype, subscripts, *shaped(subscripts, dtype, **sizes))


def test_many_axes(backend):
    for subscripts in ("abcdefghijkz,kjihgfedcbaz->bdfhjacegik", "abcdefghijkl,lkjihgfedcba->"):
        check_einsum(backend, "float32", subscripts, *shaped(subscripts, **dict.fromkeys(subscripts, 2)))


def ranked(rank, twos, dtype="float32", layout="F"):
    """So many of its first axes have 2 elements, and the rest have 1."""
    return whole((2,) * twos, dtype, layout).reshape((2,) * twos + (1,) * (rank - twos))


MOST_AXES = 32 if np.__version__ < "2" else 64


def with_many_axes(most=MOST_AXES):
    """The name of a function, and its arguments."""
    letters, x = string.ascii_letters[:15], ranked(15, 15)
    shuffled = "".join(stdlib_random.Random(0).sample(letters, 15))
    half, wide_x = most // 2, ranked(most, 5)
    return [
        ("einsum", (f"{letters}->{shuffled}", x)),
        ("einsum", (f"{letters}->{letters[::2]}", x)),
        ("einsum", (f"{letters},{shuffled}->{letters[:0:-1]}", x, x)),
        ("einsum", (f"{letters},XYcl->{letters.replace('c', 'X').replace('l', 'Y')}", x, ranked(4, 4))),
        (
            "einsum",
            (f"{letters},Xc->{shuffled.replace('c', 'X')}", ranked(15, 15, "complex64"), ranked(2, 2)),
        ),
        ("einsum", ("...,...", wide_x, wide_x.T)),
        ("einsum", ("ij...,jk...,kl...->il...", *[ranked(most - 2, 5)] * 2, ranked(most - 3, 3))),
        ("tensordot", (x, ranked(14, 14), (list(range(0, 14, 2)), [13, 1, 4, 0, 7, 9, 2]))),
        ("tensordot", (ranked(half + 1, 4), ranked(half + 1, 3), (1, 2))),
        ("tensordot", (wide_x, wide_x, [list(range(2, most))] * 2)),
    ]


@pytest.mark.one_isa
def test_as_many_axes_as_numpy_takes(backend):
    for name, arguments in with_many_axes():
        expected = getattr(np, name)(*arguments)
        check(backend, getattr(ng, name), expected, expected.dtype.name, *arguments)


@pytest.mark.slow
@pytest.mark.one_isa
@pytest.mark.parametrize("library", [np, ng], ids=["numpy", "numgemm"])
def test_as_many_axes_in_a_fused_function(backend, library):
    for name, arguments in with_many_axes():
        fused = ng.fuse(lambda *given, name=name: getattr(library, name)(*given) * 2)
        np.testing.assert_array_equal(backend.call(fused, *arguments), getattr(np, name)(*arguments) * 2)


def test_too_many_axes():
    with refused(ValueError, "dimensions|dimension"):
        ng.tensordot(x := ranked(MOST_AXES // 2 + 1, 1), x, 0)


# The types of two operands, and einsum's `dtype`.
COMPUTED_IN = tiers(
    one_isa=[("int8", "uint8", "int16"), ("float32", "float32", "float64")],
    slow=[("int8", "int8", "int8"), ("int16", "uint8", "int16"), ("float32", "int8", "complex64")],
    exhaustive=[
        ("uint8", "uint8", "uint32"),
        ("uint16", "uint8", "uint16"),
        ("uint16", "uint16", "uint32"),
        ("uint32", "bool", "uint64"),
        ("int32", "int16", "int32"),
        ("int32", "uint32", "int64"),
        ("int8", "int8", "int64"),
        ("bool", "bool", "bool"),
        ("bool", "bool", "int8"),
        ("bool", "bool", "float32"),
        ("int8", "uint8", "float16"),
        ("int16", "float16", "float32"),
        ("int64", "int32", "float64"),
        ("complex64", "float32", "complex128"),
    ],
)


def in_a_type(left, right, dtype):
    """Subscripts and operands. Integers overflow `dtype`, and a float64's sums need more than float32."""

    def drawn(shape, name):
        if np.dtype(dtype).kind in "iub":
            return random(shape, name)
        x = whole(shape, "int8" if name == "bool" else name).astype(name)
        return x * x.dtype.type(4097) if dtype in ("float64", "complex128") else x

    a, b = drawn((7, 9), left), drawn((9, 5), right)
    return [
        ("ij,jk", a, b),
        ("ij->i", a),
        ("ij->j", a),
        ("ij,jk,jk->ki", a, b, b),
        ("ij,ij->ij", a, a),
        ("ji", a),
    ]


@pytest.mark.parametrize(("left", "right", "dtype"), COMPUTED_IN)
def test_dtype(backend, left, right, dtype):
    for arguments in in_a_type(left, right, dtype):
        expected = np.einsum(arguments[0], *[x.astype(dtype) for x in arguments[1:]])
        check(backend, ng.einsum, wide(expected), dtype, *arguments, dtype=dtype)


@pytest.mark.parametrize(("left", "right", "dtype"), COMPUTED_IN)
def test_dtype_in_a_fused_function(backend, left, right, dtype):
    for library in (np, ng):
        arguments = in_a_type(left, right, dtype)[0]
        fused = ng.fuse(lambda *given, library=library: library.einsum(*given, dtype=dtype))
        found = backend.call(fused, *arguments)
        np.testing.assert_array_equal(found, np.einsum(*arguments, dtype=dtype), strict=True)


def test_dtype_wraps_before_out_dtype_saturates():
    x = np.int8([100, 100, 100])
    assert ng.einsum("i->", x, dtype="int8", out_dtype="float32") == 44
    assert ng.einsum("i->", x, dtype="int16", out_dtype="int8") == 127
    assert [ng.einsum("i->", x, dtype=each) for each in (np.int8, np.int16, np.int8)] == [44, 300, 44]


def test_empty_axes(backend):
    for sizes in ({"i": 0}, {"j": 0}, {"l": 0}):
        check_einsum(backend, "float32", "ijl,jk->ik", *shaped("ijl,jk", **sizes))


def test_bytes_are_summed_exactly(backend):
    x = np.full((2, 70_000), 255, np.uint8)
    check(backend, ng.einsum, 140_000 * 255**2, "int64", "ij,ij", x, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("subscripts", "types", "result"),
    [
        ("ij->ji", "int8", "int8"),
        ("ii->i", "bfloat16", "bfloat16"),
        ("ij->j", "int8", "int32"),
        ("ij->i", "float16", "float16"),
        ("ij->i", "bool", "bool"),
        ("ij,jk->ki", "int8 uint8", "int32"),
        ("ijl,jk->ik", "int8 int8", "int32"),
        ("i,j->ij", "int8 int8", "int32"),
        ("ij,jk", "bool bool", "bool"),
        ("ij,jk->ki", "float16 int8", "float16"),
        ("ij,jk->ki", "float32 int4", "float32"),
        ("ij,jkl->ki", "int8 int4", "int32"),
        ("ij,jk,kl", "int8 int8 int8", "int64"),
        ("ij,jk,kl", "uint8 uint8 uint8", "uint64"),
        ("ij,jk,kl", "bool bool bool", "bool"),
        ("ij,jk,k", "int8 uint8 float16", "float16"),
        ("ij,jk,kl", "float64 bfloat16 bfloat16", "float64"),
        ("ij,jk", "complex64 float64", "complex128"),
        ("ij,jk", "int8 complex64", "complex64"),
        ("ij,jk", "complex64 complex128", "complex128"),
    ],
)
def test_types(backend, subscripts, types, result):
    operands = [whole(x.shape, t) for x, t in zip(shaped(subscripts), types.split(), strict=True)]
    check_einsum(backend, result, subscripts, *operands)


@pytest.mark.exhaustive
def test_intermediates_are_wide(backend):
    x = np.full((40, 40), 127, np.int8)
    check_einsum(backend, "int64", "ij,jk,kl->il", x, x, x)
    large, small = np.full((4, 4), 256, np.float16), np.full((4, 4), 2.0**-14, np.float16)
    for operands in ((large, large, small), (small, large, large)):
        check_einsum(backend, "float16", "ij,jk,kl->il", *operands)
    check(backend, ng.einsum, np.full(4, 127), "int8", "ij->i", large, out_dtype="int8")


def test_out_may_be_an_operand(backend):
    for subscripts, dtype in (("ij,jk->ik", "float32"), ("ij,ji->ji", "float32"), ("ij,jk->ik", "complex64")):
        x = whole((4, 4), dtype)
        expected = np.einsum(subscripts, x, x)
        backend.call(ng.einsum, subscripts, x, x, out=x)
        np.testing.assert_array_equal(x, expected)


def test_tensordot(backend):
    a, b = whole((3, 4, 4)), whole((4, 4, 3))
    for axes in (0, 1, 2, (0, 2), ([1, 0], [0, -1]), ((), ()), np.array([[0, 1, 2], [2, 1, 0]])):
        plain = axes.tolist() if isinstance(axes, np.ndarray) else axes
        check(backend, ng.tensordot, np.tensordot(a, b, axes), "float32", a, b, plain)
    np.testing.assert_array_equal(ng.tensordot(a, b, axes), np.tensordot(a, b, axes))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_sums_that_reuse_little(backend, dtype):
    for shape, layout in itertools.product([(3, 5, 70), (2, 70, 5)], ("C", "F", "stepped")):
        a, b = whole(shape, dtype, layout), whole(shape, dtype)[:, ::-1]
        for result in ("", "i", "j", "ik"):
            check_einsum(backend, dtype, f"ijk,ijk->{result}", a, b)
            check_einsum(backend, dtype, f"ijk,jk->{result}", a, b[0])


@pytest.mark.parametrize("dtype", tiers(["complex64"], slow=["complex128"]))
def test_complex_results_that_are_larger_than_their_factors(backend, dtype):
    for subscripts in ("i,j->ij", "i,j->ji", "ij,ji->ij", "aki,akj->aij", "aki,akj->aji"):
        for layout in ("C", "F", "stepped"):
            check_einsum(
                backend, dtype, subscripts, *shaped(subscripts, dtype, i=13, j=1043, k=2), layout=layout
            )


def test_complex_matmul(backend):
    for left, right in (
        ((3, 4), (4, 2)),
        ((4,), (2, 4, 3)),
        ((2, 1, 3, 4), (3, 4, 1)),
        ((4,), (4,)),
        ((3, 0), (0, 2)),
    ):
        for types in (("complex64", "complex64"), ("float32", "complex64"), ("complex64", "float32")):
            a, b = whole(left, types[0]), whole(right, types[1])
            check(backend, ng.matmul, a @ b, "complex64", a, b)
        for bias in (whole((a @ b).shape[-1:], "complex64"), whole((a @ b).shape), np.complex64(2 - 1j)):
            check(backend, ng.matmul, a @ b + bias, "complex64", a, b, bias=bias)


def test_lists_of_axes_and_scalars():
    a, b = whole((2, 3, 4)), whole((4, 5))
    for arguments in (
        (a, [..., 27, 1], b, [1, 0]),
        (a, [0, 1, 2], b, (2, 3), [3, 0]),
        (",ij", np.float32(2), b),
    ):
        np.testing.assert_array_equal(ng.einsum(*arguments, optimize="greedy"), np.einsum(*arguments))


def test_repeats_see_new_values_and_subscripts():
    for dtype in ("float32", "complex64") * 3:
        a, b = whole((3, 3), dtype), whole((3, 3), dtype)
        for subscripts in ("ij,jk", "ij,kj", "ii,jk"):
            np.testing.assert_array_equal(ng.einsum(subscripts, a, b), np.einsum(subscripts, a, b))
        for axes in (1, 2, (0, 0)):
            np.testing.assert_array_equal(ng.tensordot(a, b, axes), np.tensordot(a, b, axes))
        np.testing.assert_array_equal(ng.matmul(a, b, bias=a), a @ b + a)


def test_complex_tensors():
    torch = pytest.importorskip("torch")
    for _ in range(2):
        a, b, out = (torch.from_numpy(whole((3, 3), "complex64")) for _ in range(3))
        for x in (a, a.conj(), a.mH):
            assert torch.equal(ng.matmul(x, b), x @ b)
            assert ng.einsum("ij,kj", x, b, out=out) is out and torch.equal(out, x @ b.T)
    with refused(TypeError, "out", "conjugated"):
        ng.matmul(a, b, out=out.conj())
    assert ng.transpose(a).data_ptr() == a.data_ptr() and torch.equal(ng.transpose(a), a.T)


def test_transpose_is_a_view(backend):
    x = whole((2, 3, 4))
    assert np.shares_memory(ng.transpose(x, (1, -1, 0)), x)
    np.testing.assert_array_equal(
        backend.call(lambda x, device=None: ng.transpose(x, (1, -1, 0)), x), x.transpose(1, 2, 0)
    )


def test_opt_einsum():
    opt_einsum = pytest.importorskip("opt_einsum")
    for subscripts in ("ij,jk,kl->li", "bij,bjk,kk->ikb", "pi,qj,ijk,rk->pqr"):
        operands = shaped(subscripts)
        result = opt_einsum.contract(subscripts, *operands, backend="numgemm")
        np.testing.assert_array_equal(result, np.einsum(subscripts, *operands))


X, Z = np.ones((2, 3), np.float32), np.ones((3, 3), np.complex64)


@pytest.mark.parametrize(
    ("error", "mentions", "call"),
    [
        (ValueError, ["operand"], lambda: ng.einsum("ij")),
        (ValueError, [2, 1], lambda: ng.einsum("ij,jk", X)),
        (ValueError, ["'0'"], lambda: ng.einsum("i0", X)),
        (ValueError, ["'.'"], lambda: ng.einsum("...i...", X)),
        (ValueError, ["operands[0]", "'ijk'"], lambda: ng.einsum("ijk", X)),
        (ValueError, ["'k'"], lambda: ng.einsum("ij->k", X)),
        (ValueError, ["'i'", "once"], lambda: ng.einsum("ij->ii", X)),
        (ValueError, ["'...'"], lambda: ng.einsum("...j->j", X)),
        (ValueError, ["'i'", 1, 3], lambda: ng.einsum("ii", X[:1])),
        (ValueError, ["operands[0]", "operands[1]", (2, 3)], lambda: ng.einsum("ij,jk", X, X)),
        (TypeError, ["operands[0]", "float32", "int64"], lambda: ng.einsum("ij,ij", X, X, dtype="int64")),
        (TypeError, ["operands[1]", "complex64"], lambda: ng.einsum("ij,jk", X, Z, dtype="float64")),
        (TypeError, ["float32", "float16"], lambda: ng.fuse(lambda x: np.einsum("ij->", x, dtype="f2"))(X)),
        (TypeError, ["dtype"], lambda: ng.einsum("ij", X, dtype="text")),
        (ValueError, [52], lambda: ng.einsum(X, [0, 52])),
        (ValueError, ["out", (2, 3), (3, 2)], lambda: ng.einsum("ji", X, out=X.copy())),
        (TypeError, ["operands[0]", "int4"], lambda: ng.einsum("ij", random((2, 2), "int4"))),
        (TypeError, ["operands[1]", "PackedMatrix"], lambda: ng.einsum("ij,jk", X, ng.pack(X.T))),
        (ValueError, ["axes", 3], lambda: ng.tensordot(X, X, 3)),
        (ValueError, ["axes", "b"], lambda: ng.tensordot(X, X, (0, 2))),
        (ValueError, ["axes", "a"], lambda: ng.tensordot(X, X, ((0, -2), (0, 1)))),
        (ValueError, [(2, 3), (1, 3)], lambda: ng.tensordot(X, X[:1], (0, 0))),
        (TypeError, ["axes", 1.0], lambda: ng.tensordot(X, X, 1.0)),
        (ValueError, ["axes", 2], lambda: ng.transpose(X, [0])),
        (TypeError, ["complex", "a_scale"], lambda: ng.matmul(X, Z, a_scale=2.0)),
        (TypeError, ["complex", "b_zero_point"], lambda: ng.matmul(X, Z, b_zero_point=0)),
        (TypeError, ["complex", "post_ops"], lambda: ng.matmul(X, Z, post_ops=["relu"])),
        (TypeError, ["out", "float32"], lambda: ng.matmul(X, Z, out=X.copy())),
        (TypeError, ["out_dtype", "float32"], lambda: ng.matmul(X, Z, out_dtype="float32")),
        (TypeError, ["b", "masked"], lambda: ng.matmul(X, np.ma.array(Z))),
        (ValueError, ["out", (3, 3), (2, 3)], lambda: ng.matmul(X, Z, out=Z.copy())),
        (ValueError, ["out", "read-only"], lambda: ng.matmul(Z, Z, out=np.broadcast_to(Z, (3, 3)))),
        (ValueError, ["bias", (3, 3), (2, 3)], lambda: ng.matmul(X, Z, bias=Z)),
    ],
)
def test_refusals(error, mentions, call):
    with refused(error, *mentions):
        call()
