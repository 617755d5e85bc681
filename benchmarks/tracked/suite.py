"""The table of cases as asv benchmarks: numgemm alone, tracked from commit to commit."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

from asv_runner.benchmarks.mark import SkipNotImplemented

from benchmarks.harness.case import Case, Probe, all_cases, is_present

from . import ROOT

_TABLE = {f"{case.group}: {case.name}": case for case in all_cases(("cases",))}
_TIMED = {name: case for name, case in _TABLE.items() if isinstance(case, Case)}
# These groups only check that tuning generalises, so they are not tracked.
_UNTRACKED = ("other-", "more-", "held-out")
_ON_CPU = [name for name, case in _TIMED.items() if case.device == "cpu" and not name.startswith(_UNTRACKED)]


def _names_of_probes(unit: str) -> list[str]:
    return [name for name, case in _TABLE.items() if isinstance(case, Probe) and case.unit == unit]


def _is_earlier_commit() -> bool:
    head = subprocess.run(
        ["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True
    ).stdout.strip()
    return os.environ.get("ASV_COMMIT", head) not in (head, "")


@contextlib.contextmanager
def _skipping_what_is_missing() -> Iterator[None]:
    """An environment may lack a package, and an earlier commit a feature. Today's must have them all."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SkipNotImplemented(str(error)) from error
    except (AttributeError, ImportError, TypeError, ValueError, subprocess.CalledProcessError) as error:
        if not _is_earlier_commit():
            raise
        raise SkipNotImplemented(str(error)) from error


class _Suite:
    param_names = ["case"]
    timeout = 300

    def setup(self, name: str) -> None:
        self.case = _TABLE[name]
        if not is_present(self.case.device):
            raise SkipNotImplemented(f"there is no {self.case.device} device")
        if isinstance(self.case, Case):
            with _skipping_what_is_missing():
                self.ours = next(self.case.contenders(frozenset()))
                self.call()
            if not self.ours.is_right():
                raise ArithmeticError(f"numgemm's result is wrong in {name}")

    def measure(self) -> float:
        with _skipping_what_is_missing():
            return self.case.measure()

    def call(self) -> None:
        self.ours.call()
        self.case.synchronize()


class _Timed(_Suite):
    def time_call(self, name: str) -> None:
        self.call()


class Speed(_Timed):
    params = [name for name in _ON_CPU if not name.startswith(("models", "programs", "reference"))]


class Models(_Timed):
    params = [name for name in _ON_CPU if name.startswith("models")]


class Programs(_Timed):
    params = [name for name in _ON_CPU if name.startswith("programs")]


class Reference(_Timed):
    """The plain loops, which are the baseline, and the tuned kernels on the same calls."""

    params = [name for name in _ON_CPU if name.startswith("reference")]


class Devices(_Timed):
    params = [name for name, case in _TIMED.items() if case.device != "cpu" and "other" not in case.group]


class Memory(_Suite):
    params = [name for name in _ON_CPU if name.startswith(("square: 2048", "symmetric"))]

    def peakmem_call(self, name: str) -> None:
        self.call()


class Scratch(_Suite):
    params = _names_of_probes("bytes")
    unit = "bytes"

    def track_bytes(self, name: str) -> float:
        return self.measure()


class Startup(_Suite):
    params = _names_of_probes("seconds")
    unit = "seconds"

    def track_seconds(self, name: str) -> float:
        return self.measure()
