"""Figures that need a new process: import, first product, compilation and scratch memory."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.harness.case import Probe

IMPORTS = "import numba, numpy as np"
OPERANDS = f"{IMPORTS}, numgemm as ng; a = np.ones((256, 256), np.float32); b = a.copy()"
PRODUCT = "assert (ng.matmul(a, b) == 256).all()"
CHAIN = "ng.matmul(a, b, bias=a[0], post_ops=[ng.Eltwise('swish', {0}), ng.Binary('add', a)], out_scale={0})"
# Each needs one kernel, which is no product.
FUSED = {
    "a formula": "np.exp(-a * a) * np.tanh(b)",
    "a stencil": "a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] - 4 * b[1:-1, 1:-1]",
    "sums of rows": "np.abs(a - b).sum(axis=1)",
    "maxima of columns": "np.abs(a - b).max(axis=0)",
    "sums over pairs": "np.exp(-((a[0, :, None] - b[0]) ** 2)).sum(axis=1)",
}
FUSED_CALL = "ng.fuse(lambda a, b: {})(a, b)"
# This call compiles what all kernels share.
AFTER_A_FUSED_CALL = f"{OPERANDS}; {FUSED_CALL.format('2 * a + b')}"

TIMED = """
import time
{setup}
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""
# The operands raise the resident set above any earlier peak, so what the peak gains is the scratch.
# getrusage would not do: its peak starts from the parent's.
PEAK = """
def peak():
    return 1024 * int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
"""
SCRATCH = f"""
{PEAK}
{OPERANDS}
{PRODUCT}
a, b, out = (np.ones((8192, 8192), np.float32) for _ in range(3))
before = peak()
ng.matmul(a, b, out=out)
print(peak() - before)
assert out.min() == out.max() == 8192
"""


def in_new_processes(script: str, runs: int = 1) -> float:
    """The least number that the script prints, in runs that share a cache which starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode.
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", script]
        return min(float(subprocess.check_output(command, env=environment)) for _ in range(runs))


def duration(name: str, setup: str, statement: str, limit: float, runs: int = 1) -> Probe:
    script = TIMED.format(setup=setup, statement=statement)
    return Probe("startup", name, partial(in_new_processes, script, runs), "seconds", limit)


CASES = [
    duration("import, on top of numba's", IMPORTS, "import numgemm", limit=0.1, runs=3),
    duration("first product, cold cache", OPERANDS, PRODUCT, limit=3.0),
    duration("first product, warm cache", OPERANDS, PRODUCT, limit=0.5, runs=3),
    duration("a new post-op chain", f"{OPERANDS}; {PRODUCT}", CHAIN.format(1.5), limit=1.5),
    duration("new values in a chain", f"{OPERANDS}; {CHAIN.format(1.5)}", CHAIN.format(2.5), limit=0.05),
    duration("cold fuse: the first of a process", OPERANDS, FUSED_CALL.format("2 * a + b"), limit=0.4),
    *(
        duration(f"cold fuse: {name}", AFTER_A_FUSED_CALL, FUSED_CALL.format(body), limit=0.4)
        for name, body in FUSED.items()
    ),
    Probe("memory", "scratch at 8192^3", partial(in_new_processes, SCRATCH), "bytes", limit=64e6),
]
