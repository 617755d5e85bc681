"""Prints each compiled model's error beside its peers', and the share of its time in numgemm."""

import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks.cases.cpu.compiled import CASES, error_of, runners
from numgemm.torch.backend.inputs import Inputs


def share_inside(call: Callable[[], object], count: int = 5) -> float:
    """Of a call's time, the part from a segment's start to its end. The rest is mostly Dynamo's guards."""
    inside, plain = [], Inputs.call

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = plain(*arguments)
        inside.append(time.perf_counter() - start)
        return result

    with mock.patch.object(Inputs, "call", timed):
        total = timeit.timeit(call, number=count)
    return sum(inside) / total


if __name__ == "__main__":
    for case in CASES[:-1]:
        calls, error = dict(runners(*case.contenders.args, True)), error_of(case.contenders.args[0])
        errors = ", ".join(f"{title} {error(call()):.2g}" for title, call in calls.items())
        print(f"{case.name}: {errors}; {share_inside(calls['numgemm']):.0%} in numgemm", flush=True)
