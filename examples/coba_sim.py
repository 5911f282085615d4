"""The COBA network (Vogels and Abbott 2005) in `jax_ops.sim`, with a raster and a rate plot."""

import argparse
from pathlib import Path

import jax
import numpy as np

import jax_ops as jo
from jax_ops import sim


def coba(key: jax.Array, n: int = 4000) -> tuple[sim.Network, sim.State]:
    cells = sim.Population(
        "cells",
        n,
        sim.LIF(tau=20, rest=-60, threshold=-50, reset=-60, refractory=5),
        {"ge": sim.Conductance(tau=5, reversal=0), "gi": sim.Conductance(tau=10, reversal=-80)},
        method="euler",
    )
    E, I = cells[: n * 4 // 5], cells[n * 4 // 5 :]  # noqa: E741
    keys = jax.random.split(key, 5)
    excitation = jo.connect.fixed_probability(keys[0], (E.size, n), 80 / n, weights=0.6)
    inhibition = jo.connect.fixed_probability(keys[1], (I.size, n), 80 / n, weights=6.7)
    network = sim.Network(
        [cells],
        [sim.Projection(E, cells, excitation, "ge"), sim.Projection(I, cells, inhibition, "gi")],
        [sim.Constant(cells, 20)],
        dt=0.1,
    )
    start = {
        "v": jax.random.uniform(keys[2], (n,), minval=-60, maxval=-50),
        "ge": 4 + 1.5 * jax.random.normal(keys[3], (n,)),
        "gi": 20 + 12 * jax.random.normal(keys[4], (n,)),
    }
    return network, network.init(values={"cells": start})


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--duration", type=float, default=1000, help="model time, in ms")
    parser.add_argument("--plot", type=Path, default=Path("coba_sim.png"))
    args = parser.parse_args()
    if not 1 <= args.duration <= 1e5:
        parser.error("--duration must be from 1 to 100,000 ms")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")

    network, state = coba(jax.random.key(0))
    (cells,) = network.populations
    record = sim.Counts(cells), sim.Spikes(cells[:400])
    state, (counts, spikes) = network.simulate(state, network.steps(args.duration), record)
    print(f"mean rate: {np.mean(counts) / args.duration * 1000:.1f} Hz")

    figure = Figure(figsize=(10, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    sim.plot_raster(spikes, network.dt, ax=top).set(xlabel="", title="COBA network")
    sim.plot_rate(spikes, network.dt, ax=bottom)
    figure.savefig(args.plot, dpi=150)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
