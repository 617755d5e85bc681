"""Products whose threads share K or the staging of b.

The rules choose those ways for few shapes, and differently on each instruction set, so here they are free.
"""

import numgemm as ng
from numgemm.cpu.machine import tuning
from tests import oracle
from tests.backends import realize
from tests.cpu.problems import passes_for, sharing
from tests.harness import assert_same_bits
from tests.operands import beside_unmapped_page, factors, in_groups, place, poisoned, random
from tests.specs import Packed


def check(kind, a, b, **terms):
    real, expected = realize([a, b]), oracle.matmul(a, b, **terms)
    others = {"pooled_bytes": 0} if kind == "k" else {"parts_bytes": 0, "uses_direct_routes": False}
    with tuning.forced(tuning.current().but(pass_cycles=-(10**12), **others)):
        assert sharing(passes_for(*real, 16, **terms)) == kind
        results = []
        for count in (1, 2, 5, 16):
            ng.set_num_threads(count)
            out = poisoned(expected.shape, expected.dtype, "padded")
            expected.check(ng.matmul(*real, **terms, out=out))
            results.append(out)
            assert_same_bits(out, results[0])


def share_k():
    for types in [("float32",), ("float64",), ("uint8", "int8")]:
        check("k", *(beside_unmapped_page(x, "end") for x in factors(1, 531, 9001, *types)))
        check("k", *factors(23, 37, 30_001, *types), bias=random(37, "int32"))
        a, b = factors(2, 3, 400_003, *types)
        check("k", a, place(b, "F"))
    a, b = factors(18, 20, 9000)
    check("k", a, Packed(b))
    x = random((9011, 131))
    check("k", x.T, x)
    a, b = factors(3, 70, 20_001, "float32", "uint4")
    check("k", a, in_groups(b, 100))


def share_b():
    for types in [("float32",), ("bfloat16",), ("uint8", "int8")]:
        a, b = factors(301, 75, 1101, *types)
        for right in (beside_unmapped_page(b, "end"), place(b, "F"), place(b, "stepped")):
            check("b", a, right, bias=random(75, "int32"))
    a, b = factors(301, 75, 1101, "float32", "uint4")
    for right in (in_groups(b, 100), in_groups(b, 24), Packed(in_groups(b, 128))):
        check("b", a, right)
