"""Python threads, forks and other libraries' thread pools."""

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
    return """
        import torch, types
        torch.set_num_threads(2)

        def on_tensors(function):
            def as_tensor(x):
                return x if isinstance(x, str) else torch.from_numpy(x)
            return lambda *arguments: function(*map(as_tensor, arguments)).numpy()

        ng = types.SimpleNamespace(matmul=on_tensors(ng.matmul), binary=on_tensors(ng.binary))
    """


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
        ng.matmul(torch.ones(400, 400), torch.ones(400, 400))
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(int(torch.ones(2**22).sum() != 2**22))
        assert os.waitpid(child, 0)[1] == 0
        multiply()
    """
    run(script)


def test_a_job_of_many_passes_on_borrowed_threads_and_on_its_own():
    pytest.importorskip("torch")
    script = """
        import torch

        x = np.random.default_rng(0).integers(-2, 3, (5, 200, 200)).astype(np.float64)
        expected = x[0] @ x[1] @ x[2] @ x[3] @ x[4]
        for threads in (2, 11, 3):
            torch.set_num_threads(threads)
            ng.set_num_threads(threads)
            for operands in (x, torch.from_numpy(x)) * 20:
                assert np.array_equal(ng.einsum("ab,bc,cd,de,ef", *operands), expected)
    """
    run(script, OMP_WAIT_POLICY="passive")


@NEEDS_FORK
def test_a_first_call_imports_only_what_a_fork_waits_for():
    script = """
        import sys
        from numba.core.compiler_lock import global_compiler_lock

        class Watcher:
            def find_spec(self, name, path, target=None):
                if not global_compiler_lock.is_locked():
                    print(name)

        x = np.ones((8, 8), np.float32)
        sys.meta_path.insert(0, Watcher())
        for _ in range(3):
            ng.matmul(x, ng.pack(ng.quantize(x, per="column")), post_ops=[lambda v: v * v])
            ng.fuse(lambda x: np.tanh(x).sum(-1))(x)
            ng.einsum("ab,bc,cd", x, x, x)
            ng.top_k(ng.softmax(x), x, 2)
    """
    assert run(script).split() == []


@NEEDS_FORK
@pytest.mark.parametrize("moment", ["numgemm.cpu.planning.direct", "task"])
def test_a_fork_while_another_thread_makes_its_first_call(moment):
    """The other thread stops inside an import, or inside an attribute that is worked out on first use."""
    script = f"""
        import os, signal, sys, threading, time

        def stop_once(frame, event, _):
            if event == "call" and {moment!r} in (frame.f_globals.get("__name__"), frame.f_code.co_name):
                sys.setprofile(None)
                reached.set()
                time.sleep(0.5)

        reached = threading.Event()
        threading.setprofile(stop_once)
        (thread := threading.Thread(target=multiply)).start()
        assert reached.wait(120)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            multiply()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        thread.join()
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
