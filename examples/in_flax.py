"""Trains a convolutional spiking network on handwritten digits in Flax NNX."""

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits

from jax_ops.nnx import LI, LIF


def network(rngs: nnx.Rngs) -> nnx.Sequential:
    first = nnx.Conv(1, 16, (3, 3), rngs=rngs), LIF(), lambda x: nnx.avg_pool(x, (2, 2), (2, 2))
    second = nnx.Conv(16, 32, (3, 3), rngs=rngs), LIF(), lambda x: jax.lax.collapse(x, 2)
    return nnx.Sequential(*first, *second, nnx.Linear(512, 10, rngs=rngs), LI())


def loss(model: nnx.Sequential, spikes: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(spikes).mean(0), labels).mean()


@nnx.jit
def update(model: nnx.Sequential, optimizer: nnx.Optimizer, *batch: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss)(model, *batch))


if __name__ == "__main__":
    (pixels, labels), rngs = load_digits(return_X_y=True), nnx.Rngs(0)
    spikes = 1.0 * (rngs.uniform((8, len(labels), 8, 8, 1)) < pixels.reshape(1, -1, 8, 8, 1) / 16)
    optimizer = nnx.Optimizer(model := network(rngs), optax.adamw(3e-3), wrt=nnx.Param)
    for batch in rngs.randint((150, 32), 0, 1500):
        update(model, optimizer, spikes[:, batch], labels[batch])
    right = model(spikes[:, 1500:]).mean(0).argmax(-1) == labels[1500:]
    print(f"accuracy on held-out digits: {right.mean():.1%}")
