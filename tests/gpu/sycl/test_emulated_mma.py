"""The four kernels that `gpu/tiles/` makes, on NVIDIA's instructions as the CPU device emulates them."""

import dataclasses
import os

import numpy as np
import pytest

from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.cuda import mma
from numgemm.gpu.matrix.attention import family as attention
from numgemm.gpu.matrix.attention.group import WarpTile
from numgemm.gpu.matrix.selection import routes as selection
from numgemm.gpu.matrix.selection.family import MatrixSelections
from numgemm.gpu.matrix.weights.family import WeightProducts
from numgemm.gpu.matrix.weights.multiplier import Multiplier
from numgemm.gpu.matrix.weights.transport import Transport
from numgemm.gpu.portable import attention as portable
from numgemm.gpu.site import GpuSite
from numgemm.gpu.sycl.sites import SyclSite
from tests.gpu import devices, gathering_checks, matrix_checks, row_checks
from tests.gpu.cuda import test_weights
from tests.gpu.sycl.emulated_mma import EmulatedMma
from tests.harness import check_attention, check_matmul, tiers
from tests.operands import array, attention_operands, factors, place, random
from tests.ops.test_attention_options import all_three, hiding_whole_tiles
from tests.ops.test_top_k import check_top_k
from tests.specs import Packed

# The CPU device has less local memory than a GPU, unless it reads this when it starts.
os.environ.setdefault("CL_CONFIG_CPU_FORCE_LOCAL_MEM_SIZE", "128KB")

TURING, AMPERE = (7, 5), (8, 0)  # chunks pass through registers on the first, and not on the second


@pytest.fixture
def gpu(request, capability):
    backend = devices.opened(request, "sycl")
    products = mma.family(capability)
    products = dataclasses.replace(products, instructions=tuple(map(EmulatedMma.of, products.instructions)))
    multipliers = tuple(map(Multiplier, products.instructions))
    families = (
        products,
        WeightProducts("weights", tuple((x, Transport(), multipliers) for x in mma.WEIGHT_TILES)),
        MatrixSelections(products),
        attention.MatrixAttention("mma", products.instructions, None),
    )
    with devices.choosing_again() as patch:
        patch.setattr(SyclSite, "limits", DeviceLimits(4, 1024, 99 << 10, sub_group=32))
        patch.setattr(SyclSite, "families", property(lambda x: (*families, *GpuSite.families.fget(x))))
        yield backend


@pytest.mark.parametrize(
    ("capability", "size", "dtype"), [(AMPERE, 1, "bfloat16"), (TURING, 2, "int8")], ids=str
)
def test_products(gpu, size, dtype):
    for _ in matrix_checks.steered(size):
        for m, n, k in [(80, 96, 272), (38, 74, 138), (37, 75, 139)]:
            a, b = factors(m, n, k, dtype)
            check_matmul(gpu, place(a, "transposed"), b)


@pytest.mark.parametrize(
    ("capability", "tile", "types", "form"),
    [
        (AMPERE, 0, ("bfloat16", "uint4"), (32, True, True)),
        (AMPERE, 3, ("float32", "int8"), (None,)),
        (TURING, 2, ("int8", "int4"), (64,)),
    ],
    ids=str,
)
def test_quantised_weights(gpu, tile, types, form):
    for m, n, k in [(37, 70, 1100), (3, 5, 1)]:
        a, b = factors(m, n, k, *types)
        if types[0] == "float32":
            a[0, 0], a[1, 0], a[2], b[0] = np.inf, np.nan, 0, 1
            a[2, 0] = np.finfo("float32").max
        with test_weights.on_tile(tile):
            check_matmul(gpu, a, Packed(test_weights.weights(b, *form)))


@pytest.mark.parametrize("capability", [AMPERE], ids=str)
def test_rows_abreast(gpu):
    row_checks.test_rows_that_run_down_memory_go_abreast(gpu, "float16")


# One is read in chunks, and the other element by element.
_LAYERS = [((2, 4, 5, 16), (3, 3), 24, {"padding": 1}), ((1, 4, 17, 3), (5, 5), 19, {"padding": "same"})]


@pytest.mark.parametrize(("capability", "size"), tiers([(AMPERE, 2)], exhaustive=[(TURING, 1)]), ids=str)
def test_gathered_rows(gpu, size):
    for _ in matrix_checks.steered(size, [(2, False)]):
        gathering_checks.check_filled_windows(gpu, _LAYERS)
    for _ in matrix_checks.steered(size, [(1, True)]):
        gathering_checks.check_picks(gpu, "int8", stacks=[(50, 2, 4, 80, 72), (5, 2, 9, 75, 37)])


@pytest.mark.parametrize("capability", [AMPERE], ids=str)
def test_gathered_rows_beside_quantised_weights(gpu):
    with test_weights.on_tile(0):
        gathering_checks.check_quantised_picks(gpu, "int8", "uint4", 32, [(20, 2, 4, 600, 37)])
        gathering_checks.check_quantised_windows(gpu, "bfloat16", "int8", None, _LAYERS)


@pytest.mark.parametrize("capability", [AMPERE], ids=str)
@pytest.mark.parametrize("case", test_weights.FP4_CASES, ids=str)
def test_four_bit_floats_as_integers(gpu, case):
    test_weights.test_a_quantize_beside_four_bit_floats(gpu, *case)


@pytest.mark.parametrize(("capability", "tile"), [(AMPERE, 3), (TURING, 2)], ids=str)
def test_top_k(gpu, tile, monkeypatch):
    taken = []

    def choose(problem, instruction, limits):
        taken.append(selection.SelectionRoute(selection.tiles(instruction)[tile], 2, problem.kept))
        return taken[-1]

    monkeypatch.setattr(selection, "choose", choose)
    for m, n, k in [(20, 700, 64), (37, 600, 400), (3, 555, 203)]:
        check_top_k(gpu, *factors(m, n, k, "float16"), 3)
    assert len(taken) >= 3


@pytest.mark.parametrize(
    ("capability", "which", "types", "has_mask"),
    tiers(
        [(TURING, 1, ("float16",), False)],
        exhaustive=[
            (AMPERE, 0, ("bfloat16",), False),
            (AMPERE, 1, ("bfloat16",), True),
            (AMPERE, 0, ("bfloat16", "float8_e4m3fn"), False),
        ],
    ),
    ids=str,
)
def test_attention(gpu, which, types, has_mask, monkeypatch):
    taken = []

    def choose(problem, tall, thin, units):
        taken.append(((tall, thin)[which], 1 + len(taken) % 2))
        return taken[-1]

    monkeypatch.setattr(attention, "choose", choose)
    for d, e, factor in [(40, 48, 1), (35, 19, 1), (48, 8, 2.0**124), (48, 8, -(2.0**124))]:
        q, k, v = attention_operands(4, 2, 35, 150, d, e, *types)
        if types == ("bfloat16",):
            v = array((v.astype("float32").clip(-4, 4) + 8) * factor, "bfloat16")
        mask = random((35, 150), "bool") if has_mask else None
        check_attention(gpu, q, k, v, mask=mask, causal=True, scale=-0.3 if d == 35 else None)
    assert len(taken) >= 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [AMPERE], ids=str)
def test_attention_that_skips_keys(gpu, monkeypatch):
    """The driver takes long to build each kernel, so two small tiles stand in."""
    tile, taken = WarpTile(32, 16, 1, 1, 16, 2, 2), []

    def choose(*_):
        taken.append((tile, 1 + len(taken) % 3))
        return taken[-1]

    monkeypatch.setattr(attention, "tiles", lambda *_: [tile, dataclasses.replace(tile, stages=1)])
    monkeypatch.setattr(attention, "choose", choose)
    monkeypatch.setattr(portable, "is_worth_a_survey", lambda *_: True)
    operands, masks = hiding_whole_tiles(16, "float16", 20, 1100)
    for index, mask in enumerate(masks):
        options = all_three(4) | {"window": (1000, 2), "mask": mask, "causal": index == 2}
        assert np.isfinite(check_attention(gpu, *operands, **options)).all()
    assert len(taken) >= 6
