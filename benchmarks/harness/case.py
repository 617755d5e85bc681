"""What a benchmark is, and where the table of them comes from.

Every module under ``benchmarks/cases`` and ``internals`` lists its benchmarks in ``CASES``. Importing one
must be cheap, and work on a release and with no optional package: data and peers are made inside
`Case.contenders`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numgemm as ng


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], object]
    # Asked once, after the first call.
    is_right: Callable[[], bool]
    # Multiplies the case's target when this peer is the fastest.
    allowance: float = 1.0
    # How many times one call does the case's work.
    repeats: int = 1


@dataclass(frozen=True)
class Case:
    """One piece of work, timed for numgemm and its peers."""

    group: str
    name: str
    # Given the peers that may take part (such as "numpy" and "torch"), yields numgemm and then them.
    contenders: Callable[[frozenset[str]], Iterator[Contender]]
    # Cases of one series share a geometric mean, and a colour in the plot.
    series: str = ""
    # The least speed wanted, as a ratio to the fastest peer's; or the most seconds.
    target: float | None = None
    limit: float | None = None
    # Multiplications plus additions, and the bytes that must be read or written once.
    operations: int = 0
    traffic: int = 0
    # The memory that successive calls go through, where that is more than `traffic`.
    footprint: int = 0
    # The operand type whose measured CPU peak bounds `operations`.
    peak_dtype: str | None = None
    # A prefix of a name in ng.devices(). The case is left out where there is no such device.
    device: str = "cpu"
    # Waits for the device; called before the clock is read.
    synchronize: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Probe:
    """A figure that measures itself and has no peer, such as the time of a first call."""

    group: str
    name: str
    measure: Callable[[], float]
    unit: str  # "seconds" or "bytes"
    limit: float
    device: str = "cpu"


def all_cases(folders: tuple[str, ...] = ("cases", "internals")) -> list[Case | Probe]:
    packages = [importlib.import_module(f"benchmarks.{folder}") for folder in folders]
    modules = [x for each in packages for x in pkgutil.walk_packages(each.__path__, f"{each.__name__}.")]
    tables = [importlib.import_module(module.name) for module in modules if not module.ispkg]
    return [case for table in tables for case in table.CASES]


@functools.cache
def is_present(device: str) -> bool:
    return device == "cpu" or any(name.startswith(device) for name in ng.devices())
