"""Competitive STDP (Song, Miller and Abbott 2000): plots weights as they split toward their bounds.

One integrate-and-fire neuron gets Poisson spikes through 1,000 plastic excitatory synapses and 200
fixed inhibitory ones. Depression is slightly stronger than potentiation, so a synapse survives only
if it helps to make the neuron fire. Units are ms and mV, and conductances are relative to the leak.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from matplotlib.figure import Figure
from tqdm import trange

import jax_ops as jo

DT = 0.5
REST, THRESHOLD, RESET = -70.0, -54.0, -60.0
TAU_MEMBRANE, TAU_SYNAPSE, TAU_STDP = 20.0, 5.0, 20.0
EXCITATORY_INPUTS, INHIBITORY_INPUTS, INHIBITORY_HZ = 1000, 200, 10.0
MOST_WEIGHT, INHIBITORY_WEIGHT = 0.015, 0.05
DEPRESSION_RATIO = 1.05
STEPS_PER_SECOND = round(1000 / DT)
PLOTTED_SYNAPSES = 60


class State(NamedTuple):
    W: jo.CSR
    v: jax.Array
    ge: jax.Array
    gi: jax.Array
    # What a spike at the other end of a synapse would add to its weight.
    pre_trace: jax.Array
    post_trace: jax.Array


def step(
    change: float, state: State, inputs: tuple[jax.Array, jax.Array]
) -> tuple[State, jax.Array]:
    (W, v, ge, gi, pre_trace, post_trace), (pre, inhibitory_count) = state, inputs
    v = v + DT / TAU_MEMBRANE * ((REST - v) * (1 + gi) - ge * v)
    post = v > THRESHOLD
    ge = jo.accumulate(ge * (1 - DT / TAU_SYNAPSE), pre, W)
    gi = gi * (1 - DT / TAU_SYNAPSE) + INHIBITORY_WEIGHT * inhibitory_count

    W = jo.update_on_pre(W, pre, post_trace, bounds=(0, MOST_WEIGHT))
    W = jo.update_on_post(W, post, pre_trace, bounds=(0, MOST_WEIGHT))
    pre_trace = (pre_trace + change * pre) * (1 - DT / TAU_STDP)
    post_trace = (post_trace - DEPRESSION_RATIO * change * post) * (1 - DT / TAU_STDP)
    return State(W, jnp.where(post, RESET, v), ge, gi, pre_trace, post_trace), post


@jax.jit
def one_second(state: State, key: jax.Array, hz: float, change: float) -> tuple[State, jax.Array]:
    """The state afterwards, and the neuron's number of spikes."""
    for_pre, for_inhibition = jax.random.split(key)
    pre = jax.random.bernoulli(
        for_pre, hz / STEPS_PER_SECOND, (STEPS_PER_SECOND, EXCITATORY_INPUTS)
    )
    mean_count = INHIBITORY_INPUTS * INHIBITORY_HZ / STEPS_PER_SECOND
    counts = jax.random.poisson(for_inhibition, mean_count, (STEPS_PER_SECOND,))
    state, post = lax.scan(partial(step, change), state, (pre, counts))
    return state, post.sum()


def plot(weights: np.ndarray, rates: list[int], path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    courses, spread, firing = figure.subplots(1, 3, width_ratios=[3, 1, 2])
    courses.plot(weights[:, :PLOTTED_SYNAPSES], linewidth=0.7)
    courses.set(xlabel="time (s)", ylabel="weight / its upper bound", ylim=(0, 1))
    courses.set_title(f"{PLOTTED_SYNAPSES} of the synapses")
    spread.hist(weights[-1], bins=20, range=(0, 1), orientation="horizontal")
    spread.set(xlabel="synapses", ylim=(0, 1), title="All, at the end")
    firing.plot(np.arange(1, len(rates) + 1), rates)
    firing.set(xlabel="time (s)", ylabel="rate (Hz)", ylim=0, title="The neuron")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--duration", type=int, default=500, help="model time, in s")
    parser.add_argument("--rate", type=float, default=15, help="of each excitatory input, in Hz")
    parser.add_argument(
        "--learning-rate",
        type=float,
        default=0.01,
        help="the largest change, as a share of the upper bound; the paper's slower one is 0.005",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("stdp.png"))
    args = parser.parse_args()
    for name, low, high in (
        ("duration", 1, 100_000),
        ("rate", 0, 100),
        ("learning-rate", 0, 1),
        ("seed", 0, 2**31 - 1),
    ):
        if not low <= getattr(args, name.replace("-", "_")) <= high:
            parser.error(f"--{name} must be from {low} to {high:,}")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")

    key, for_weights = jax.random.split(jax.random.key(args.seed))
    uniform = jax.nn.initializers.uniform(MOST_WEIGHT)
    W = jo.connect.fixed_probability(for_weights, (EXCITATORY_INPUTS, 1), 1.0, uniform).prepare()
    zero = jnp.zeros(1)
    state = State(W, zero + RESET, zero, zero, jnp.zeros(EXCITATORY_INPUTS), zero)
    history, rates = [np.asarray(W.data)], []
    for second in trange(args.duration, unit="s"):
        change = args.learning_rate * MOST_WEIGHT
        state, spikes = one_second(state, jax.random.fold_in(key, second), args.rate, change)
        history.append(np.asarray(state.W.data))
        rates.append(int(spikes))

    weights = np.stack(history) / MOST_WEIGHT
    for name, w in ("start", weights[0]), ("end", weights[-1]):
        weak, strong = np.mean(w < 0.2), np.mean(w > 0.8)
        print(
            f"at the {name}: {weak:.0%} of weights in the lowest fifth, {strong:.0%} in the highest"
        )
    print(f"rate in the last tenth: {np.mean(rates[len(rates) * 9 // 10 :]):.1f} Hz")
    plot(weights, rates, args.plot)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
