"""The table of cases as asv benchmarks: numgemm alone, tracked from commit to commit."""

from benchmarks.harness.case import Case, Probe, all_cases, is_present

_TABLE = {f"{case.group}: {case.name}": case for case in all_cases()}
_TIMED = {name: case for name, case in _TABLE.items() if isinstance(case, Case)}
# These groups only check that tuning generalises, so they are not tracked.
_UNTRACKED = ("other-", "more-", "held-out")
_ON_CPU = [name for name, case in _TIMED.items() if case.device == "cpu" and not name.startswith(_UNTRACKED)]


def _names_of_probes(unit: str) -> list[str]:
    return [name for name, case in _TABLE.items() if isinstance(case, Probe) and case.unit == unit]


class _Suite:
    param_names = ["case"]
    timeout = 300

    def setup(self, name: str) -> None:
        self.case = _TABLE[name]
        if not is_present(self.case.device):
            # asv's way to skip.
            raise NotImplementedError
        if isinstance(self.case, Case):
            self.ours = next(self.case.contenders(frozenset()))
            self.call()
            if not self.ours.is_right():
                raise ArithmeticError(f"numgemm's result is wrong in {name}")

    def call(self) -> None:
        self.ours.call()
        self.case.synchronize()


class _Timed(_Suite):
    def time_call(self, name: str) -> None:
        self.call()


class Speed(_Timed):
    params = [name for name in _ON_CPU if not name.startswith(("models", "programs"))]


class Models(_Timed):
    params = [name for name in _ON_CPU if name.startswith("models")]


class Programs(_Timed):
    params = [name for name in _ON_CPU if name.startswith("programs")]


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
        return self.case.measure()


class Startup(_Suite):
    params = _names_of_probes("seconds")
    unit = "seconds"

    def track_seconds(self, name: str) -> float:
        return self.case.measure()
