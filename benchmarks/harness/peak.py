"""The most that this x86 processor can do, measured with loops of bare instructions."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from benchmarks.harness.case import Case
from numgemm.cpu.machine import isa

SECONDS_PER_RUN = 0.01
RUNS = 12
PAGE = 4096
# Enough to cover a latency of 4 to 6 cycles on two pipes.
ACCUMULATORS = 12


class Loop(NamedTuple):
    feature: str
    body: str
    operations: int
    before: str = "vzeroall"
    after: str = "vzeroupper"


def instruction_features() -> set[str]:
    """LLVM's names for the features of the instruction set in use."""
    return {*isa.current().unit.features, *isa.current().extensions}


def _vector_loop(feature: str, instruction: str, operations: int) -> Loop:
    register = "zmm" if feature.startswith("avx512") else "ymm"
    lines = [f"{instruction} %{register}14, %{register}15, %{register}{i}" for i in range(ACCUMULATORS)]
    return Loop(feature, ";".join(lines), ACCUMULATORS * operations)


def _tile_loop(feature: str, instruction: str, depth: int) -> Loop:
    lines = [f"{instruction} %tmm6, %tmm7, %tmm{i}" for i in range(4)]
    return Loop(feature, ";".join(lines), 4 * 2 * 16 * 16 * depth, "ldtilecfg (%rdi)", "tilerelease")


_FLOAT32 = [_vector_loop("avx512f", "vfmadd231ps", 32), _vector_loop("fma", "vfmadd231ps", 16)]
# For each operand type, the instructions that can multiply it exactly.
LOOPS = {
    "float64": [_vector_loop("avx512f", "vfmadd231pd", 16), _vector_loop("fma", "vfmadd231pd", 8)],
    "float32": _FLOAT32,
    "float16": _FLOAT32,
    "bfloat16": [
        _tile_loop("amx-bf16", "tdpbf16ps", 32),
        _vector_loop("avx512bf16", "vdpbf16ps", 64),
        *_FLOAT32,
    ],
    "uint8": [
        _tile_loop("amx-int8", "tdpbusd", 64),
        _vector_loop("avx512vnni", "vpdpbusd", 128),
        _vector_loop("avxvnni", "{vex} vpdpbusd", 64),
        _vector_loop("avx512bw", "vpmaddwd", 64),
        _vector_loop("avx2", "vpmaddwd", 32),
    ],
}


def _assemble(body: str, before: str, after: str) -> Callable[[int, int, int], None]:
    """A function of (address, size, count), in %rdi, %rsi and %rdx, that runs the body count times."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    code = f".text; .globl run; run: {before}; .p2align 6; 1: {body}; dec %rdx; jnz 1b; {after}; ret"
    module = llvm.parse_assembly(f'module asm "{code}"')
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple().create_target_machine(features=features)
    engine = llvm.create_mcjit_compiler(module, target)
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 3)(engine.get_function_address("run"))
    function.engine = engine
    return function


def _loops_per_second(function: Callable[[int, int, int], None], buffers: list[np.ndarray]) -> float:
    """Runs the function on one thread for each buffer, and gives the rate of the slowest."""
    together = threading.Barrier(len(buffers))

    def run(buffer: np.ndarray, count: int) -> tuple[float, float]:
        together.wait()
        start = time.perf_counter()
        function(buffer.ctypes.data, buffer.nbytes, count)
        return start, time.perf_counter()

    def seconds(count: int) -> float:
        starts, ends = zip(*pool.map(run, buffers, [count] * len(buffers)), strict=True)
        return max(ends) - min(starts)

    with ThreadPoolExecutor(len(buffers)) as pool:
        count = 1
        while seconds(count) < SECONDS_PER_RUN:
            count *= 4
        return count / min(seconds(count) for _ in range(RUNS))


def _may_run(loop: Loop) -> bool:
    if loop.feature not in instruction_features():
        return False
    # Linux lends the tile registers on request: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
    return not loop.feature.startswith("amx") or ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0


@functools.cache
def operations_per_second(dtype: str, threads: int) -> float:
    # Palette 1, with eight tiles of 16 rows of 64 bytes.
    tile_configuration = np.zeros(64, np.uint8)
    tile_configuration[0], tile_configuration[16:32:2], tile_configuration[48:56] = 1, 64, 16
    buffers = [tile_configuration] * threads
    return threads * max(
        loop.operations * _loops_per_second(_assemble(loop.body, loop.before, loop.after), buffers)
        for loop in filter(_may_run, LOOPS[dtype])
    )


@functools.cache
def bytes_per_second(footprint: int, threads: int) -> float:
    """How fast the threads read that many bytes over and over, from whichever level holds them."""
    register, width = ("zmm", 64) if "avx512f" in instruction_features() else ("ymm", 32)
    # Several streams keep more cache misses in flight than one does.
    streams = ["(%rax)", "(%rax,%rsi)", "(%rax,%rsi,2)", "(%rax,%r8)"]
    loads = [
        f"vmovups {offset}{stream}, %{register}0" for stream in streams for offset in range(0, 64, width)
    ]
    body = f"mov %rdi, %rax; 2: {';'.join(loads)}; add $64, %rax; cmp %rcx, %rax; jb 2b"
    read = _assemble(body, "shr $2, %rsi; lea (%rsi,%rsi,2), %r8; lea (%rdi,%rsi), %rcx", "vzeroupper")
    # The odd quarter page keeps the streams out of each other's cache sets.
    share = footprint // threads // PAGE * PAGE + PAGE // 4
    memory = np.ones(threads * share + PAGE, np.uint8)
    buffers = np.split(memory[-memory.ctypes.data % PAGE :][: threads * share], threads)
    return threads * share * _loops_per_second(read, buffers)


def least_seconds(case: Case, threads: int) -> tuple[float, str] | None:
    """The time that the case would take at the peak which bounds it, and that peak's name."""
    if "avx2" not in instruction_features():
        return None
    bounds = []
    if case.peak_dtype in LOOPS:
        bounds.append((case.operations / operations_per_second(case.peak_dtype, threads), "FMA"))
    elif case.operations:
        return None
    if case.traffic:
        # Rounding down to a power of two lets cases share a measurement, and never flatters them.
        footprint = 1 << (max(case.traffic, case.footprint).bit_length() - 1)
        bounds.append((case.traffic / bytes_per_second(footprint, threads), "memory"))
    return max(bounds, default=None)
