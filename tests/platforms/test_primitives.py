"""A sample of every primitive. `make test-arm` runs it under qemu, and `make test-windows` under Wine."""

import pytest

import numgemm as ng
from tests import specs
from tests.backends import Backend
from tests.gpu.sycl.sample import SAMPLE
from tests.harness import assert_same_bits, check_conv, check_indexed, check_matmul
from tests.operands import factors, random

CPU = Backend("cpu")

pytestmark = pytest.mark.slow


def conv(backend):
    check_conv(backend, random((1, 6, 7, 5)), random((3, 3, 5, 16)), padding=1)


def indexed_matmul(backend):
    check_indexed(backend, random((13, 70)), specs.Packed(random((3, 70, 40))), [2, 0] * 6 + [1])


@pytest.mark.parametrize("check", [*SAMPLE, conv, indexed_matmul])
def test_every_primitive(check):
    check(CPU)


def test_threads_give_the_same_bits():
    a, b = factors(96, 320, 300)
    try:
        ng.set_num_threads(1)
        serial = check_matmul(CPU, a, b)
        ng.set_num_threads(3)
        assert_same_bits(ng.matmul(a, b), serial)
    finally:
        ng.set_num_threads(None)
