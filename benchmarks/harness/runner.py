"""Runs the chosen cases at each thread count, printing rows as they come."""

import contextlib
import multiprocessing
import platform
import re
import sys
import traceback
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numba
from tqdm import tqdm

import numgemm as ng
from benchmarks.harness import machine, peak, report, timing
from benchmarks.harness.case import Case, Probe, all_cases, is_present
from benchmarks.harness.timing import Result
from numgemm.cpu.machine import isa
from numgemm.cpu.runtime.cores import usable_cores


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    return f"{model} ({llvm.get_host_cpu_name()}, {usable_cores()} threads)"


def select(cases: list, groups: list[str], pattern: str) -> list:
    """The cases, or their results, that are in these groups and whose names match."""
    known = dict.fromkeys(case.group for case in cases)
    if unknown := set(groups) - set(known):
        raise SystemExit(f"no group named {', '.join(sorted(unknown))}; the groups are {', '.join(known)}")
    return [case for case in cases if case.group in (groups or known) and re.search(pattern, case.name, re.I)]


def _schedule(cases: list[Case | Probe], thread_counts: list[int]) -> list[tuple[Case | Probe, int | None]]:
    threaded = [case for case in cases if isinstance(case, Case) and case.device == "cpu"]
    others = [(case, None) for case in cases if case not in threaded and is_present(case.device)]
    return [(case, threads) for threads in thread_counts for case in threaded] + others


def _measure(case: Case | Probe, threads: int | None, peers: frozenset[str], options: Namespace) -> Result:
    if isinstance(case, Probe):
        return Result(case.group, case.name, None, case.measure(), case.unit, limit=case.limit)
    if threads is not None:
        machine.use_threads(threads, peers)
    effort = timing.QUICK if options.quick else timing.THOROUGH if options.thorough else timing.NORMAL
    result = timing.run(case, peers, threads, effort)
    if threads is not None:
        timing.wait_for_idle_threads()
        if bound := peak.least_seconds(case, threads):
            result.peak_fraction, result.peak_name = bound[0] / result.value, bound[1]
    return result


def _saved_with_peers(path: Path | None) -> dict[tuple[str, str, int | None], Result]:
    results = report.load(path)[1] if path else []
    return {(result.group, result.name, result.threads): result for result in results if result.peers}


def _held_to(name: str | None) -> contextlib.AbstractContextManager:
    if name is None:
        return contextlib.nullcontext()
    runnable = {candidate.name: candidate for candidate in isa.runnable()}
    if name not in runnable:
        raise SystemExit(f"--isa {name} cannot run here: choose from {', '.join(runnable)}")
    return isa.forced(runnable[name])


def _fill_disk_cache(group: str, name: str, isa_name: str | None) -> None:
    (case,) = (case for case in all_cases() if (case.group, case.name) == (group, name))
    with _held_to(isa_name):
        next(case.contenders(frozenset())).call()


def _compile_in_parallel(cases: list[Case | Probe], options: Namespace) -> None:
    """A case that fails here fails again when it is timed, and is reported then."""
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for case in cases:
            if isinstance(case, Case) and is_present(case.device):
                pool.submit(_fill_disk_cache, case.group, case.name, options.isa)


def run(cases: list[Case | Probe], options: Namespace) -> tuple[list[str], list[Result], list[str]]:
    """Gives a description of the setting, the results, and the names of the cases that failed."""
    sys.stdout.reconfigure(line_buffering=True)
    held = _held_to(options.isa)
    if options.jobs:
        _compile_in_parallel(cases, options)
    peers = machine.load_peers(options.peers)
    ours = f"numgemm ({options.isa or isa.current().name}) on Numba {numba.__version__}"
    setting = [f"{_processor()}; {ours}", ", ".join(peers.values())]
    if any(case.device != "cpu" and is_present(case.device) for case in cases):
        setting.append(f"Devices: {', '.join(ng.devices())}")
    if saved := _saved_with_peers(options.peer_times):
        setting.append(f"The peers' times come from {options.peer_times}, where it has them")
    print(*setting, sep="\n")
    if missing := [name for name in options.peers if name not in peers]:
        print(f"Not found, so left out: {', '.join(missing)}")

    results, failures, section = [], [], None
    schedule = _schedule(cases, options.threads or sorted({1, ng.get_num_threads()}))
    # tqdm's monitor thread would wake up in the middle of a measurement.
    tqdm.monitor_interval = 0
    with held:
        for case, threads in tqdm(schedule, unit="case", leave=False, disable=None):
            earlier = saved.get((case.group, case.name, threads))
            try:
                result = _measure(case, threads, frozenset(() if earlier else peers), options)
            except Exception:
                # One broken case must not cost the figures of a long run.
                failures.append(case.name)
                tqdm.write(f"{case.name} FAILED\n{traceback.format_exc(limit=-3)}")
                continue
            if earlier:
                result.peers, result.wrong_peers = earlier.peers, earlier.wrong_peers
                result.target = earlier.target
            if section != report.title(result):
                section = report.title(result)
                tqdm.write(report.header(result))
            tqdm.write(report.row(result))
            results.append(result)
            if options.json:
                report.save(options.json, setting, results)
    return setting, results, failures
