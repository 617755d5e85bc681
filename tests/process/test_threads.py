"""Python threads, forks, signals and other libraries' thread pools."""

import os
from pathlib import Path

import pytest

from tests.process.harness import run

NEEDS_FORK = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(params=["own", "pytorch"])
def team(request):
    """The start of a script in which numgemm uses its own threads, or PyTorch's."""
    if request.param == "own":
        return ""
    pytest.importorskip("torch")
    return "\n        import torch; torch.set_num_threads(2)"


def test_eight_python_threads_at_once(team):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def work(seed):
            a, b = np.random.default_rng(seed).integers(-9, 10, (2, 400, 400)).astype(np.float32)
            product, many = a @ b, np.tile(a, (8, 1))
            for _ in range(15):
                assert np.array_equal(ng.matmul(a, b), product)
                assert not ng.binary("sub", many, many).any()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    """
    run(team + script)


@NEEDS_FORK
def test_fork_after_use_and_while_another_thread_works(team):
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
    run(team + script)


@NEEDS_FORK
@pytest.mark.parametrize("user", ["torch", "prange"])
def test_a_fork_before_the_import(user):
    pytest.importorskip("torch" if user == "torch" else "numba.np.ufunc.omppool", exc_type=ImportError)
    uses = {
        "torch": "import torch; torch.set_num_threads(2); torch.ones(2**22).exp()",
        "prange": "import numba; numba.njit(parallel=True)(lambda x: x + 1)(np.ones(99))",
    }
    script = f"""
        import os, signal, numpy as np
        {uses[user]}
        if (child := os.fork()) == 0:
            signal.alarm(60)
            import numgemm as ng
            x = np.ones((256, 256), np.float32)
            os._exit(int((ng.matmul(x, x) != 256).any()))
        assert os.waitpid(child, 0)[1] == 0
    """
    run(script, prelude="", NUMBA_THREADING_LAYER="omp")


@NEEDS_FORK
def test_pytorch_works_in_a_child_after_its_threads_were_borrowed():
    pytest.importorskip("torch")
    script = """
        import os, signal, torch
        torch.set_num_threads(2)
        multiply()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(int(torch.ones(2**22).sum() != 2**22))
        assert os.waitpid(child, 0)[1] == 0
        multiply()
    """
    run(script)


def test_beside_another_user_of_numbas_workqueue():
    script = """
        import numba, threading

        add, done = numba.njit(parallel=True, nogil=True)(lambda x: x + 1), threading.Event()
        add(np.ones(9))

        def keep_busy():
            while not done.is_set():
                add(np.ones(2**18))

        (thread := threading.Thread(target=keep_busy)).start()
        x = np.ones((600, 600), np.float32)
        try:
            assert all((ng.matmul(x, x) == 600).all() for _ in range(30))
        finally:
            done.set()
    """
    run(script, NUMBA_THREADING_LAYER="workqueue")


def test_threads_that_fall_asleep_at_any_moment():
    script = """
        import time

        x = np.arange(2**18, dtype=np.float32)
        for turn in range(3000):
            ng.set_num_threads((2, 3, 20, 11)[turn % 4])
            assert np.array_equal(ng.binary("add", x, float(turn)), x + turn)
            time.sleep(turn % 7 * 2e-4 * (turn % 3 == 0))
    """
    run(script)


@pytest.mark.parametrize("call", ["sweep(80)", "share_k()", "share_b()"])
def test_calls_on_up_to_16_threads(call):
    script = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[2])!r})
        from tests.process.passes import share_b, share_k
        from tests.process.sweep import sweep
        {call}
    """
    run(script)


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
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


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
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
