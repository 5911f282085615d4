"""The state at step 0."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import MAX_AXIS, as_array, is_concrete, is_float, nan_unless
from jax_ops._program.random import random_words
from jax_ops._require import narrowed, require
from jax_ops._sim.lower import lower
from jax_ops._sim.model import wide
from jax_ops._sim.model.circuit import Circuit
from jax_ops._sim.model.node import as_parameter, check_sizes
from jax_ops._sim.model.noise import normal
from jax_ops._sim.model.state import State
from jax_ops._sim.origins import origin_of, starting_weights
from jax_ops._sim.resolution import Resolution


@partial(jax.jit, static_argnums=1)
def initial_state(network: Circuit, resolution: Resolution, seed: jax.Array) -> State:
    variables, pending, weights, origins = {}, {}, {}, {}
    for each in lower(network, resolution).populations:
        values = each.dynamics.initial()
        # Noise starts as it goes on, with the numbers of step -1.
        for name, stream in zip(each.dynamics.noise_variables, each.draw_streams, strict=False):
            words = random_words(
                seed, each.stream + stream, jnp.asarray(wide.from_int(-1)), each.size
            )
            values[name] = normal(words, network.dtype)
        variables[each.name] = {k: jnp.broadcast_to(x, each.size) for k, x in values.items()}
        pending[each.name] = dict[str, jax.Array]()
    for (name, synapse), slots in resolution.slots:
        pending[name][synapse] = jnp.zeros((slots, network._named(name).size), network.dtype)
    for projection in network.projections:
        if rule := projection.plasticity:
            start = starting_weights(projection, network.dtype)
            # Rounding to the weights' type may have put one just outside.
            bounds = rule._bounds(network.dtype)
            rounded = bounds.astype(
                projection.W.dtype if is_float(projection.W.data) else network.dtype
            ).astype(network.dtype)
            is_valid = (start >= jnp.minimum(bounds, rounded)[0]) & (
                start <= jnp.maximum(bounds, rounded)[1]
            )
            weights[projection.name] = nan_unless(is_valid, start)
            origins[projection.name] = origin_of(start)
    state = State(jnp.zeros((), np.int32), seed, variables, weights, pending, dt=network.dt)
    return state._changed(origins=origins)


def as_variable(name: str, value: Any, dtype: np.dtype, size: int) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.integer):
        value = as_array(name, value)
        message = f"{name} must be whole numbers, since its model starts and keeps it as an integer"
        if is_float(value):
            value = np.asarray(value) if is_concrete(value) else value
            value = require(
                (value.round() == value) & (abs(value) <= MAX_AXIS), message, value
            ).astype(dtype)
        value = narrowed(name, value, dtype)
    else:
        value = as_parameter(name, value, may_be_infinite=True)
    check_sizes(name, value, size)
    return jnp.broadcast_to(jnp.array(value, dtype), size)
