"""Maps where a prepared sparse matrix beats a dense one, over density, activity and batch."""

import argparse
import csv
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from benchmarks import products, training
from benchmarks.__main__ import describe_machine
from benchmarks.harness import Case, Trial, measure
from benchmarks.matrices import Spec

WORKS = "s @ W", "s @ W and both gradients"
BATCHES = 1, 16, 128
DENSITIES = 0.003, 0.01, 0.03, 0.1, 0.3
ACTIVITIES = 0.01, 0.05, 0.2, 1.0
AXES = WORKS, BATCHES, DENSITIES, ACTIVITIES


def _trial(work: str, batch: int, spec: Spec, active: float, steps: int, unroll: int) -> Trial:
    if work == WORKS[0]:
        trial = products.trial(spec, True, active, steps, batch, unroll)
    else:
        trial = training.trial(spec, active, steps, batch, unroll)
    wanted = [c for c in trial.contenders if c.route == "prepared" or c.library == "dense"]
    return replace(trial, contenders=wanted)


def sweep(size: int, steps: int) -> np.ndarray:
    """Microseconds a step over `AXES`: sparse, and then dense."""
    times = np.zeros((*map(len, AXES), 2))
    # Density changes slowest, since each has its own matrix.
    for d, w, b, a in np.ndindex(len(DENSITIES), len(WORKS), len(BATCHES), len(ACTIVITIES)):
        spec = Spec(size, max(round(size * DENSITIES[d]), 1))
        build = partial(_trial, WORKS[w], BATCHES[b], spec, ACTIVITIES[a], steps)
        times[w, b, d, a] = [t.median_us for t in measure(Case("", (), build), None, 3, 1, 1)]
    return times


def plot(speedups: np.ndarray, title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels = figure.subplots(len(WORKS), len(BATCHES), sharex=True, sharey=True)
    for (w, b), axes in np.ndenumerate(panels):
        axes.imshow(speedups[w, b], cmap="RdBu", norm=LogNorm(1 / 30, 30), aspect="auto")
        for (d, a), speedup in np.ndenumerate(speedups[w, b]):
            text = f"{speedup:.0f}" if speedup >= 10 else f"{speedup:.2g}"
            colour = "black" if 1 / 8 < speedup < 8 else "white"
            axes.text(a, d, text, ha="center", va="center", color=colour)
        axes.set_title(f"{WORKS[w]}, batch {BATCHES[b]}", fontsize=10)
        axes.set_xticks(range(len(ACTIVITIES)), [f"{100 * x:g}%" for x in ACTIVITIES])
        axes.set_yticks(range(len(DENSITIES)), [f"{100 * x:g}%" for x in DENSITIES])
    figure.supxlabel("Neurons active")
    figure.supylabel("Density of the matrix")
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crossover", description=__doc__)
    on_cpu = jax.default_backend() == "cpu"
    parser.add_argument("--neurons", type=int, default=2048 if on_cpu else 4096)
    parser.add_argument("--steps", type=int, default=8 if on_cpu else 200, help="in a timed run")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    args = parser.parse_args()
    if not (1000 <= args.neurons <= 10_000 and args.steps >= 1):
        parser.error("--neurons must be from 1,000 to 10,000, and --steps at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    times, stem = sweep(args.neurons, args.steps), args.out / f"crossover_{jax.default_backend()}"
    with stem.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["work", "batch", "density", "activity", "sparse_us", "dense_us"])
        points = zip(itertools.product(*AXES), times.reshape(-1, 2), strict=True)
        writer.writerows([*point, *pair] for point, pair in points)
    title = f"Dense time over sparse time, {args.neurons:,} neurons ({describe_machine()})"
    plot(times[..., 1] / times[..., 0], title, stem.with_suffix(".png"))
    print(f"wrote {stem}.csv and {stem}.png")


if __name__ == "__main__":
    main()
