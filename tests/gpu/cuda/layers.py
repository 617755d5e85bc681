"""Checks that both tensor-core kernels share."""

from tests import specs
from tests.harness import check_matmul
from tests.operands import factors, random, scales


def check_quantised_layer(cuda, m, n):
    a, b = factors(m, n, 400, "uint8", "int8")
    check_matmul(
        cuda, a, specs.Packed(b), a_scale=scales((m, 1), 0.01), b_scale=scales(n, 0.001),
        a_zero_point=random((m, 1), "uint8"), b_zero_point=random(n, "int8"), bias=random(n),
        post_ops=["relu"], out_scale=0.05, out_zero_point=3, out_dtype="int8",
    )  # fmt: skip
