"""The gradients of the Flax and Equinox examples, beside the same models written on `jo.scan`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, Trial
from benchmarks.scans import check_samples, in_turn, samples


def _neurons(xs: jax.Array, tau: float, W: jax.Array | None = None, fires: bool = True) -> Any:
    def step(state: Any, x: jax.Array) -> Any:
        v = float(np.exp(-1 / tau)) * state[0] + (x if W is None else x + state[1] @ W)
        if not fires:
            return (v, None), v
        fired = jo.spike(v - 1)
        return (v * (1 - fired), None if W is None else fired), fired

    rest = jnp.zeros_like(xs[0])
    return jo.scan(step, (rest, None if W is None else rest), xs)[1]


def _trial(weights: Any, in_layers: Any, by_hand: Any, shape: tuple[int, ...]) -> Trial:
    def contender(route: str, scores: Any) -> Contender:
        gradient = jax.grad(lambda weights, spikes: jnp.mean(scores(weights, spikes) ** 2))
        return Contender(OURS, route, partial(in_turn, gradient, inputs))

    keys = jax.random.split(jax.random.key(1), 8)
    inputs = [(weights, 1.0 * jax.random.bernoulli(key, 0.3, shape)) for key in keys]
    contenders = [contender("layers", in_layers), contender("by hand", by_hand)]
    expected = samples(contenders[1].prepare()())
    return Trial(len(inputs), contenders, partial(check_samples, expected))


def _in_flax(_: int) -> Trial:
    from flax import nnx

    from examples import in_flax

    def by_hand(weights: Any, x: jax.Array) -> jax.Array:
        def convolved(x: jax.Array, own: Any) -> jax.Array:
            y = lax.conv_general_dilated(
                lax.collapse(x, 0, 2), own["kernel"], (1, 1), "SAME", dimension_numbers=axes
            )
            return _neurons(y.reshape(*x.shape[:-1], -1) + own["bias"], 10)

        own, axes = nnx.to_pure_dict(weights)["layers"], ("NHWC", "HWIO", "NHWC")
        x = convolved(nnx.avg_pool(convolved(x, own[0]), (2, 2), (2, 2)), own[3])
        return _neurons(lax.collapse(x, 2) @ own[6]["kernel"] + own[6]["bias"], 10, fires=False)

    graph, weights = nnx.split(in_flax.network(nnx.Rngs(0)))
    return _trial(weights, lambda own, x: nnx.merge(graph, own)(x), by_hand, (32, 128, 8, 8, 1))


def _in_equinox(_: int) -> Trial:
    from examples import in_equinox

    def by_hand(model: Any, x: jax.Array) -> jax.Array:
        into, hidden, out, _ = model
        x = _neurons(x @ into.weight.T + into.bias, 5, hidden.weight)
        return _neurons(x @ out.weight.T + out.bias, 5, fires=False).mean(0)

    model = in_equinox.network(jax.random.key(0), 256)
    return _trial(model, in_equinox.scores, by_hand, (100, 64, 64))


CASES = [
    Case("layers: convolutional, in Flax", ("cpu", "gpu"), _in_flax),
    Case("layers: recurrent, in Equinox", ("cpu", "gpu"), _in_equinox),
]
