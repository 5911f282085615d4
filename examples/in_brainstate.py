"""A recurrent spiking network written in brainstate, whose synapses are a jax-ops matrix.

brainstate keeps the state, runs the loop and takes the gradients. The network learns to give each
neuron its own firing rate. It needs Python 3.12 and `pip install brainstate`.
"""

from collections.abc import Callable
from typing import Any

import brainstate
import jax
import jax.numpy as jnp

import jax_ops as jo

NEURONS, STEPS, UPDATES, LEARNING_RATE = 200, 100, 60, 0.1


class Synapses(brainstate.nn.Module):
    """Stands where `brainstate.nn.EventFixedProb` would. Only the weights are a parameter."""

    def __init__(self, W: jo.CSR) -> None:
        super().__init__()
        self.structure = W.with_data(1.0)
        self.weights = brainstate.ParamState(W.data)

    def update(self, spikes: jax.Array) -> jax.Array:
        return spikes @ self.structure.with_data(self.weights.value)


class Network(brainstate.nn.Module):
    def __init__(self, synapses: Callable[[jax.Array], jax.Array]) -> None:
        super().__init__()
        self.synapses = synapses
        self.v = brainstate.HiddenState(jnp.zeros(NEURONS))

    def update(self, current: jax.Array) -> jax.Array:
        spikes = jo.spike(self.v.value - 1)
        self.v.value = 0.9 * self.v.value - spikes + current + self.synapses(spikes)
        return spikes

    def rates(self, currents: jax.Array) -> jax.Array:
        self.v.value = jnp.zeros(NEURONS)
        return brainstate.transform.for_loop(self.update, currents).mean(axis=0)


def build() -> tuple[jo.CSR, jax.Array]:
    """The matrix, and each step's input."""
    keys, weights = jax.random.split(jax.random.key(0)), jax.nn.initializers.normal(0.01)
    W = jo.connect.fixed_probability(keys[0], (NEURONS, NEURONS), 0.1, weights).prepare()
    return W, jax.random.uniform(keys[1], (STEPS, NEURONS), maxval=0.5)


def main() -> None:
    W, currents = build()
    network, wanted = Network(Synapses(W)), jnp.linspace(0.05, 0.3, NEURONS)
    parameters: Any = network.states(brainstate.ParamState)

    def loss() -> jax.Array:
        return jnp.sum((network.rates(currents) - wanted) ** 2)

    @brainstate.transform.jit
    def train() -> Any:
        gradients, value = brainstate.transform.grad(loss, parameters, return_value=True)()
        for path, parameter in parameters.items():
            parameter.value -= LEARNING_RATE * gradients[path]
        return value

    losses = [float(train()) for _ in range(UPDATES)]
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {UPDATES} updates")


if __name__ == "__main__":
    main()
