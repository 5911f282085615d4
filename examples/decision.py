"""Slow NMDA reverberation makes a decision, and holds it (Wang 2002).

Two groups of excitatory cells each get a stimulus for a second. They compete through inhibition,
and the winner goes on firing. Units are nS and pA.

All cells of a group have the same weights onto a target. So each group's NMDA gating is summed
once, and a cell has three NMDA edges in place of 1,600.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_ops as jo
from jax_ops import sim

# The excitatory cells that prefer A, that prefer B, and the rest.
GROUPS, INHIBITORY = np.array([240, 240, 1120]), 400
# In ms.
ONSET, OFFSET, END, DELAY = 500, 1500, 2500, 0.5


class Gating(sim.NMDA):
    """Gives its target the sum of `w * s`, as it is."""

    def drive(self, total: Any, post: Any) -> sim.Drive:
        return sim.Drive(current=total)


class Pool(sim.Neuron):
    def initial(self) -> dict[str, Any]:
        return {"gating": 0.0}

    def update(self, state: Any, drive: sim.Drive, clock: sim.Clock) -> tuple[Any, Any]:
        return {"gating": drive.current}, False


class Pooled(sim.Rule):
    """From a pool's gating to a conductance that magnesium blocks."""

    def on_step(self, edge: Any, pre: Any, post: Any) -> Any:
        return edge.w * pre.gating

    def drive(self, total: Any, post: Any) -> sim.Drive:
        return sim.Drive(conductance=total / (1 + jax.numpy.exp(-0.062 * post.v) / 3.57))


def cells(name: str, size: int, leak: float, tau: float, refractory: float) -> sim.Population:
    neuron = sim.LIF(
        tau=tau, rest=-70, threshold=-50, reset=-55, refractory=refractory, resistance=1 / leak
    )
    synapses = {
        "ampa": sim.Conductance(tau=2, reversal=0),
        "gaba": sim.Conductance(tau=5, reversal=-70),
    }
    return sim.Population(name, size, neuron, synapses)


def deciding(coherence: float) -> sim.Network:
    """`coherence` is the evidence for A, from -1 to 1."""
    E, I = cells("E", int(GROUPS.sum()), 25, 20, 2), cells("I", INHIBITORY, 20, 10, 1)  # noqa: E741
    pools, group = sim.Population("pools", 3, Pool()), np.repeat(np.arange(3), GROUPS)
    strong, share = 1.7, GROUPS[0] / E.size
    weak = 1 - share * (strong - 1) / (1 - share)
    onto_E = np.array([[strong, weak, 1], [weak, strong, 1], [weak, weak, 1]])[:, group]
    members = jo.CSR.from_edges(np.arange(E.size), group, np.ones(E.size), shape=(E.size, 3))
    projections = [sim.Projection(E, pools, members, delay=DELAY - 0.1, plasticity=Gating())]
    inputs: list[Any] = []
    for target, onto, ampa, nmda, gaba, outer in (
        (E, onto_E, 0.05, 0.165, 1.3, 2.1),
        (I, np.ones((3, I.size)), 0.04, 0.13, 1.0, 1.62),
    ):
        projections += [
            sim.Projection(E, target, ampa * onto[group], "ampa", delay=DELAY),
            sim.Projection(I, target, np.full((I.size, target.size), gaba), "gaba", delay=DELAY),
            sim.Projection(pools, target, nmda * onto, plasticity=Pooled()),
        ]
        inputs.append(sim.Poisson(target, 2400, outer, "ampa"))

    chosen = E[: 2 * GROUPS[0]]
    rates = 40 * (1 + coherence * (1 - 2 * group[: chosen.size]))
    stimulus = sim.PoissonSource(
        "stimulus", chosen.size, rates[None], hold=10 * (OFFSET - ONSET), start=10 * ONSET
    )
    projections.append(sim.Projection(stimulus, chosen, 2.1 * np.eye(chosen.size), "ampa"))
    return sim.Network([E, I, pools, stimulus], projections, inputs, dt=0.1)


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coherence", type=float, default=0.512, help="for A, from -1 to 1")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("decision.png"))
    args = parser.parse_args()
    if not -1 <= args.coherence <= 1:
        parser.error("--coherence must be from -1 to 1")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")

    network = deciding(args.coherence)
    state = network.init(jax.random.key(args.seed), {name: {"v": -55.0} for name in "EI"})
    probe = sim.Spikes(network.populations[0][: 2 * GROUPS[0]])
    _, spikes = network.simulate(state, network.steps(END), probe, labelled=True)

    figure = Figure(figsize=(10, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    for name, own in ("A", spikes[:, : GROUPS[0]]), ("B", spikes[:, GROUPS[0] :]):
        rate = len(sim.spike_times(own.between(END - 500, END))[0]) / GROUPS[0] / 0.5
        print(f"{name}: {rate:.1f} Hz in the last 500 ms")
        sim.plot_raster(own, ax=top, markersize=1.5)
        sim.plot_rate(own, window=50, ax=bottom, label=name)
    top.set(xlabel="", ylim=(0, 2 * GROUPS[0]), title=f"Coherence {args.coherence:.0%}")
    bottom.axvspan(ONSET, OFFSET, color="gray", alpha=0.15, label="stimulus")
    bottom.legend()
    figure.savefig(args.plot, dpi=150)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
