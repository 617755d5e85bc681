"""What Arm needs beside its kernels, checked on any processor."""

import importlib
from unittest import mock

import numba
import pytest

from numgemm.cpu.machine import isa
from numgemm.cpu.runtime.scheduler import Worker
from numgemm.cpu.runtime.teams import MemberLoop
from tests.cpu.assembly import compile_for

TRIPLE = "arm64-apple-darwin"


@pytest.fixture(autouse=True)
def _on_arm(monkeypatch):
    monkeypatch.setattr(isa, "processor", lambda: (TRIPLE, "apple-m1", ""))


@pytest.mark.parametrize(("has_dot", "named", "chosen"), [(1, None, 1), (0, None, 0), (1, "generic", 0)])
def test_the_dot_instruction_is_found_though_llvm_does_not_list_it(monkeypatch, has_dot, named, chosen):
    monkeypatch.setattr(numba.config, "CPU_NAME", named)
    monkeypatch.setattr(numba.config, "CPU_FEATURES", None)
    table = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    with mock.patch.dict(table, ASIMDDP=has_dot):
        assert isa._features.__wrapped__() == {"neon", *["dotprod"] * chosen}


def test_threads_set_their_mode_and_spin_with_arms_instructions():
    assert compile_for(Worker(isa.PORTABLE), TRIPLE, "apple-m1").lower().count("fpcr") >= 3
    assert "isb" in compile_for(MemberLoop(isa.PORTABLE), TRIPLE, "apple-m1")
