"""On the current stack calls do not wait, and yet keep their place among dpnp's own work."""

import concurrent.futures
import contextlib
import faulthandler
import importlib
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import numgemm as ng
from numgemm.gpu.sycl import lifetimes, runtime, sites
from tests.gpu import devices

N = 384  # a product of this size is still running when the next operation is submitted


@pytest.fixture
def dpnp(request):
    devices.opened(request, "sycl")
    if runtime.is_pinned():
        pytest.skip("the pinned stack waits for every operation")
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)  # a deadlock may hold the GIL
    yield importlib.import_module("dpnp")
    faulthandler.cancel_dump_traceback_later()


class Latch:
    """Blocks the thread that drops it, unless that made it."""

    def __init__(self, opened, outcomes):
        self.opened, self.outcomes, self.maker = opened, outcomes, threading.get_ident()

    def __del__(self):
        self.outcomes.append(None if threading.get_ident() == self.maker else self.opened.wait(60))


@contextlib.contextmanager
def held_up(queue):
    """No work that is ordered on the queue can start inside. Fails if anything inside waited for some.

    dpnp's own operations must be in place there: most others are oneMKL's, which wait.
    """
    opened, outcomes = threading.Event(), [None]
    while outcomes:
        outcomes.clear()
        event = queue._submit_keep_args_alive(Latch(opened, outcomes), [])
    runtime.dpctl().utils.SequentialOrderManager[queue].add_event_pair(event, event)
    try:
        yield
        time.sleep(0.1)  # for work that is out of order to show itself
    finally:
        opened.set()
    event.wait()
    assert outcomes == [True]


def ones(dpnp, *shape, queue=None):
    x = dpnp.ones(shape, dtype="float32", sycl_queue=queue)
    x.sycl_queue.wait()
    return x


def test_a_call_follows_dpnps_work_and_precedes_it_without_waiting(dpnp):
    x, product, total = (ones(dpnp, N, N) for _ in range(3))
    with held_up(x.sycl_queue):
        x += x
        ng.matmul(x, x, out=product)
        total += product
        x.fill(0)
    assert (total.asnumpy() == 4 * N + 1).all()


def test_operands_on_other_queues_are_ordered_with_those_too(dpnp):
    a, b, out, total = (
        ones(dpnp, N, N),
        *(ones(dpnp, N, N, queue=queue) for queue in [runtime.dpctl().SyclQueue()] * 3),
    )
    with held_up(b.sycl_queue):
        b += b
        ng.matmul(a, b, out=out)
        total += out
    assert (total.asnumpy() == 2 * N + 1).all()
    ng.matmul(a, a, out=out)
    assert (out.asnumpy() == N).all()


def test_host_operands_are_read_at_once_and_downloads_wait(dpnp):
    x, bias = ones(dpnp, N, N), np.full(N, 5, np.float32)
    with held_up(x.sycl_queue):
        result = ng.matmul(x, x, bias=bias, out_dtype="bfloat16", device="sycl")
        bias[:] = 0
    assert (np.asarray(result) == np.float32(N + 5).astype(result.dtype)).all()
    assert (ng.binary("add", ng.matmul(x, x), 1, device="cpu").asnumpy() == N + 1).all()


def test_packed_weights_follow_the_work_that_made_them_and_are_then_ready(dpnp):
    x = ones(dpnp, N, N)
    packed = ng.pack(ng.matmul(x, x))
    assert not runtime.dpctl().utils.SequentialOrderManager[x.sycl_queue].submitted_events
    elsewhere = ones(dpnp, 2, N, queue=runtime.dpctl().SyclQueue())
    assert (ng.matmul(elsewhere, packed).asnumpy() == N * N).all()


def test_operands_and_scratch_live_until_their_kernels_end(dpnp, monkeypatch):
    allocate, made = sites.SyclSite.allocate, []

    def noting(site, shape, dtype):
        address, owner = allocate(site, shape, dtype)
        made.append(weakref.ref(owner))
        return address, owner

    monkeypatch.setattr(sites.SyclSite, "allocate", noting)
    x, out = ones(dpnp, 8, 2**16), ones(dpnp, 8, 8)
    with devices.choosing_again() as patch, held_up(x.sycl_queue):
        patch.setattr(sites.SyclSite, "limits", devices.INTEL_GPU)  # which shares so long a K among groups
        a = ng.binary("add", x, x)
        ng.matmul(a, x.T, out=out)
        del a
        assert [owner() is not None for owner in made] == [True, True]
    assert (out.asnumpy() == 2**17).all()
    lifetimes.release_all()
    assert [owner() for owner in made] == [None, None]


def test_a_warm_launch_allocates_nothing(dpnp, monkeypatch):
    x, y, out = (ones(dpnp, 3, 9, 9) for _ in range(3))
    ng.matmul(x, x, bias=1.0, out=out)
    monkeypatch.delattr(runtime.dpctl().memory, "MemoryUSMDevice")
    ng.matmul(out, y, bias=2.0, out=x)
    monkeypatch.undo()
    assert (x.asnumpy() == 92).all()


@pytest.mark.parametrize("properties", [0, "in_order"])
def test_barriers_between_calls_and_dpnps_work_do_not_hang(dpnp, properties):
    queue = runtime.dpctl().SyclQueue(property=properties)
    x, total = ones(dpnp, N, N, queue=queue), ones(dpnp, N, N, queue=queue)
    for _ in range(5):
        for _ in range(10):
            ng.binary("add", total, x, out=total)
        product = ng.matmul(x, x)
        queue.submit_barrier()
        total += product
    assert (total.asnumpy() == 51 + 5 * N).all()


def test_memory_that_only_running_kernels_hold_is_waited_for(dpnp, monkeypatch):
    memory, x = runtime.dpctl().memory, ones(dpnp, N, N)
    allocate = memory.MemoryUSMDevice

    def scarce(*arguments, **options):
        if dropped() is not None:
            raise memory.USMAllocationError
        return allocate(*arguments, **options)

    dropped = weakref.ref(ng.matmul(x, x).get_array())
    monkeypatch.setattr(memory, "MemoryUSMDevice", scarce)
    result = ng.matmul(x, x)
    monkeypatch.undo()
    assert (result.asnumpy() == N).all()


def test_each_thread_keeps_its_order(dpnp):
    def count(start):
        x = dpnp.full(1000, start, dtype="float32")
        for _ in range(50):
            x = ng.binary("add", x, 1) + 1
        return x.asnumpy()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for start, result in enumerate(pool.map(count, range(8))):
            assert (result == start + 100).all()
