"""Draws the timings."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import OURS, Timing

COLOURS = {
    OURS: "tab:blue",
    "brainevent": "tab:orange",
    "jax.sparse": "tab:green",
    "dense": "gray",
    "SpikeInterface": "tab:brown",
    "Brian2": "tab:purple",
    "GeNN": "tab:olive",
    "NEST": "tab:pink",
    "lax.scan": "tab:gray",
    "SpikingJelly": "tab:red",
}


def bars(results: list[list[Timing]], title: str, path: Path) -> None:
    heights = [len(timings) + 1 for timings in results]
    figure = Figure(figsize=(8, 0.8 + sum(0.6 + 0.2 * h for h in heights)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for axes, timings in zip(panels, results, strict=True):
        labels = [f"{t.library} {t.route}" for t in timings]
        medians = [t.median_us for t in timings]
        drawn = axes.barh(labels, medians, color=[COLOURS[t.library] for t in timings], log=True)
        axes.bar_label(drawn, fmt="{:,.1f}", padding=3)
        axes.set(title=timings[0].case, xlim=(1, max(medians) * 20))
        axes.invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, dpi=120)


def sweeps(timings: list[Timing], title: str, path: Path) -> None:
    curves: dict[str | None, dict[str, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for t in timings:
        curves[t.sweep][f"{t.library} {t.route}"].append(t)
    lines = -(-len(curves) // 2)
    figure = Figure(figsize=(10, 0.5 + 3 * lines), layout="constrained")
    for i, (sweep, contenders) in enumerate(curves.items()):
        axes = figure.add_subplot(lines, min(len(curves), 2), i + 1, title=sweep, xlabel="rows")
        for label, points in contenders.items():
            axes.loglog([t.rows for t in points], [t.median_us for t in points], "o-", label=label)
        axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=120)
