"""`python -m numgemm tune`: times other values for the CPU's choices, and stores those that clearly win.

It tries only the record's `Pace`, so no result changes by a bit. Nothing else in numgemm times anything.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from numgemm.api.functions import binary, matmul
from numgemm.containers.packed import pack
from numgemm.cpu.machine import measured, tuning
from numgemm.cpu.machine.tuning import KIB, MIB, NEVER, Tuning

ROUNDS = 11
# A value must win by this much in all rounds but one, and lose no workload by as much.
_CLEAR = 1.02
_SAMPLE_SECONDS = 0.003
_DEADLINE_SECONDS = 45  # no round starts later

Workload = Callable[[], object]
Clock = Callable[[], float]


class Trial(NamedTuple):
    choice: str  # a field of `Pace`
    subject: str
    values: tuple[int, ...]
    workloads: tuple[Callable[[], Workload], ...]  # each makes its arrays only when its turn comes


class Gain(NamedTuple):
    value: int
    speed_up: float


def _product(m: int, k: int, n: int, dtype: str = "float32", b_is: str = "plain", items: int = 1) -> Workload:
    a, b = np.ones((items, m, k), dtype), np.ones((items, k, n), dtype)
    if b_is == "transposed":
        b = b.reshape(items, n, k).swapaxes(1, 2)
    weights = pack(b[0]) if b_is == "packed" else b
    return partial(matmul, a, weights, out=matmul(a, weights))


def _addition(size: int) -> Workload:
    x, y, out = np.ones((3, size // 12), np.float32)
    return partial(binary, "add", x, y, out=out)


def _products(*cases: tuple) -> tuple[Callable[[], Workload], ...]:
    return tuple(partial(_product, *case) for case in cases)


TRIALS = (
    Trial(
        "block_bytes",
        "many rows",
        (128 * KIB, 256 * KIB, 512 * KIB, MIB),
        _products((600, 1024, 1024), (1200, 1024, 1024, "int8")),
    ),
    Trial(
        "few_strips_block_bytes",
        "dozens of rows",
        (64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB),
        _products((24, 2048, 2048), (24, 2048, 2048, "float32", "transposed"), (48, 2048, 4096, "int8")),
    ),
    Trial(
        "stream_ahead",
        "one row",
        (256, 512, KIB, 2 * KIB),
        _products((1, 4096, 4096, "float32", "transposed"), (1, 4096, 4096, "float32", "packed")),
    ),
    Trial(
        "followed_row_bytes",
        "few rows and a plain b",
        (2 * KIB, 8 * KIB, NEVER),
        _products((1, 8192, 1500), (4, 2048, 6000), (4, 4096, 6000, "int8")),
    ),
    Trial(
        "far_result_bytes",
        "a short K",
        (MIB // 2, 2 * MIB, 32 * MIB),
        _products((2048, 16, 512), (16384, 24, 256), (4096, 24, 144, "int8")),
    ),
    Trial(
        "streamed_bytes",
        "large sums",
        (12 * MIB, 48 * MIB, NEVER),
        (partial(_addition, 24 * MIB), partial(_addition, 192 * MIB)),
    ),
    Trial(
        "streamed_stack_bytes",
        "large stacks",
        (24 * MIB, NEVER),
        _products((16, 16, 16, "float32", "plain", 10_000), (16, 16, 16, "float32", "plain", 40_000)),
    ),
    Trial(
        "parallel_cycles",
        "small products",
        (10_000, 30_000, 90_000),
        _products((64, 64, 64), (96, 96, 96), (1, 384, 384)),
    ),
)


def _seconds(work: Workload, record: Tuning, clock: Clock) -> float:
    with tuning.forced(record):
        work()  # which plans it, and fills the caches
        times: list[float] = []
        while sum(times) < _SAMPLE_SECONDS:
            start = clock()
            work()
            times.append(clock() - start)
    return statistics.median(times)


def _clear_speed_up(rounds: list[list[float]]) -> float:
    """From each round's speed-up on each workload. It is 1 if noise could explain them."""
    means = sorted(map(statistics.geometric_mean, rounds))
    worst = min(map(statistics.median, zip(*rounds, strict=True)))
    return statistics.median(means) if means[1] > _CLEAR and worst > 1 / _CLEAR else 1.0


def _run(trial: Trial, record: Tuning, clock: Clock, deadline: float, progress: Workload) -> Gain | None:
    """The contenders take turns, so that a change in the machine's load meets them all."""
    usual, works = getattr(record.pace, trial.choice), [make() for make in trial.workloads]
    records = {value: record.but(**{trial.choice: value}) for value in (usual, *trial.values)}
    speed_ups: dict[int, list[list[float]]] = {value: [] for value in records if value != usual}
    for turn in range(ROUNDS):
        if clock() > deadline:
            return None
        order = list(records)[:: -1 if turn % 2 else 1]
        times = [{value: _seconds(work, records[value], clock) for value in order} for work in works]
        for value, rounds in speed_ups.items():
            rounds.append([seconds[usual] / seconds[value] for seconds in times])
        progress()
    gains = [Gain(usual, 1.0), *(Gain(value, _clear_speed_up(rounds)) for value, rounds in speed_ups.items())]
    return max(gains, key=lambda gain: gain.speed_up)


def tune(trials: tuple[Trial, ...] = TRIALS, clock: Clock = time.perf_counter) -> None:
    """It starts from the defaults, and replaces whatever was stored."""
    defaults, deadline = tuning.defaults(), clock() + _DEADLINE_SECONDS
    choices: dict[str, int] = {}
    with tqdm(desc="Tuning", total=len(trials) * ROUNDS, leave=False) as bar:
        for trial in trials:
            gain = _run(trial, defaults.but(**choices), clock, deadline, bar.update)
            verdict = "nothing clearly beats the default" if gain else "not measured, for lack of time"
            if gain and gain.speed_up > 1:
                choices[trial.choice] = gain.value
                value = "never" if gain.value == NEVER else gain.value
                verdict = f"{gain.speed_up - 1:.0%} quicker with {trial.choice} = {value}"
            bar.write(f"{trial.subject:<24} {verdict}")
    print(
        f"Choices changed: {len(choices)}. Later processes read them from {measured.save(defaults, choices)}"
    )
