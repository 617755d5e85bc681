"""The method: check each contender, then time them in turns."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.harness.case import Case, Contender

# A sample is a run of calls this long, so that the clock's and the device's latencies vanish in it.
SAMPLE_SECONDS = {"cpu": 0.0005, "device": 0.005}
# After two rounds, a peer this many times slower than the best peer cannot become the fastest.
HOPELESS = 1.6


class Effort(NamedTuple):
    rounds: int
    seconds_per_turn: float
    # No round but the first three starts later than this.
    seconds_per_case: float


QUICK = Effort(rounds=2, seconds_per_turn=0.01, seconds_per_case=0.0)
NORMAL = Effort(rounds=7, seconds_per_turn=0.02, seconds_per_case=0.6)
THOROUGH = Effort(rounds=15, seconds_per_turn=0.04, seconds_per_case=4.0)


@dataclass
class Result:
    group: str
    name: str
    # None where the count plays no part: on another device, or in a probe.
    threads: int | None
    # numgemm's figure: seconds for a call, or a probe's value.
    value: float
    unit: str = "seconds"
    series: str = ""
    peers: dict[str, float] = field(default_factory=dict)
    wrong_peers: list[str] = field(default_factory=list)
    target: float | None = None
    limit: float | None = None
    operations: int = 0
    traffic: int = 0
    peak_fraction: float | None = None
    peak_name: str = ""

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.get, default=None)

    @property
    def ratio(self) -> float | None:
        return self.peers[self.fastest_peer] / self.value if self.peers else None

    @property
    def misses_target(self) -> bool:
        too_slow = self.target is not None and self.ratio is not None and self.ratio < self.target
        return too_slow or (self.limit is not None and self.value > self.limit)


def wait_for_idle_threads() -> None:
    """Sleeps until the last library's workers have stopped spinning, or for half a second."""
    nap = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 5:
            return


def _seconds_per_call(call: Callable[[], object], count: int, synchronize: Callable[[], object]) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - start) / count


def _turn(case: Case, contender: Contender, seconds: float) -> float:
    """The median time of a call, after one that wakes the threads and refills the caches."""
    first = _seconds_per_call(contender.call, 1, case.synchronize)
    if first > 2 * seconds:
        return first / contender.repeats
    deadline = time.perf_counter() + seconds
    sample_seconds = SAMPLE_SECONDS["cpu" if case.device == "cpu" else "device"]
    samples = [_seconds_per_call(contender.call, 1, case.synchronize)]
    while time.perf_counter() < deadline:
        count = math.ceil(sample_seconds / samples[-1])
        samples.append(_seconds_per_call(contender.call, count, case.synchronize))
    return statistics.median(samples) / contender.repeats


def _passes_check(case: Case, contender: Contender) -> bool:
    contender.call()
    case.synchronize()
    return contender.is_right()


def run(case: Case, available: frozenset[str], threads: int | None, effort: Effort) -> Result:
    """Each contender's time is that of its best turn."""
    ours, *entered = case.contenders(available)
    if not _passes_check(case, ours):
        raise ArithmeticError("numgemm's result is wrong")
    peers = [peer for peer in entered if _passes_check(case, peer)]

    best = dict.fromkeys([ours, *peers], math.inf)
    racing, start = list(peers), time.perf_counter()
    for completed in range(1, effort.rounds + 1):
        for contender in [ours, *racing]:
            if threads is not None and threads > 1:
                wait_for_idle_threads()
            best[contender] = min(best[contender], _turn(case, contender, effort.seconds_per_turn))
        if completed >= 2:
            racing = [peer for peer in racing if best[peer] < HOPELESS * min(map(best.get, peers))]
        if completed >= 3 and time.perf_counter() - start > effort.seconds_per_case:
            break

    allowance = min(peers, key=best.get).allowance if peers else 1.0
    return Result(
        case.group,
        case.name,
        threads,
        best[ours],
        series=case.series,
        peers={peer.name: best[peer] for peer in peers},
        wrong_peers=[peer.name for peer in entered if peer not in peers],
        target=case.target and case.target * allowance,
        limit=case.limit,
        operations=case.operations,
        traffic=case.traffic,
    )
