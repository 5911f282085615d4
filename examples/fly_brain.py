"""The whole fly brain of Shiu et al. (2024): stimulates and silences neurons, and plots the rates.

TABLE is FlyWire's connectivity, as Parquet or CSV: the sources' ids, the targets' ids, and a column
with the signed number of contacts. Without it, a random graph of that size stands in. Units are ms
and mV.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from jax_ops import sim

NEURONS, MEAN_OUTDEGREE = 138_639, 109
DT, REST, THRESHOLD, TAU, TAU_SYNAPSE = 0.1, -52.0, -45.0, 20.0, 5.0
CONTACT, DELAY, REFRACTORY, KICK = 0.275, 1.8, 2.2, 68.75


class FlyNeuron(sim.Neuron):
    """`TAU dv/dt = REST - v + g`, where `g` decays. A spike clears both, and input is then lost."""

    refractory: Any = REFRACTORY

    def initial(self) -> dict[str, Any]:
        return {"v": REST, "g": 0.0, "wait": 0.0}

    def update(self, state: Any, drive: sim.Drive, clock: sim.Clock) -> tuple[dict[str, Any], Any]:
        is_deaf = state["wait"] > 0
        v = state["v"] + jnp.where(is_deaf, 0, drive.of("stimulus").jump)
        g = state["g"] + jnp.where(is_deaf, 0, drive.of("contacts").jump)
        v += (REST - v + g * clock.held(1 / TAU_SYNAPSE, 1 / TAU)) * (clock.span(1 / TAU) / TAU)
        fired = v > THRESHOLD
        # Even without a refractory period, the reset undoes what arrived with the spike.
        pause = jnp.maximum(clock.steps_within(self.refractory), 1)
        return {
            "v": jnp.where(fired, REST, v),
            "g": jnp.where(fired, 0, g * clock.decay(1 / TAU_SYNAPSE)),
            "wait": jnp.where(fired, pause, state["wait"] - is_deaf),
        }, fired


def brain(
    contacts: jo.CSR,
    stimulated: Sequence[int],
    silenced: Sequence[int] = (),
    dtype: Any = np.float32,
) -> sim.Network:
    """With no input yet. Stimulated neurons have no refractory period."""
    refractory = np.full(contacts.shape[0], REFRACTORY)
    refractory[stimulated] = 0
    synapses = {"contacts": sim.Delta(), "stimulus": sim.Delta()}
    cells = sim.Population("cells", len(refractory), FlyNeuron(refractory=refractory), synapses)
    # In the model, a spike is added at the end of the step in which its delay ends.
    W = contacts.with_data(CONTACT * contacts.data.astype(dtype))
    projection = sim.Projection(cells, cells, W, "contacts", delay=DELAY + DT)
    silences = [sim.Silence(cells[list(silenced)])] if len(silenced) else []
    return sim.Network([cells], [projection], silences, dt=DT, dtype=dtype)


def mean_rates(
    network: sim.Network, stimulus: sim.Poisson, trials: int, duration: float
) -> np.ndarray:
    """Of each neuron, in Hz. All trials run side by side."""

    def trial(network: sim.Network, key: jax.Array) -> jax.Array:
        record = sim.Counts(network.populations[0])
        return network.run(network.init(key), network.steps(duration), record)[1]

    network = network.replace(inputs=[*network.inputs, stimulus])
    counts = jax.jit(jax.vmap(trial, (None, 0)))(
        network, jax.random.split(jax.random.key(0), trials)
    )
    return np.asarray(counts).mean(0) * 1000 / duration


def random_edges(neurons: int) -> jo.Edges:
    """With the fly's heavy tails, and each neuron either exciting or inhibiting."""
    rng = np.random.default_rng(0)
    degrees = np.clip(rng.lognormal(np.log(MEAN_OUTDEGREE) - 0.5, 1, neurons), 1, 10_000).astype(
        int
    )
    pre = np.repeat(np.arange(neurons), degrees)
    signs = np.where(rng.random(neurons) < 0.6, 1, -2)[pre]
    contacts = signs * np.ceil(rng.lognormal(0.3, 1.2, len(pre)))
    return jo.Edges(pre, rng.integers(0, neurons, len(pre)), contacts=contacts)


def plot(rates: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    ax, most = figure.subplots(), np.max(list(rates.values()), axis=0)
    order = np.argsort(-rates["intact"], kind="stable")
    order = order[most[order] > 0]
    for name, each in rates.items():
        ax.plot(np.arange(1, len(order) + 1), each[order], ".", ms=3, label=name)
    ax.set(xscale="log", xlabel="neurons that fired, by their intact rate", ylabel="rate (Hz)")
    ax.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", metavar="TABLE")
    parser.add_argument("--pre", help="the sources' column (default: the first)")
    parser.add_argument("--post", help="the targets' column (default: the second)")
    parser.add_argument(
        "--contacts", default="Excitatory x Connectivity", help="(default: %(default)s)"
    )
    about = "(default: the 20 that excite most)"
    parser.add_argument("--stimulate", nargs="+", metavar="ID", help=about)
    parser.add_argument(
        "--silence", nargs="+", metavar="ID", default=[], help="in a second experiment"
    )
    parser.add_argument("--rate", type=float, default=150, help="of the stimulus, in Hz")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--duration", type=float, default=1000, help="of a trial, in ms")
    parser.add_argument("--neurons", type=int, default=NEURONS, help="of the random graph")
    parser.add_argument("--plot", type=Path, default=Path("fly_brain.png"))
    args = parser.parse_args()
    for name, least, most in (
        ("rate", 0, 10**4),
        ("trials", 1, 1000),
        ("duration", 1, 10**6),
        ("neurons", 20, 10**6),
    ):
        if not least <= vars(args)[name] <= most:
            parser.error(f"--{name} must be from {least} to {most:,}")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    try:
        if args.table:
            edges = jo.io.read_edges(args.table, args.pre, args.post)
        else:
            print("No table was given, so this is a random graph, and says nothing about flies.")
            edges = random_edges(args.neurons)
        contacts = edges.matrix(args.contacts if args.table else "contacts")
        as_id = str if edges.ids.dtype.kind == "U" else int
        stimulated, silenced = (
            np.unique(edges.index([as_id(x) for x in ids])).tolist()
            for ids in (args.stimulate or [], args.silence)
        )
        output = np.asarray(contacts @ np.ones(len(edges.ids), bool))
        stimulated = stimulated or np.argsort(-output, kind="stable")[:20].tolist()
        networks = {"intact": brain(contacts, stimulated)}
        if silenced:
            networks["silenced"] = brain(contacts, stimulated, silenced)
    except (OSError, ValueError, TypeError) as error:
        parser.error(str(error))

    print(f"{len(edges.ids):,} neurons and {len(edges):,} edges on {jax.devices()[0].device_kind}")
    stimulus = sim.Poisson(
        networks["intact"].populations[0][stimulated], args.rate, KICK, "stimulus"
    )
    rates = {}
    for name, network in networks.items():
        start = time.perf_counter()
        rates[name] = mean_rates(network, stimulus, args.trials, args.duration)
        seconds, others = time.perf_counter() - start, rates[name].copy()
        others[stimulated] = 0
        print(f"{name}: {np.count_nonzero(others):,} other neurons fired ({seconds:.1f} s)")
        for k in np.argsort(-others, kind="stable")[: min(5, np.count_nonzero(others))]:
            print(f"  {edges.ids[k]}: {others[k]:.1f} Hz")
    plot(rates, args.plot)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
