"""Python threads, forks, signals and other libraries' thread pools."""

import importlib.util
import sys
from pathlib import Path

import pytest

from tests.process.harness import run


@pytest.fixture(params=["workqueue", "omp", "tbb"])
def layer(request):
    """The environment that selects a threading layer. pip puts TBB where the loader does not look."""
    libraries = Path(sys.prefix, "lib")
    if request.param == "omp":
        pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    if request.param != "tbb":
        return {"NUMBA_THREADING_LAYER": request.param}
    if not list(libraries.glob("libtbb.so*")):
        pytest.skip("needs the tbb package")
    return {"NUMBA_THREADING_LAYER": "tbb", "LD_LIBRARY_PATH": libraries}


def test_four_python_threads_at_once(layer):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def work(seed):
            a, b = np.random.default_rng(seed).integers(-9, 10, (2, 400, 400)).astype(np.float32)
            product, many = a @ b, np.tile(a, (8, 1))
            for _ in range(15):
                assert np.array_equal(ng.matmul(a, b), product)
                assert not ng.binary("sub", many, many).any()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    """
    run(script, **layer)


def test_fork_after_use_and_while_another_thread_works(layer):
    script = """
        import os, signal, threading

        def fork_and_multiply():
            child = os.fork()
            if child == 0:
                signal.alarm(60)
                multiply(seed=1)
                assert ng.binary("add", np.ones(2**21, np.float32), np.float32([1])).min() == 2
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        multiply()
        fork_and_multiply()
        done, x = threading.Event(), np.ones((600, 600), np.float32)

        def keep_busy():
            while not done.is_set():
                ng.matmul(x, x)

        thread = threading.Thread(target=keep_busy)
        thread.start()
        try:
            for _ in range(3):
                fork_and_multiply()
        finally:
            done.set()
        thread.join()
        multiply(seed=2)
    """
    run(script, **layer)


def test_the_same_bits_on_1_2_3_and_8_threads():
    script = """
        import numba

        rng = np.random.default_rng(0)
        cancelling = np.tile(np.float32([1e8, 1, -1e8, 1]), 100_000)
        pairs = [(cancelling, np.ones_like(cancelling))]
        for m, n, k in [(1, 2051, 1030), (5, 1030, 1030), (2051, 2, 1030), (20, 20, 30_001), (397, 283, 921)]:
            a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
            pairs += [(a, b), (a, np.asfortranarray(b)), (a, ng.pack(b))]
        pairs += [(b.T, b), (b.reshape(-1, 1, 283)[:900].reshape(-1, 30, 30),) * 2]
        for a, b in pairs:
            results = set()
            for count in (1, 2, 3, 8):
                numba.set_num_threads(count)
                results.add(ng.matmul(a, b).tobytes())
            assert len(results) == 1, (a.shape, b.shape)
    """
    run(script, NUMBA_NUM_THREADS=8)


@pytest.mark.parametrize("call", ["sweep(80)", "share_k()", "share_b()"])
def test_calls_on_up_to_16_threads(call):
    script = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[2])!r})
        from tests.process.passes import share_b, share_k
        from tests.process.sweep import sweep
        {call}
    """
    run(script, NUMBA_NUM_THREADS=16, OMP_WAIT_POLICY="passive")


def test_beside_the_pools_of_pytorch_and_openblas():
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    script = """
        import torch

        torch.set_num_threads(1)
        multiply(8)
        assert torch.get_num_threads() == 1
        torch.set_num_threads(2)
        x = torch.randint(-9, 10, (400, 400)).float()
        for _ in range(10):
            assert torch.equal(ng.matmul(x, x), x @ x)
            assert np.array_equal(ng.matmul(x.numpy(), x.numpy()), x.numpy() @ x.numpy())
    """
    run(script, OPENBLAS_NUM_THREADS=2)


def test_ctrl_c_before_the_first_product_of_compiled_code():
    script = """
        import ctypes, numba, signal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        send = ctypes.CDLL(None)["raise"]
        send.argtypes, send.restype = [ctypes.c_int], ctypes.c_int

        @numba.njit
        def square(x, number):
            send(number)
            return ng.matmul(x, x)

        x = np.ones((3, 3), np.float32)
        try:
            square(x, int(signal.SIGINT))
        except (KeyboardInterrupt, Exception):
            print("stopped")
        assert (square(x, 0) == 3).all()
    """
    assert run(script) == "stopped"


def test_ctrl_c_stops_a_loop_and_the_next_call_works():
    script = """
        import os, signal, threading

        signal.signal(signal.SIGINT, signal.default_int_handler)
        multiply()
        x = np.ones((400, 400), np.float32)
        for delay in (0.01, 0.023, 0.037, 0.05):
            try:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    ng.matmul(x, x)
            except KeyboardInterrupt:
                multiply()
    """
    run(script)
