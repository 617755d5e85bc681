"""Runs a script in a Python process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numgemm

PACKAGE = Path(numgemm.__file__).parent

# Small integers make every order of summation exact. 400 is a size that goes parallel.
PRELUDE = """
import numpy as np
import numgemm as ng

def multiply(n=400, seed=0):
    a, b = np.random.default_rng(seed).integers(-9, 10, (2, n, n)).astype(np.float32)
    assert np.array_equal(ng.matmul(a, b), np.einsum("ik,kj", a, b))
"""


def start(script, path=PACKAGE.parent, cwd=None, prelude=PRELUDE, python=sys.executable, **environment):
    """A variable that is given as None is removed."""
    environment = os.environ | {"PYTHONPATH": path, "NUMBA_NUM_THREADS": 2} | environment
    return subprocess.Popen(
        [python, "-P", "-X", "faulthandler", "-c", prelude + textwrap.dedent(script)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What it printed, once it has ended well."""
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output[-300:]}\n{errors}"
    return output.strip()


def run(script, **options):
    return finish(start(script, **options))
