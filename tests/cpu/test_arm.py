"""What Arm needs beside its kernels, checked on any processor."""

import ctypes
from types import SimpleNamespace

import numba
import pytest

from numgemm.cpu.machine import isa, processor, tuning
from numgemm.cpu.runtime.scheduler import Worker
from numgemm.cpu.runtime.teams import MemberLoop
from tests.cpu.assembly import compile_for

TRIPLE = "arm64-apple-darwin"


@pytest.fixture(autouse=True)
def _on_arm(monkeypatch):
    monkeypatch.setattr(isa, "processor", lambda: (TRIPLE, "apple-m1", ""))


def system_with(platform, has):
    """Stands in for a system's C library, with the numbers and names from its headers."""
    dotprod, i8mm, bf16 = (name in has for name in ("dotprod", "i8mm", "bf16"))

    def getauxval(entry):
        others = {16: ~(1 << 20), 26: ~(3 << 13)}[entry.value]
        return others | {16: dotprod << 20, 26: i8mm << 13 | bf16 << 14}[entry.value]

    def sysctlbyname(name, answer, size, *new):
        known = {b"DotProd": dotprod, b"I8MM": i8mm, b"BF16": bf16}
        if known[name.removeprefix(b"hw.optional.arm.FEAT_")]:
            ctypes.cast(answer, ctypes.POINTER(ctypes.c_int))[0] = 1

    return {
        "linux": SimpleNamespace(getauxval=getauxval),
        "darwin": SimpleNamespace(sysctlbyname=sysctlbyname),
        "win32": SimpleNamespace(IsProcessorFeaturePresent={43: dotprod, 66: i8mm, 68: bf16}.get),
    }[platform]


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
@pytest.mark.parametrize("has", [(), ("dotprod",), ("dotprod", "i8mm"), ("bf16",)])
def test_the_system_is_asked_unless_a_processor_is_named(monkeypatch, platform, has):
    monkeypatch.setattr(processor, "sys", SimpleNamespace(platform=platform))
    for loader in ("CDLL", "WinDLL"):
        monkeypatch.setattr(ctypes, loader, lambda _: system_with(platform, has), raising=False)
    monkeypatch.setattr(numba.config, "CPU_FEATURES", None)
    monkeypatch.setattr(numba.config, "CPU_NAME", None)
    assert isa._features.__wrapped__() == {"neon", *has}
    monkeypatch.setattr(numba.config, "CPU_NAME", "generic")
    assert isa._features.__wrapped__() == {"neon"}


@pytest.mark.parametrize(
    ("name", "best"), [("neoverse-v2", "neon_mmla"), ("apple-m4", "neon_usdot"), ("oryon-1", "neon_usdot")]
)
def test_matrix_instructions_are_left_where_they_gain_nothing(monkeypatch, name, best):
    monkeypatch.setattr(isa, "runnable", lambda: [x for x in isa.INSTRUCTION_SETS if x.unit.name == "neon"])
    with tuning.forced(tuning.for_processor(name, 0, 0)):
        assert isa._best.__wrapped__().name == best


def test_threads_set_their_mode_and_spin_with_arms_instructions():
    assert compile_for(Worker(isa.PORTABLE), TRIPLE, "apple-m1").lower().count("fpcr") >= 3
    assert "isb" in compile_for(MemberLoop(isa.PORTABLE), TRIPLE, "apple-m1")
