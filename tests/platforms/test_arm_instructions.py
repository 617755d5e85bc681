"""Arm's dot and matrix instructions themselves. Elsewhere, `tests/cpu/test_emulated.py` has stand-ins."""

import pytest

import numgemm as ng
from tests import specs
from tests.backends import Backend, forced, instruction_sets
from tests.cpu.problems import launch_for
from tests.harness import assert_same_bits, check_attention, check_conv, check_matmul
from tests.operands import attention_operands, beside_unmapped_page, factors, place, random, scales

CPU = Backend("cpu")
exhaustive = pytest.mark.exhaustive

pytestmark = pytest.mark.skipif("neon_mmla" not in instruction_sets(), reason="needs Arm's i8mm and bf16")


@pytest.fixture(autouse=True)
def _with_every_instruction():
    with forced("neon_mmla"):
        yield


def instruction(a, b):
    return launch_for(a, b).implementation.split()[-1]


@pytest.mark.parametrize(
    ("a_type", "b_type", "matrix", "dot"),
    [
        ("int8", "int8", "smmla", "sdot"),
        ("int8", "uint8", "usmmla", "usdot"),
        ("bfloat16", "bfloat16", "bfmmla", "bfdot"),
        pytest.param("uint8", "int8", "usmmla", "usdot", marks=exhaustive),
        pytest.param("uint8", "uint8", "ummla", "udot", marks=exhaustive),
    ],
)
def test_squares_with_an_odd_row_and_ragged_edges(a_type, b_type, matrix, dot):
    """The dot instruction takes the odd row, the last words of K and the last columns."""
    a, b = factors(11, 37, 1101, a_type, b_type)
    assert instruction(a, b) == matrix
    check_matmul(CPU, beside_unmapped_page(a, "end"), b)
    assert instruction(a[:1], place(b, "F")) == dot
    check_matmul(CPU, a[:1], place(b, "F"))


def test_a_row_has_the_same_bits_from_either_instruction():
    a, b = factors(11, 37, 1101, "bfloat16")
    b = ng.pack(b)
    assert (instruction(a, b), instruction(a[:1], b)) == ("bfmmla", "bfdot")
    assert_same_bits(ng.matmul(a, b, out_dtype="float32")[:1], ng.matmul(a[:1], b, out_dtype="float32"))


@pytest.mark.parametrize(
    ("b_type", "group_size", "matrix"),
    [("int4", 32, "smmla"), pytest.param("uint8", 128, "usmmla", marks=exhaustive)],
)
def test_integers_in_groups(b_type, group_size, matrix):
    a, b = factors(12, 37, 256, "int8", b_type)
    b = specs.Quantized(b, scales((256 // group_size, 37)), None, group_size)
    assert instruction(a, ng.Quantized(**vars(b))) == matrix
    check_matmul(CPU, a, specs.Packed(b))


@exhaustive
def test_windows_in_place_with_an_odd_count_of_words():
    a = beside_unmapped_page(random((1, 4, 3, 76), "uint8"), "end")
    check_conv(CPU, a, random((3, 3, 76, 20), "int8"), padding=1, a_zero_point=7)


@exhaustive
@pytest.mark.parametrize("queries", [1, 33])
def test_attention_in_bfloat16(queries):
    check_attention(CPU, *attention_operands(4, 2, queries, 300, 32, 24, "bfloat16"), causal=True)
