"""Results as lines of text, and as JSON."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness.timing import Result

_COLUMNS = "{:<50} {:>9} {:>12} {:>11} {:>6} {:>9} {:<4}  {}"
BARS = 0.9, 0.8, 0.6, 0.5
CROWD = 100  # cases in a section, from which the worst ten are named and the plot names none


def grouped(results: list[Result], key: Callable[[Result], Hashable]) -> dict[Hashable, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def title(result: Result) -> str:
    if result.threads is None:
        return result.group
    return f"{result.group}, {result.threads} thread{'s' * (result.threads > 1)}"


def header(result: Result) -> str:
    names = "numgemm", "rate", "of peak", "ratio", "target", "", "peers, fastest first"
    return "\n" + _COLUMNS.format(title(result), *names)


def _quantity(value: float, unit: str = "seconds") -> str:
    if unit == "bytes":
        return f"{value / 1e6:.1f} MB"
    scale, symbol = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 0.9995e-3 else (1e6, "us")
    return f"{value * scale:.3g} {symbol}"


def row(result: Result) -> str:
    rate = peak = ratio = target = ""
    if result.operations:
        rate = f"{result.operations / result.value / 1e9:.1f} GOP/s"
    elif result.traffic:
        rate = f"{result.traffic / result.value / 1e9:.1f} GB/s"
    if result.peak_fraction is not None:
        peak = f"{result.peak_fraction:.0%} {result.peak_name:<6}"
    if result.ratio is not None:
        ratio = f"{result.ratio:.2f}"
    if result.limit is not None:
        target = _quantity(result.limit, result.unit)
    elif result.target is not None:
        target = f"{result.target:.2f}"
    peers = [f"{name} {_quantity(result.peers[name])}" for name in sorted(result.peers, key=result.peers.get)]
    peers += [f"{name} WRONG" for name in result.wrong_peers]
    value, verdict = _quantity(result.value, result.unit), "MISS" * result.misses_target
    return _COLUMNS.format(result.name, value, rate, peak, ratio, target, verdict, ", ".join(peers)).rstrip()


def geometric_mean(results: list[Result]) -> float:
    return statistics.geometric_mean(result.ratio for result in results)


def _summary_line(label: str, results: list[Result]) -> str:
    worst = min(results, key=lambda result: result.ratio)
    fractions = [result.peak_fraction for result in results if result.peak_fraction]
    peak = f"{statistics.geometric_mean(fractions):4.0%} of peak, " if fractions else ""
    losses = sum(result.ratio < 1 for result in results)
    return (
        f"{label:<28} geometric mean {geometric_mean(results):.2f}, {peak}"
        f"{losses} of {len(results)} lost, worst {worst.ratio:.2f} ({worst.name})"
    )


def _shares(results: list[Result]) -> Iterator[str]:
    """On the CPU, a shorter call is mostly Python's."""
    lasting = [x for x in results if x.threads is None or min(x.peers.values()) >= 10e-6]
    shares = [f"{sum(x.ratio >= bar for x in lasting) / len(lasting):.0%} at {bar} or more" for bar in BARS]
    yield f"  {len(lasting)} cases count: geometric mean {geometric_mean(lasting):.2f}, {', '.join(shares)}"


def summary(results: list[Result]) -> Iterator[str]:
    for label, section in grouped([result for result in results if result.peers], title).items():
        yield _summary_line(label, section)
        series = grouped(section, lambda result: result.series)
        if len(series) > 1:
            yield from (_summary_line(f"  {name}", members) for name, members in series.items())
        if len(section) >= CROWD:
            yield from _shares(section)
            yield "  The worst ten:"
            yield from map(row, sorted(section, key=lambda result: result.ratio)[:10])
    yield f"{sum(result.misses_target for result in results)} of {len(results)} figures miss their target"


def save(path: Path, setting: list[str], results: list[Result]) -> None:
    path.write_text(json.dumps({"setting": setting, "results": [*map(asdict, results)]}, indent=1) + "\n")


def load(path: Path) -> tuple[list[str], list[Result]]:
    saved = json.loads(path.read_text())
    return saved["setting"], [Result(**fields) for fields in saved["results"]]
