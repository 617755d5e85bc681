"""Ctrl-C raises KeyboardInterrupt soon, whatever a call is doing, and the next call works."""

import os

import pytest

from tests.process.harness import PRELUDE, run

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

SIGNALS = """
import os, signal, threading

for number in (signal.SIGINT, signal.SIGALRM):
    signal.signal(number, signal.default_int_handler)

def is_interrupted(work, delay):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return False
"""


def check(script, **options):
    return run(script, prelude=PRELUDE + SIGNALS, **options)


def test_in_a_loop_of_short_calls():
    script = """
        def for_ever():
            while True:
                ng.matmul(x, x)

        multiply()
        x = np.ones((400, 400), np.float32)
        for delay in (0.01, 0.023, 0.037, 0.05):
            assert is_interrupted(for_ever, delay)
            multiply()
    """
    check(script)


# Each would take hours, on arrays that take no memory.
ENDLESS = {
    "blocked": "ng.matmul(ones(300, n), ones(n, 300))",
    "direct": "ng.matmul(ones(7, n), ones(n, 5))",
    "dot": "ng.matmul(ones(2**47), ones(2**47))",
    "rows": "sums(ones(4, 2**44))",
    "attention": "ng.attention(ones(2, 8), ones(2**42, 8), ones(2**42, 8))",
    "top_k": "ng.top_k(ones(8, 64), ones(64, 2**40), 1)",
}


@pytest.mark.parametrize(
    "kinds",
    [["blocked", "dot", "rows"], pytest.param(["direct", "attention", "top_k"], marks=pytest.mark.slow)],
)
def test_during_a_call_that_would_never_end(kinds):
    script = f"""
        import faulthandler, itertools
        from numgemm.cpu.runtime import threads

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        def interrupt_once_started(work, stop, run_aside=threads.run_aside):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            return run_aside(work, stop)

        faulthandler.dump_traceback_later(150, exit=True)
        n, sums, threads.run_aside = 2**36, ng.fuse(lambda x: x.sum(-1)), interrupt_once_started
        for call, count in itertools.product({[ENDLESS[kind] for kind in kinds]}, (1, 3)):
            ng.set_num_threads(count)
            assert is_interrupted(eval("lambda: " + call), 100), call
            multiply()
    """
    check(script)


def test_a_long_elementwise_call_stops_and_writes_nothing_afterwards():
    script = """
        import time
        from numgemm.cpu.runtime import threads

        @ng.fuse
        def dear(x):
            for _ in range(6):
                x = np.sin(x) ** 1.5
            return x

        def interrupt_once_written():
            while not out[0]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        ng.set_num_threads(1)
        out = np.zeros(2**28, np.float32)  # whose pages do not exist until they are written
        threading.Thread(target=interrupt_once_written, daemon=True).start()
        assert is_interrupted(lambda: dear(np.broadcast_to(np.float32(1), out.shape), out=out), 200)
        written = np.count_nonzero(out[::4096])
        time.sleep(0.2)
        assert 0 < written == np.count_nonzero(out[::4096]) < len(out[::4096])
    """
    check(script)


def test_a_handler_that_returns_lets_a_long_call_finish_and_may_make_calls():
    script = """
        from numgemm.cpu.runtime import threads

        def handle(*_):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            print(ng.matmul(a[:400, :400], b[:400, :400]).max())

        def interrupt_once_started(work, stop, run_aside=threads.run_aside):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            return run_aside(work, stop)

        a, b = np.random.default_rng(0).integers(0, 2, (2, 2000, 2000)).astype(np.float32)
        a[:400] = b[:400] = 1
        expected = ng.matmul(a, b), ng.matmul(a[:400, :400], b[:400, :400])
        signal.signal(signal.SIGALRM, handle)
        threads.run_aside = interrupt_once_started
        assert np.array_equal(ng.matmul(a, b), a @ b)
    """
    assert check(script) == "400.0"


def test_the_compiler_never_sees_it(tmp_path):
    script = """
        import time
        from numgemm.cpu.machine import native

        def interrupted_meanwhile(*arguments, write=native.write_function):
            native.write_function = write
            os.kill(os.getpid(), signal.SIGINT)
            assert has_raised.wait(60)
            write(*arguments)
            print("finished")

        has_raised, x, native.write_function = threading.Event(), np.ones(9), interrupted_meanwhile
        assert is_interrupted(lambda: ng.binary("add", x, x), 100)
        has_raised.set()
        assert (ng.binary("add", x, x) == 2).all()
    """
    assert check(script, XDG_CACHE_HOME=tmp_path, NUMBA_CACHE_DIR=None) == "finished"


@pytest.mark.parametrize(
    "trials", [pytest.param(8, marks=pytest.mark.slow), pytest.param(100, marks=pytest.mark.exhaustive)]
)
def test_at_any_moment_of_a_first_call(tmp_path, trials):
    script = f"""
        import random, sys, time
        from concurrent.futures import ThreadPoolExecutor

        def first_call():
            assert (ng.binary("add", x, x) == 2).all()

        def call_and_wait():
            first_call()
            time.sleep(60)

        x, random = np.ones(9), random.Random(0)
        sys.unraisablehook = lambda _: os._exit(3)
        for trial in range({trials}):
            os.environ["XDG_CACHE_HOME"], delay = f"{tmp_path}/{{trial}}", random.uniform(0.001, 0.8)
            if (child := os.fork()) == 0:
                assert is_interrupted(call_and_wait, delay)
                ThreadPoolExecutor().submit(first_call).result(60)  # which no lock of this thread may stop
                first_call()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, delay
    """
    check(script, NUMBA_CACHE_DIR=None)


def test_a_first_call_at_exit():
    assert run("import atexit; atexit.register(lambda: print(multiply(3)))") == "None"


def test_before_the_first_product_of_compiled_code():
    script = """
        import ctypes, numba

        send = ctypes.CDLL(None)["raise"]
        send.argtypes, send.restype = [ctypes.c_int], ctypes.c_int

        @numba.njit
        def square(x, number):
            send(number)
            return ng.matmul(x, x)

        x = np.ones((3, 3), np.float32)
        try:
            square(x, int(signal.SIGINT))
        except KeyboardInterrupt:
            print("stopped")
        assert (square(x, 0) == 3).all()
    """
    assert check(script) == "stopped"
