"""Whole NumPy programs under `fuse`, beside NumPy, Numba and `jax.jit`."""

from functools import partial

from benchmarks.harness.case import Case
from benchmarks.programs import other, tuned
from benchmarks.programs.contenders import contenders

CASES = [
    Case(group, program.name, partial(contenders, program), program.series, target=0.7)
    for group, programs in {"programs": tuned.PROGRAMS, "other-programs": other.PROGRAMS}.items()
    for program in programs
]
