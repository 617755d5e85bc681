"""A process keeps its kernels, so only a new one can show that some calls compile nothing."""

import contextlib
import os
import subprocess
import sys

import pytest

from numgemm.core import cache

_VARIABLE = "NUMGEMM_TEST_IS_ALONE"


def is_alone():
    """Whether this process was started for one test that has the mark `alone`."""
    return _VARIABLE in os.environ


def run_alone(item):
    backends = [f"--backend={name}" for name in item.config.getoption("backend") or ()]
    options = ["-q", "--exhaustive", "-p", "no:cacheprovider", *backends]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, item.nodeid],
        cwd=item.config.rootpath,
        env=os.environ | {_VARIABLE: "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode == 0 and "1 skipped" in done.stdout:
        pytest.skip(done.stdout[-300:])
    if done.returncode or "1 passed" not in done.stdout:
        pytest.fail(done.stdout, pytrace=False)


def builds():
    """How many kernels this test has compiled, or read from disk."""
    assert is_alone(), "an earlier test may have built the kernels, so this one needs the mark `alone`"
    return cache.builds


@contextlib.contextmanager
def compiling_nothing():
    before = builds()
    yield
    assert builds() == before
