"""What the native player gives the driver, which a stand-in notes. This needs no GPU."""

import concurrent.futures
import gc
import itertools
import struct
from functools import partial

import numpy as np
import pytest

import numgemm as ng
from numgemm.gpu import replay
from numgemm.gpu.common.repack import Repack
from numgemm.gpu.cuda import launcher
from tests.gpu.cuda.stand_in import CONTEXT, OWN_MEMORY, standing_in
from tests.gpu.devices import choosing_again
from tests.gpu.programs import chain
from tests.harness import refused

LAYERS = 20


@pytest.fixture
def gpu():
    with standing_in() as (driver, site):
        yield driver, site


def started(driver, call):
    driver.started.clear()
    driver.calls.clear()
    call()
    return driver.started.copy()


def words(start):
    return struct.unpack(f"={len(start.block) // 8}Q", start.block)


def shifted(x, offset):
    return x.site.export(x.array._replace(address=x.array.address + offset))


def test_each_call_gives_its_own_addresses_and_numbers(gpu):
    driver, site = gpu
    for number in (1.5, -2.25, 7.0):
        x, out = site.array((9, 5)), site.array((9, 5))
        (start,) = started(driver, lambda: ng.binary("add", x, number, out=out))  # noqa: B023
        assert words(start)[:2] == (out.array.address, x.array.address)
        assert struct.unpack("=f4x", start.block[-8:]) == (number,)


def test_tensor_maps_describe_the_factors(gpu):
    driver, site = gpu
    for _ in range(2):
        a, b = site.array((8192, 4096), "bfloat16"), site.array((4096, 6144), "bfloat16")
        (start,) = started(driver, lambda: ng.matmul(a, b))  # noqa: B023
        assert words(start)[:5] == (a.array.address, 4096, 8192, 1, 2 * 4096)
        assert words(start)[16:21] == (b.array.address, 6144, 4096, 1, 2 * 6144)
        assert start.cluster == 2 and start.is_early


def test_a_misaligned_factor_is_copied_only_when_it_comes(gpu):
    driver, site = gpu
    a, b, out = (site.array((4096, 4096), "bfloat16") for _ in range(3))
    for offset in (0, 2, 16, 2, 0):
        *copies, product = started(driver, lambda: ng.matmul(shifted(a, offset), b, out=out))  # noqa: B023
        assert [isinstance(x.kernel, Repack) for x in copies] == [True] * (offset == 2)
        read = site.allocated[-1][0] if copies else a.array.address + offset
        assert words(product)[0] == read
        assert all(words(x)[:2] == (read, a.array.address + offset) for x in copies)


def test_temporaries_and_scratch_share_one_allocation(gpu):
    driver, site = gpu
    a, b = site.array((64, 2**16)), site.array((2**16, 64), "int8")
    out, site.allocated = site.array((64, 64)), []
    starts = started(driver, lambda: ng.matmul(a, b, a_quantize="int8", out=out))
    ((arena, (size,)),) = site.allocated
    inside = {word - arena for start in starts for word in words(start) if word >> 44 == arena >> 44}
    assert len(starts) > 2 and len(inside) > 2 and max(inside) < size


class Layers:
    """A program of many products, whose arena is where it was at the last run."""

    def __init__(self, driver, site):
        self.driver, self.site = driver, site
        self.arrays = [site.array((1024, 1024), "bfloat16").array for _ in range(LAYERS + 2)]
        site.allocate = lambda shape, dtype: (OWN_MEMORY, None)

    def run(self, bias=0.5):
        return started(self.driver, lambda: chain(self.site, *self.arrays, bias=bias))

    def one_by_one(self, bias=0.5):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.driver, "captured", {self.site.current})
            starts = self.run(bias)
        assert self.driver.calls.count("cuLaunchKernelEx") == LAYERS
        return [starts[0]._replace(is_early=False), *starts[1:]]  # In a graph, nothing comes before it.


@pytest.fixture
def layers(gpu):
    layers = Layers(*gpu)
    gpu[1].current = 5
    for _ in range(3):
        layers.run()
    return layers


def test_a_long_program_becomes_a_graph_of_the_same_commands(layers):
    from_graph = layers.run()
    assert layers.driver.calls == [
        "cuCtxGetCurrent",
        "cuCtxPushCurrent",
        "cuStreamIsCapturing",
        "cuGraphLaunch",
        "cuCtxPopCurrent",
    ]
    assert from_graph == layers.one_by_one()


def test_only_what_has_changed_is_patched(layers):
    for index, bias, patched in [(4, 0.5, 1), (0, 0.5, 1), (7, 0.25, LAYERS)]:
        layers.arrays[index] = layers.arrays[index]._replace(address=(100 + index) << 44)
        from_graph = layers.run(bias)
        assert layers.driver.calls.count("cuGraphExecKernelNodeSetParams") == patched
        assert from_graph == layers.one_by_one(bias)


def test_new_sizes_are_patched_into_one_graph(layers):
    def resize(rows):
        layers.arrays[:2] = [x._replace(shape=(rows, 1024)) for x in layers.arrays[:2]]

    from_graph = {}
    for rows in range(20, 1000, 5):
        resize(rows)
        starts = layers.run()
        if "cuGraphLaunch" in layers.driver.calls:
            from_graph[rows] = starts
    assert len(layers.driver.graphs) < 15 and len(from_graph) > 150
    for rows in [*from_graph][::8]:
        resize(rows)
        with choosing_again():
            assert [x._replace(is_early=0) for x in layers.run()] == [
                x._replace(is_early=0) for x in from_graph[rows]
            ]


@pytest.mark.parametrize(
    ("rows", "in_a_table", "is_own"), [(8, 2048, True), (1024, 2048, False), (8, 15, False)]
)
def test_the_graph_of_a_whole_program_has_a_small_arena_of_its_own(
    gpu, monkeypatch, rows, in_a_table, is_own
):
    monkeypatch.setattr(launcher, "_MOST_IN_A_TABLE", in_a_table)
    layers, addresses = Layers(*gpu), itertools.count(1 << 58, 1 << 30)
    layers.arrays[:2] = [x._replace(shape=(rows, 1024)) for x in layers.arrays[:2]]
    layers.site.allocate, layers.site.current = lambda shape, dtype: (next(addresses), None), 5
    for _ in range(4):
        starts = layers.run()
    assert ("cuGraphExecKernelNodeSetParams" not in layers.driver.calls) == is_own
    assert any(word >> 44 == OWN_MEMORY >> 44 for start in starts for word in words(start)) == is_own
    layers.driver.captured = {5}  # A user's graph must not share it.
    assert not any(word >> 44 == OWN_MEMORY >> 44 for start in layers.run() for word in words(start))


def test_each_stream_has_its_own_graph(layers):
    layers.site.current, layers.driver.streams = 6, []
    for _ in range(4):
        layers.run()
    assert set(layers.driver.streams) == {6} and len(layers.driver.graphs) == 2


def test_a_graph_ends_with_its_program(layers):
    assert layers.driver.graphs
    with choosing_again():
        gc.collect()
    assert not layers.driver.graphs


@pytest.mark.parametrize(
    "failing", ["cuTensorMapEncodeTiled", "cuGraphExecKernelNodeSetParams", "cuGraphLaunch"]
)
def test_a_failure_is_reported_and_leaves_no_stale_node(layers, failing):
    layers.driver.failing = failing
    with refused(ng.DeviceError, "a launch", "invalid argument"):
        layers.run(3.0)
    assert not layers.driver.started and not layers.driver.contexts
    layers.driver.failing = None
    assert layers.run(3.0) == layers.one_by_one(3.0)


def test_threads_share_a_graph(layers):
    expected = {bias: layers.one_by_one(bias) for bias in (1.0, 2.0, 3.0)}
    layers.driver.started, layers.driver.contexts = [], [CONTEXT]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda bias: chain(layers.site, *layers.arrays, bias=bias), [*expected] * 5))
    runs = [layers.driver.started[i : i + LAYERS] for i in range(0, 15 * LAYERS, LAYERS)]
    assert [runs.count(x) for x in expected.values()] == [5, 5, 5]


def test_commands_past_the_limits_are_the_same(gpu, monkeypatch):
    driver, site = gpu
    a, b = site.array((2048, 64), "float64"), site.array((64, 9000), "float64")
    site.allocate = lambda shape, dtype: (np.prod(shape).item() << 32, site.bind(None))
    kept = started(driver, lambda: ng.top_k(a, b, 5))
    with choosing_again() as patch:
        patch.setattr(replay, "MOST_KEPT", 10)
        patch.setattr(launcher, "_MOST_IN_A_TABLE", 7)
        assert len(kept) > 14
        assert [started(driver, lambda: ng.top_k(a, b, 5)) for _ in range(2)] == [kept] * 2


def _quantised(site, dtype, group_size=None, *stack):
    scales = site.array((*stack, 2048 // (group_size or 2048), 1024))
    return ng.pack(ng.Quantized(site.array((*stack, 2048, 1024), dtype), scales, None, group_size))


GROWING = {
    "int4": lambda site: partial(lambda w, x: ng.matmul(x, w, bias=0.5), _quantised(site, "int4", 128)),
    "a_quantize": lambda site: partial(
        lambda w, x: ng.matmul(x, w, a_quantize="int8"), _quantised(site, "int8")
    ),
    "bfloat16": lambda site: partial(lambda w, x: ng.matmul(x, w), site.array((2048, 1024), "bfloat16")),
    "portable": lambda site: partial(lambda w, x: ng.matmul(x, w), site.array((2048, 40), "float64")),
    "rms_norm": lambda site: ng.rms_norm,
    "attention": lambda site: partial(_decode, site.array((32, 1, 128), "bfloat16")),
    "conv": lambda site: partial(_convolve, site.array((3, 3, 64, 32), "bfloat16"), 1),
    "depthwise": lambda site: partial(_convolve, site.array((3, 3, 1, 64), "bfloat16"), 64),
    "experts": lambda site: partial(
        _choose, site.array((16, 2048, 1024), "bfloat16"), site.array((5000, 2), "int64")
    ),
    "int4 experts": lambda site: partial(
        _choose, _quantised(site, "int4", 128, 16), site.array((5000, 2), "int64")
    ),
}


def _convolve(b, groups, x):
    image = x.array._replace(shape=(1, x.shape[0], 32, 64), strides=(0, 4096, 128, 2))
    return ng.conv(x.site.export(image), b, padding=1, groups=groups)


def _choose(b, index, x):
    tokens = x.array._replace(shape=(x.shape[0], 1, 2048), strides=(4096, 0, 2))
    return ng.indexed_matmul(
        x.site.export(tokens), b, x.site.export(index.array._replace(shape=(x.shape[0], 2)))
    )


def _decode(q, x):
    cache = x.site.export(x.array._replace(shape=(8, x.shape[0], 128), strides=(256, 4096, 2)))
    return ng.attention(q, cache, cache)


@pytest.mark.parametrize("name", GROWING)
def test_a_new_size_is_patched_into_what_planning_would_give(gpu, monkeypatch, name):
    driver, site = gpu
    call, x, planned, compile_ = GROWING[name](site), site.array((5000, 2048), "bfloat16"), [], site.compile
    site.allocate = lambda shape, dtype: (np.prod(shape).item() << 20, site.bind(None))
    monkeypatch.setattr(site, "compile", lambda script: planned.append(1) or compile_(script))

    def run(rows, offset=0):
        first = x.array._replace(address=x.array.address + offset, shape=(rows, 2048))
        return started(driver, lambda: call(site.export(first)))

    generator = np.random.default_rng(0)
    counts = [*range(1, 200), *generator.integers(200, 5000, 100).tolist()]
    patched = {rows: run(rows, 8 * (rows % 7 == 0)) for rows in counts}
    assert len(planned) < len(counts) / 5
    for rows in generator.choice(counts, 40).tolist():
        with choosing_again():
            assert run(rows, 8 * (rows % 7 == 0)) == patched[rows]


def test_a_grid_that_is_too_large_starts_nothing(gpu):
    driver, site = gpu
    x = site.array((2**45,), "int8")
    with refused(ng.DeviceError, "groups"):
        ng.binary("add", x, 1)
    assert not driver.started
