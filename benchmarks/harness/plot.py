"""Each case's speed against its fastest peer, losses included, as a picture."""

from pathlib import Path
from typing import Any

from benchmarks.harness.report import CROWD, geometric_mean, grouped, title
from benchmarks.harness.timing import Result

TICKS = [0.125, 0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20]


def _row_label(result: Result) -> str:
    """The name without its series and packing, so that the variants of a shape share a row."""
    words = [word for word in result.name.split() if word not in (result.series, "plain", "packed")]
    return " ".join(words)


def _draw_panel(axes: Any, results: list[Result], rows: list[str], series: list[str]) -> None:
    axes.axvspan(1e-3, 1, color="#fbeeee", zorder=0)
    axes.axvline(1, color="black", linewidth=1)
    ranked = sorted(results, key=lambda result: result.ratio)
    variants = grouped(results, lambda result: (result.series, result.name.endswith("packed")))
    for (name, packed), members in variants.items():
        index = series.index(name)
        offset = 0.6 * ((index + 0.5) / len(series) - 0.5)
        axes.scatter(
            [result.ratio for result in members],
            [rows.index(_row_label(r)) + offset if rows else ranked.index(r) for r in members],
            marker="os"[index >= 10],  # The colours repeat after ten.
            edgecolors=f"C{index}",
            facecolors="white" if packed else f"C{index}",
            label=f"{name} packed" if packed else name,
            zorder=3,
        )
    ratios = [result.ratio for result in results]
    axes.set_title(
        f"{title(results[0])}: geometric mean {geometric_mean(results):.2f}, worst {min(ratios):.2f}"
    )
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), rows)
    axes.set_yticks([row + 0.5 for row in range(len(rows))], minor=True)
    axes.tick_params(axis="y", which="both", length=0)
    axes.set_ylim(len(rows or results) - 0.5, -0.5)
    axes.grid(axis="x", color="0.85")
    axes.grid(axis="y", which="minor", color="0.85")


def draw(path: Path, setting: list[str], results: list[Result]) -> None:
    """One row of panels for each group, and one column for each thread count."""
    from matplotlib.figure import Figure

    results = [result for result in results if result.peers]
    groups = list(grouped(results, lambda result: result.group).values())
    rows = [list(dict.fromkeys(map(_row_label, group))) for group in groups]
    rows = [labels if len(labels) < CROWD else [] for labels in rows]  # a crowd is ranked, without names
    panels = [list(grouped(group, title).values()) for group in groups]
    heights = [0.36 * (len(labels) or 14) + 0.7 for labels in rows]
    figure = Figure((2.5 + 5 * max(map(len, panels)), sum(heights) + 1), layout="constrained")
    limits = min(0.6, *(r.ratio / 1.1 for r in results)), max(2, *(r.ratio * 1.1 for r in results))
    strips = figure.subfigures(len(groups), 1, squeeze=False, height_ratios=heights)[:, 0]
    for strip, group, labels, sections in zip(strips, groups, rows, panels, strict=True):
        series = list(grouped(group, lambda result: result.series))
        for axes, section in zip(
            strip.subplots(1, len(sections), sharey=True, squeeze=False)[0], sections, strict=True
        ):
            _draw_panel(axes, section, labels, series)
            axes.set_xlim(*limits)
        if any(series):
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.suptitle("\n".join(setting), fontsize="small")
    figure.supxlabel("numgemm's speed over that of the fastest peer on each case (shaded: a loss)")
    figure.savefig(path, dpi=110)
