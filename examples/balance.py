"""Inhibitory plasticity balances a network (Vogels et al. 2011).

Inhibition of the excitatory cells starts at zero, so they fire as fast as they can. The rule then
brings them toward its target rate, and to irregular firing.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import jax_ops as jo
from jax_ops import sim

TARGET_HZ = 5.0
# The last part of a run, which is measured and drawn, in ms.
LATE = 500.0


def balancing(key: jax.Array, n: int, learning_rate: float) -> sim.Network:
    """Units are nS and pA. Each cell has 200 inputs."""
    neuron = sim.LIF(tau=20, rest=-60, threshold=-50, reset=-60, refractory=5, resistance=0.1)
    synapses = {
        "ge": sim.Conductance(tau=5, reversal=0),
        "gi": sim.Conductance(tau=10, reversal=-80),
    }
    cells = sim.Population("cells", n, neuron, synapses)
    E, I = cells[: n * 4 // 5], cells[n * 4 // 5 :]  # noqa: E741
    keys = iter(jax.random.split(key, 3))

    def edges(source: sim.Group, size: int, weight: float) -> jo.CSR:
        return jo.connect.fixed_probability(
            next(keys), (source.size, size), 200 / n, weights=weight
        )

    rule = sim.InhibitorySTDP(learning_rate=learning_rate, target_rate=TARGET_HZ, high=300)
    projections = [
        sim.Projection(E, cells, edges(E, n, 0.3), "ge"),
        sim.Projection(I, I, edges(I, I.size, 3.0), "gi"),
        sim.Projection(I, E, edges(I, E.size, 0.0), "gi", plasticity=rule, name="inhibition"),
    ]
    return sim.Network([cells], projections, [sim.Constant(cells, 200)])


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=10_000)
    parser.add_argument("--duration", type=float, default=10_000, help="model time, in ms")
    parser.add_argument("--plot", type=Path, default=Path("balance.png"))
    args = parser.parse_args()
    if not (2 * LATE <= args.duration <= 1e5 and 500 <= args.neurons <= 10**6):
        parser.error("--duration must be from 1,000 to 100,000 ms, and --neurons from 500 to 10^6")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")

    network = balancing(jax.random.key(0), args.neurons, learning_rate=0.03)
    (cells,), steps = network.populations, network.steps(args.duration)
    v = jax.random.uniform(jax.random.key(1), (args.neurons,), minval=-60, maxval=-50)
    record = sim.Spikes(cells[:400]), sim.Weights("inhibition", every=steps // 20)
    state = network.init(values={"cells": {"v": v}})
    _, (spikes, weights) = network.simulate(state, steps, record, labelled=True)
    early, late = spikes.between(0, 50), spikes.between(args.duration - LATE, args.duration)
    first, last = (
        len(sim.spike_times(x)[0]) / 400 / ms * 1000 for x, ms in ((early, 50), (late, LATE))
    )
    print(f"excitatory rate: {first:.1f} Hz at first, {last:.1f} Hz at last, target {TARGET_HZ} Hz")

    figure = Figure(figsize=(10, 7), layout="constrained")
    axes = figure.subplot_mosaic([["early", "late"], ["rate", "weights"]])
    sim.plot_raster(early[:, :100], ax=axes["early"]).set(title="Before learning")
    sim.plot_raster(late[:, :100], ax=axes["late"]).set(title="After")
    sim.plot_rate(spikes, window=50, ax=axes["rate"]).axhline(TARGET_HZ, color="gray", ls="--")
    axes["rate"].set(yscale="log", title="Excitatory cells, and their target")
    low, middle, high = np.percentile(weights.values, [5, 50, 95], axis=1)
    axes["weights"].fill_between(weights.times, low, high, alpha=0.3)
    axes["weights"].plot(weights.times, middle)
    axes["weights"].set(
        xlabel="time (ms)", ylabel="weight (nS)", title="Inhibition: median, 5% to 95%"
    )
    figure.savefig(args.plot, dpi=150)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
