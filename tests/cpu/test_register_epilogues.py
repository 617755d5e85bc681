"""Microkernels that run a short epilogue themselves, and those that shift a packed b's bytes."""

import numpy as np
import pytest

import numgemm as ng
from numgemm.cpu import backend
from numgemm.cpu.machine import tuning
from numgemm.cpu.machine.tuning import NEVER
from tests.backends import Backend
from tests.cpu.emulation import emulated
from tests.cpu.problems import passes_for, problem_for
from tests.harness import assert_same_bits, check_conv, check_matmul
from tests.operands import beside_unmapped_page, factors, place, random

CPU = Backend("cpu")
EAGER = tuning.for_processor("generic", 0, 0).but(uses_direct_routes=False, finished_sums=0, vector_k=NEVER)


def finishes(a, b, **terms):
    return backend.prepare(problem_for(a, b, **terms)).divide(1)[0].record.finishing_strip != 0


@pytest.mark.parametrize("types", [("float32",), ("uint8", "int8")], ids="-".join)
def test_whole_and_ragged_tiles_read_and_write_only_their_columns(types):
    for n in (40, 64, 91, 119, 131):
        a, b = factors(18, n, 44, *types)
        terms = {"a_scale": random((18, 1)), "bias": random(n), "post_ops": ["relu"]}
        terms |= {name: beside_unmapped_page(terms[name], "end") for name in ("a_scale", "bias")}
        with tuning.forced(EAGER):
            assert finishes(a, b, **terms)
            found = check_matmul(CPU, a, b, **terms)
        with tuning.forced(EAGER.but(finished_sums=NEVER)):
            assert not finishes(a, b, **terms)
            assert_same_bits(ng.matmul(a, b, **terms), found)


def test_other_layouts_and_depths_keep_the_separate_epilogue():
    with tuning.forced(EAGER):
        for k, layout, expected in [(40, "C", True), (40, "F", False), (1100, "C", False)]:
            (a, b), bias = factors(20, 70, k), place(random((20, 70)), layout)
            assert finishes(a, b, bias=bias) == expected
            check_matmul(CPU, a, b, bias=bias)


def test_the_result_may_be_an_input_of_the_epilogue():
    (a, b), out = factors(20, 70, 40), random((20, 70))
    with tuning.forced(EAGER):
        expected = ng.matmul(a, b, bias=out)
        assert_same_bits(ng.matmul(a, b, bias=out, out=out), expected)


@pytest.mark.parametrize("groups", [1, 32])
def test_a_convolution_with_a_residual(groups):
    image, filters = random((2, 5, 11, 32)), random((3, 3, 32 // groups, 32))
    with tuning.forced(EAGER):
        for shape in ((32,), (2, 5, 11, 32), (2, 5, 11, 1)):
            bias = beside_unmapped_page(random(shape), "end")
            check_conv(CPU, image, filters, bias=bias, padding=1, groups=groups, post_ops=["relu"])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_packed_bytes_of_the_wrong_sign_are_shifted_in_registers(dtype):
    a, b = factors(20, 70, 1100, dtype, dtype)
    with emulated("avx_vnni"):
        packed = ng.pack(b)
        for rows in (0, NEVER):
            with tuning.forced(EAGER.but(shifting_rows=rows)):
                assert (passes_for(a, packed, 1)[0].record.stage_b == 0) == (rows > 0)
                np.testing.assert_array_equal(ng.matmul(a, packed), a.astype(np.int64) @ b)


@pytest.mark.parametrize("post_ops", [[], ["relu"]], ids=str)
def test_a_depthwise_convolution_stores_no_more_than_its_channels(post_ops):
    for channels in (3, 21):
        image, filters, bias = random((2, 5, 11, channels)), random((3, 3, 1, channels)), random(channels)
        terms = {"bias": beside_unmapped_page(bias, "end")} if post_ops else {}
        terms |= {"padding": 1, "groups": channels, "post_ops": post_ops}
        expected, out = check_conv(CPU, image, filters, **terms), beside_unmapped_page(image * np.nan, "end")
        assert_same_bits(ng.conv(image, filters, out=out, **terms), expected)
