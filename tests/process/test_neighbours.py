"""The limits that a program puts on threads are kept, and its own settings are left alone."""

import os
import sys

import pytest

from numgemm.cpu.runtime.cores import usable_cores
from tests.process.harness import run

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# A team keeps the threads of its largest launch, so a script may only raise the count that it expects.
STARTED = """
        import os, time

        def started():
            time.sleep(0.2)  # The thread that compiled may not have ended yet.
            return len(os.listdir("/proc/self/task"))

        def expect(count, work=multiply):
            work()
            assert started() == count, started()
"""


@ON_LINUX
@pytest.mark.parametrize(
    ("numba", "openmp", "count"), [(3, 1, 3), (None, 1, 1), (None, "5,2", 5), (None, "many", None)]
)
def test_the_default(numba, openmp, count):
    count = count or usable_cores()
    script = f"""
        assert ng.get_num_threads() == {count}
        expect({count})
        ng.set_num_threads({count + 3})
        assert ng.get_num_threads() == {count + 3}
        expect({count + 3})
        ng.set_num_threads(None)
        assert ng.get_num_threads() == {count}
    """
    run(STARTED + script, NUMBA_NUM_THREADS=numba, OMP_NUM_THREADS=openmp, MKL_NUM_THREADS=1)


@ON_LINUX
def test_affinity():
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        expect(1)
    """
    run(STARTED + script, NUMBA_NUM_THREADS=None, OMP_NUM_THREADS=None)


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "300000 100000"}, 3),
        ("3:cpu:/docker/1f", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (None, {}, 64),
    ],
)
def test_a_containers_quota(tmp_path, monkeypatch, groups, files, quota):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == quota


@ON_LINUX
def test_threadpoolctl_lowers_the_count_and_lifts_its_limit():
    script = """
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1):
            expect(1)
            assert ng.get_num_threads() == 2
        with threadpool_limits(1, user_api="blas"):
            expect(2)
        ng.set_num_threads(5)
        expect(5)
    """
    run(STARTED + script)


@ON_LINUX
def test_numba_lowers_the_count_of_the_calling_thread():
    script = """
        import numba, threading

        ng.set_num_threads(6)
        numba.set_num_threads(1)
        before = started()
        expect(before)
        numba.set_num_threads(3)
        expect(before + 2)
        (thread := threading.Thread(target=expect, args=[before + 6])).start()
        thread.join()
        assert started() >= before + 5
    """
    run(STARTED + script, NUMBA_NUM_THREADS=4, NUMBA_THREADING_LAYER="workqueue")


@ON_LINUX
def test_pytorchs_limit_holds_for_its_tensors_and_only_they_borrow_its_threads():
    pytest.importorskip("torch")
    script = """
        import torch

        def on_tensors():
            assert (ng.matmul(x, x) == 400).all() and (ng.matmul(x.numpy(), x) == 400).all()

        torch.set_num_threads(1)
        x, before = torch.ones(400, 400), started()
        expect(before, on_tensors)
        assert torch.get_num_threads() == 1
        torch.set_num_threads(2)
        assert torch.ones(2**22).sum() == 2**22
        before = started()
        expect(before, on_tensors)
        expect(before + 1)  # NumPy's arrays get numgemm's own
        assert torch.get_num_threads() == 2
    """
    run(STARTED + script)


def test_the_start_method_can_still_be_chosen():
    script = """
        import dask.array, multiprocessing

        multiply()
        ng.matmul(dask.array.ones((9, 9)), np.ones(9)).compute()
        multiprocessing.set_start_method("spawn")
    """
    pytest.importorskip("dask.array")
    run(script)


@ON_LINUX
def test_idle_threads_go_to_sleep():
    script = """
        import pathlib, time

        multiply()
        for _ in range(600):
            time.sleep(0.05)
            files = pathlib.Path("/proc/self/task").glob("*/stat")
            states = [file.read_text().rpartition(")")[2][1] for file in files]
            if sorted(states) == ["R", "S"]:
                print("asleep")
                break
    """
    assert run(script) == "asleep"


def test_the_callers_floating_point_mode_changes_no_result_and_is_kept():
    pytest.importorskip("torch")
    script = """
        import torch

        raw = np.arange(1, 2_000_001, dtype=np.uint32)
        x = raw.view(np.float32)
        ng.binary("add", x, x)
        assert torch.set_flush_denormal(True)
        for threads in (1, 2, 3):
            ng.set_num_threads(threads)
            assert np.array_equal(ng.binary("add", x, x).view(np.uint32), 2 * raw)
            assert not (x + x).view(np.uint32).any()
    """
    run(script)
