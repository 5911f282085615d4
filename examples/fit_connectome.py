"""Fits the weights and time constants of a connectome to its responses, through `Network.run`.

FILE is as for connectome.py. Unless it has negative weights, a random third of its neurons inhibit.

A hidden network has this wiring, with each weight and time constant off by a random factor. Both
networks get the same random currents, and the loss compares their smoothed spike trains. The fit is
judged on currents that it has not seen.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jax_ops as jo
from jax_ops import sim

if TYPE_CHECKING or __package__:
    from examples import connectome
else:
    import connectome

# A step is 1 ms. A neuron's current is drawn anew for each of several periods.
PERIODS, PERIOD = 5, 40
TAU, SYNAPSE_TAU, SMOOTHING_TAU = 20.0, 5.0, 20.0
# The sizes of a neuron's weights sum to this, in units of its threshold.
COUPLING = 6.0
TRIALS, LEARNING_RATE = 8, 0.05
MOST_NEURONS = 200_000


class Factors(NamedTuple):
    """Their logarithms, so that no weight changes its sign."""

    weights: jax.Array
    taus: jax.Array


def as_synapses(W: jo.CSR, key: jax.Array) -> jo.CSR:
    data = COUPLING * W.data * connectome.input_gains(W)[W.indices]
    if not (data < 0).any():
        signs = jnp.where(jax.random.bernoulli(key, 1 / 3, W.shape[:1]), -1, 1)
        data *= jnp.repeat(signs, jnp.diff(W.indptr))
    return W.with_data(data).prepare()


def stimuli(key: jax.Array, neurons: int) -> jax.Array:
    return jax.random.uniform(key, (TRIALS, PERIODS, neurons), maxval=2.5)


@partial(jax.vmap, in_axes=(None, None, 0))
def responses(W: jo.CSR, factors: Factors, currents: jax.Array) -> jax.Array:
    """Each neuron's rate in Hz, at each step of a trial."""
    neuron = sim.LIF(tau=TAU * jnp.exp(factors.taus), rest=0, threshold=1, reset=0, refractory=2)
    cells = sim.Population("cells", W.shape[0], neuron, {"input": sim.Current(tau=SYNAPSE_TAU)})
    own = sim.Projection(cells, cells, W.with_data(W.data * jnp.exp(factors.weights)))
    network = sim.Network([cells], [own], [sim.Timed(cells, currents, hold=PERIOD)], dt=1.0)
    spikes = network.run(network.init(), PERIODS * PERIOD, sim.Spikes(cells, dtype=float))[1]

    def smooth(state: tuple[jax.Array, jax.Array], fired: jax.Array) -> Any:
        trace = state[0] + (1000 * fired - state[0]) / SMOOTHING_TAU
        rate = state[1] + (trace - state[1]) / SMOOTHING_TAU
        return (trace, rate), rate

    return jo.scan(smooth, (jnp.zeros(W.shape[0]),) * 2, spikes)[1]


def loss(factors: Factors, hidden: Factors, W: jo.CSR, currents: jax.Array) -> jax.Array:
    return jnp.mean((responses(W, factors, currents) - responses(W, hidden, currents)) ** 2)


def fit(
    W: jo.CSR, first: Factors, hidden: Factors, updates: int, key: jax.Array
) -> tuple[Factors, np.ndarray]:
    """The factors that were found, and the loss at each update."""
    optimizer = optax.adam(optax.linear_schedule(LEARNING_RATE, 0, updates))

    @jax.jit
    def update(factors: Factors, state: Any, hidden: Factors, W: jo.CSR, key: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(factors, hidden, W, stimuli(key, W.shape[0]))
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(factors, changes), state, value

    factors, state, losses = first, optimizer.init(first), []
    for k in (progress := tqdm(range(updates), desc="fitting", unit="update")):
        factors, state, value = update(factors, state, hidden, W, jax.random.fold_in(key, k))
        losses.append(float(value))
        progress.set_postfix_str(f"error {losses[-1] ** 0.5:.2f} Hz")
    return factors, np.array(losses)


def plot(
    losses: np.ndarray, rates: dict[str, np.ndarray], hidden: Factors, found: Factors, path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 7), layout="constrained")
    (curve, example), (taus, weights) = figure.subplots(2, 2)
    curve.plot(np.sqrt(losses))
    curve.set(xlabel="update", title="Error of the rates (Hz)")
    misses = ((rates["before"] - rates["hidden"])[0] ** 2).mean(axis=0)
    typical = np.argsort(misses)[len(misses) // 2]
    for (name, rate), style in zip(rates.items(), ["k", "C1:", "C0--"], strict=True):
        example.plot(rate[0, :, typical], style, label=name)
    example.set(xlabel="ms", title=f"Rate of neuron {typical} on new currents (Hz)")
    example.legend()
    taus.plot(TAU * np.exp(hidden.taus), TAU * np.exp(found.taus), ".", markersize=2)
    taus.set(xlabel="hidden", ylabel="found", title="Time constants (ms)")
    weights.hexbin(hidden.weights, found.weights, bins="log", cmap="Blues")
    weights.set(xlabel="hidden", ylabel="found", title="Logarithms of the weights' factors")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--updates", type=int, default=200, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args, W = connectome.parse(parser, "fit_connectome.png")
    if not 1 <= args.updates <= 1_000_000:
        parser.error("--updates must be from 1 to 1,000,000")
    if not 0 <= args.seed < 2**31:
        parser.error("--seed must be from 0 to 2,147,483,647")
    neurons = W.shape[0]
    if not 2 <= neurons <= MOST_NEURONS or W.nnz < 2:
        parser.error(f"{args.file} needs 2 to {MOST_NEURONS:,} neurons, and 2 connections or more")

    keys = jax.random.split(jax.random.key(args.seed), 5)
    W = as_synapses(W, keys[0])
    hidden = Factors(
        0.5 * jax.random.normal(keys[1], (W.nnz,)), 0.3 * jax.random.normal(keys[2], (neurons,))
    )
    first = jax.tree.map(jnp.zeros_like, hidden)
    found, losses = fit(W, first, hidden, args.updates, keys[3])

    respond, unseen = jax.jit(responses), stimuli(keys[4], neurons)
    networks = {"hidden": hidden, "before": first, "after": found}
    rates = {name: np.asarray(respond(W, each, unseen)) for name, each in networks.items()}
    before, after = (np.mean((rates[k] - rates["hidden"]) ** 2) ** 0.5 for k in ("before", "after"))
    weights, taus = (np.corrcoef(*pair)[0, 1] for pair in zip(hidden, found, strict=True))
    print(f"{neurons:,} neurons, {W.nnz:,} connections, mean rate {rates['hidden'].mean():.1f} Hz")
    print(f"error on new currents: {before:.2f} Hz before, {after:.2f} Hz after")
    print(f"correlation with the hidden factors: weights {weights:.2f}, time constants {taus:.2f}")
    plot(losses, rates, hidden, found, args.plot)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
