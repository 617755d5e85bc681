"""What importing and calling cost the process."""

import sys

import pytest

from tests.process.harness import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

STATUS = """
        def status(field):
            return next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith(field + ":"))
"""


def test_importing_and_small_calls_start_no_pool_and_load_no_gpu_library():
    script = """
        import sys, time

        multiply(8)
        for _ in range(100):  # The thread that compiled may not have ended yet.
            time.sleep(0.1 * (status("Threads") > 1))
        assert status("Threads") == 1
        heavy = "torch dask cupy dpctl dpnp numba_dpex numba.cuda cuda.bindings numgemm.gpu".split()
        assert not [name for name in heavy if name in sys.modules]
        assert not [line for line in open("/proc/self/maps") if "libcuda" in line or "libsycl" in line]
    """
    run(STATUS + script, OPENBLAS_NUM_THREADS=1)


def test_memory_stays_flat_over_100_000_changing_calls():
    script = """
        a, b = np.ones((2, 97, 97), np.float32)

        def work(steps):
            for step in steps:
                i = step // 10
                m, n, k = i % 23 + 1, i % 29 + 1, i % 31 + 1
                if i % 2:
                    assert ng.matmul(a[:m, :k], b[:k, :n], bias=float(i))[0, 0] == k + i
                else:
                    assert ng.binary("add", a[:m, :n], float(i))[0, 0] == 1 + i

        work(range(30_000))
        before = status("VmRSS")
        work(range(30_000, 130_000))
        assert status("VmRSS") - before < 4096, status("VmRSS") - before
    """
    run(STATUS + script)


def test_operands_are_not_copied_whole():
    script = """
        a, out = np.ones((6000, 6000), np.float16)[::-1].T, np.ones((6000, 70), np.float32)
        b = np.ones((6000, 70), np.float32)
        ng.matmul(a[:600, :600], b[:600], out=out[:600])
        before = status("VmRSS")
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        assert (ng.matmul(a, b, out=out) == 6000).all()
        assert status("VmHWM") - before < a.nbytes / 2048, status("VmHWM") - before
    """
    run(STATUS + script)


def test_top_k_stores_no_scores():
    script = """
        a, b = np.ones((24, 2), np.float32), np.ones((2, 10_000_000), np.float32)
        b[:, -1] = 2
        ng.top_k(a, b[:, :100_000], 3)
        before = status("VmRSS")
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        assert (ng.top_k(a, b, 3)[1] == [9_999_999, 0, 1]).all()
        assert status("VmHWM") - before < 8192, status("VmHWM") - before
    """
    run(STATUS + script)
