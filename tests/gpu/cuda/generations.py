"""Stand-ins for NVIDIA's generations: a later GPU that is held to one, and a site with no GPU."""

import contextlib

import pytest

from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.cuda.toolchain.compiler import compile_kernel
from numgemm.gpu.cuda.toolchain.generations import SHARED_BYTES
from tests.gpu.devices import H100, choosing_again
from tests.gpu.recording import RecordingSite


@contextlib.contextmanager
def held_to(capability):
    """Gives a monkeypatch whose changes last as long."""
    gpu = driver.device(0)
    shared = SHARED_BYTES.get(capability, gpu.limits.local_bytes)
    if capability > gpu.capability or shared > gpu.limits.local_bytes:
        pytest.skip("beyond this GPU")
    with choosing_again() as patch:
        patch.setattr(gpu, "capability", capability)
        patch.setattr(gpu, "limits", gpu.limits._replace(local_bytes=shared))
        yield patch


class Generation(RecordingSite):
    """It offers problems to `family` before the portable ones, and keeps the last with its launch."""

    def __init__(self, capability, family):
        super().__init__(H100._replace(local_bytes=SHARED_BYTES[capability]))
        self.family = family

    @property
    def families(self):
        return self.family, *super().families

    def prepare(self, problem):
        self.problem, self.launch = problem, super().prepare(problem)
        return self.launch


def assert_no_spills(kernel, capability, runs_on=None):
    pytest.importorskip("cuda.bindings")
    assert kernel.needs.local_bytes <= SHARED_BYTES[capability]
    report = compile_kernel(kernel, capability, runs_on).report
    assert " 0 bytes stack frame, 0 bytes spill stores" in report and "serialized" not in report, report
