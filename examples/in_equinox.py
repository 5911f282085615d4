"""Trains a recurrent spiking network on handwritten digits in Equinox."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits

from jax_ops.equinox import LI, LIF, Recurrent


def network(key: jax.Array, size: int = 128) -> tuple:
    a, b, c = jax.random.split(key, 3)
    hidden = Recurrent(LIF(tau=5), jax.random.normal(b, (size, size)) / size)
    return eqx.nn.Linear(64, size, key=a), hidden, eqx.nn.Linear(size, 10, key=c), LI(tau=5)


def scores(model: tuple, spikes: jax.Array) -> jax.Array:
    (into, hidden, out, readout), (steps, batch, _) = model, spikes.shape
    x = hidden(jax.vmap(into)(spikes.reshape(steps * batch, -1)).reshape(steps, batch, -1))
    return readout(jax.vmap(out)(x.reshape(steps * batch, -1)).reshape(steps, batch, -1)).mean(0)


@eqx.filter_jit
def update(model: tuple, state: tuple, spikes: jax.Array, labels: jax.Array) -> tuple:
    entropy = optax.softmax_cross_entropy_with_integer_labels
    gradient = eqx.filter_grad(lambda own: entropy(scores(own, spikes), labels).mean())(model)
    changes, state = optax.adam(3e-3).update(gradient, state)
    return eqx.apply_updates(model, changes), state


if __name__ == "__main__":
    pixels, labels = load_digits(return_X_y=True)
    a, b, c = jax.random.split(jax.random.key(0), 3)
    spikes = 1.0 * (jax.random.uniform(a, (16, *pixels.shape)) < pixels[None] / 16)
    state = optax.adam(3e-3).init(model := network(b))
    for batch in jax.random.randint(c, (300, 32), 0, 1500):
        model, state = update(model, state, spikes[:, batch], labels[batch])
    right = scores(model, spikes[:, 1500:]).argmax(-1) == labels[1500:]
    print(f"accuracy on held-out digits: {right.mean():.1%}")
