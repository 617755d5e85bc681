"""Products on a `distributed` cluster of worker processes, on loopback."""

import functools
import time

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import assert_same_bits
from tests.operands import random, scales

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

LOOPBACK = "127.0.0.1"
# A worker takes about 250 MB before it holds any data.
MEMORY_LIMIT = 500_000_000
PATIENCE_SECONDS = 240


@pytest.fixture(scope="module")
def client():
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=MEMORY_LIMIT,
        host=LOOPBACK,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
    )
    with cluster, distributed.Client(cluster, timeout=PATIENCE_SECONDS) as connected:
        yield connected


def result_of(client, lazy):
    return client.compute(lazy).result(PATIENCE_SECONDS)


def test_packed_weights_and_post_ops_reach_the_workers(client):
    x, slope = random((50, 40), "bfloat16"), 0.25
    weights = ng.pack(ng.Quantized(random((40, 30), "int8"), scales((1, 30))))
    options = {"bias": random((30,)), "post_ops": [lambda x: x if x > 0 else slope * x]}
    lazy = ng.matmul(da.from_array(x, (25, -1)), weights, **options)
    assert_same_bits(result_of(client, lazy), ng.matmul(x, weights, **options))


def test_a_worker_makes_a_fused_functions_program_once(client):
    x, weights = random((60, 40)), ng.pack(ng.Quantized(random((40, 30), "int8"), scales((1, 30))))

    def function(x, slope):
        y = ng.matmul(x * slope, weights, post_ops=[lambda x: x if x > 0 else 0.25 * x])
        return np.maximum(y, y.mean(1, keepdims=True)).T @ y

    def programs_made():
        from numgemm.dask.fused import programs

        return programs._variants.cache_info().currsize

    fused = ng.fuse(function)
    for slope in (0.5, 3.0):
        right = function(x, slope)
        found = result_of(client, fused(da.from_array(x, (7, -1)), slope))
        np.testing.assert_allclose(found, right, atol=1e-5 * np.abs(right).max())
    assert max(client.run(programs_made).values()) == 1


def test_a_table_ten_times_a_workers_memory(client):
    pattern, repeats, blocks = random((1024, 32), "int8"), 512, 300

    def make_block(block_id):
        return np.tile(pattern + np.int8(block_id[0] % 100), (repeats, 1))

    chunks = ((len(pattern) * repeats,) * blocks, (pattern.shape[1],))
    table = da.map_blocks(make_block, chunks=chunks, meta=np.empty((0, 0), np.int8))
    assert table.nbytes >= 10 * MEMORY_LIMIT
    workers = set(client.nthreads())

    counts = result_of(client, ng.matmul(table.T, table))

    shifted = np.concatenate([pattern + np.int8(block % 100) for block in range(blocks)]).astype(np.float64)
    assert_same_bits(counts, repeats * (shifted.T @ shifted).astype(np.int64))
    assert set(client.nthreads()) == workers, "a worker ran out of memory and was restarted"


def wait_at_gate(block, block_id=None, *, gate):
    if block_id == gate:
        distributed.Event("reached").set()
        distributed.Event("open").wait(PATIENCE_SECONDS)
    return block


def test_a_worker_stopped_midway_changes_nothing(client):
    a, b = random((20, 640), "uint8"), random((640, 30), "int8")
    options = {"a_zero_point": 128, "bias": random((30,), "int32", limit=1000)}
    gated = da.from_array(a, (-1, 40)).map_blocks(
        functools.partial(wait_at_gate, gate=(0, 9)), meta=a[:0, :0]
    )
    future = client.compute(ng.matmul(gated, da.from_array(b, (40, -1)), **options))

    # One block is held up, and the other worker runs all that it can. Then a holder of partial sums stops.
    assert distributed.Event("reached").wait(PATIENCE_SECONDS)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (holders := holders_of_partial_sums(client)):
        assert time.monotonic() < deadline, "no partial sum appeared"
        time.sleep(0.05)
    assert not future.done()
    client.restart_workers(holders[:1], timeout=PATIENCE_SECONDS)
    distributed.Event("open").set()

    oracle.matmul(a, b, **options).check(future.result(PATIENCE_SECONDS))
    assert holders[0] not in client.nthreads()


def holders_of_partial_sums(client):
    def holds_one(dask_worker):
        return any(np.ndim(block) == 3 for block in list(dask_worker.data.values()))

    return [address for address, holds in client.run(holds_one).items() if holds]
