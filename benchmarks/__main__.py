"""Times jax-ops beside the peers that are installed, on JAX's default device."""

import argparse
import csv
import os
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import jax

from benchmarks import (
    bits,
    brains,
    circuits,
    connectivity,
    encoding,
    engine,
    gradients,
    hodgkin_huxley,
    layers,
    linear,
    networks,
    plots,
    products,
    rules,
    scans,
    startup,
    templates,
    training,
    trees,
)
from benchmarks.harness import Timing, measure

# A new op adds its cases here.
KINDS = (
    networks,
    engine,
    hodgkin_huxley,
    rules,
    brains,
    circuits,
    connectivity,
    products,
    training,
    trees,
    scans,
    gradients,
    encoding,
    layers,
    linear,
    bits,
    templates,
)
CASES = [case for kind in KINDS for case in kind.CASES]


def describe_machine() -> str:
    device = jax.devices()[0]
    hardware = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    return f"{hardware}, jax {version('jax')}"


def write_csv(timings: list[Timing], path: Path) -> None:
    rows = [asdict(timing) | {"machine": describe_machine()} for timing in timings]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def run(args: argparse.Namespace) -> Iterator[list[Timing]]:
    if any(text in startup.NAME for text in args.match):
        print(startup.NAME)
        yield startup.measure(args.libraries)
    for case in CASES:
        if (
            any(text in case.name for text in args.match)
            and jax.default_backend() in case.platforms
        ):
            print(case.name, flush=True)
            yield measure(case, args.libraries, args.rounds, args.unroll, args.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "-k",
        "--match",
        nargs="+",
        default=[""],
        help="run the cases whose name contains one of these",
    )
    parser.add_argument(
        "--libraries", nargs="+", choices=list(plots.COLOURS), help="(default: all)"
    )
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each contender")
    parser.add_argument("--seconds", type=float, default=5, help="after which a contender stops")
    parser.add_argument("--unroll", type=int, default=1, help="steps of each scan to unroll")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    args = parser.parse_args()
    if min(args.rounds, args.unroll) < 1 or not args.seconds > 0:
        parser.error("--rounds, --seconds and --unroll must be positive")
    args.out.mkdir(parents=True, exist_ok=True)

    results = []
    for timings in filter(None, run(args)):
        results.append(timings)
        for t in timings:
            spread = f"({t.fastest_us:,.1f} to {t.slowest_us:,.1f})"
            spread += f"  {t.gigabytes_per_second:,.0f} GB/s" if t.gigabytes_per_second else ""
            print(f"  {t.library:<15}{t.route:<23}{t.median_us:>13,.1f} us  {spread}", flush=True)
    if not results:
        parser.error(f"nothing matches on this {jax.default_backend()}")
    stem = args.out / jax.default_backend()
    write_csv([timing for timings in results for timing in timings], stem.with_suffix(".csv"))
    title = f"Microseconds a step, lower is better ({describe_machine()})"
    plots.bars(results, title, stem.with_suffix(".png"))
    print(f"wrote {stem}.csv and {stem}.png, for {describe_machine()}")
    if swept := [timing for timings in results for timing in timings if timing.sweep]:
        plots.sweeps(swept, title, Path(f"{stem}_sweeps.png"))
        print(f"wrote {stem}_sweeps.png")


if __name__ == "__main__":
    main()
