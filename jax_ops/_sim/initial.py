"""The state at step 0."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import MAX_AXIS, as_array, is_concrete, is_float
from jax_ops._program.random import random_words
from jax_ops._require import narrowed, require
from jax_ops._sim.edges import first_values, lazily_stored, loaded, stored
from jax_ops._sim.ends import End
from jax_ops._sim.lower import lower_populations
from jax_ops._sim.model import wide
from jax_ops._sim.model.circuit import Circuit, scheme_in
from jax_ops._sim.model.node import as_parameter, check_sizes
from jax_ops._sim.model.noise import normal
from jax_ops._sim.model.projection import Projection, bare_rule
from jax_ops._sim.model.rules import Rule
from jax_ops._sim.model.scheme import edge_name
from jax_ops._sim.model.state import State
from jax_ops._sim.origins import origin_of, starting_weights
from jax_ops._sim.resolution import Resolution
from jax_ops._sparse.dense import as_entries
from jax_ops._sparse.matrix import CSR


@partial(jax.jit, static_argnums=1)
def initial_state(network: Circuit, resolution: Resolution, seed: jax.Array) -> State:
    variables, pending, origins = {}, {}, {}
    for each in lower_populations(network, resolution):
        values = each.dynamics.initial()
        # Noise starts as it goes on, with the numbers of step -1.
        for name, stream in zip(each.dynamics.noise_variables, each.draw_streams, strict=False):
            words = random_words(
                seed, each.stream + stream, jnp.asarray(wide.from_int(-1)), each.size
            )
            values[name] = normal(words, network.dtype)
        variables[each.name] = {k: jnp.broadcast_to(x, each.size) for k, x in values.items()}
        pending[each.name] = dict[str, jax.Array]()
    for (name, synapse), slots in resolution.rings:
        pending[name][synapse] = jnp.zeros((slots, network._named(name).size), network.dtype)
    state = State(jnp.zeros((), np.int32), seed, variables, {}, pending, dt=network.dt)
    for projection in network.projections:
        if rule := projection.plasticity:
            scheme, dtype = scheme_in(network, projection, rule), network.dtype
            rule, start = (
                bare_rule(projection, rule)._spoiled(dtype),
                starting_weights(projection, dtype),
            )
            weights = rule._admitted(
                start, projection.W.dtype if is_float(projection.W.data) else dtype
            )
            state = lazily_stored(
                state, projection.name, rule, scheme, first_values(rule, scheme, weights), 0
            )
            origins[projection.name] = origin_of(start)
    return with_history(network, resolution, state._changed(origins=origins))


def with_history(network: Circuit, resolution: Resolution, state: State) -> State:
    """As if its variables had always been what they are, with no spikes."""
    history = {}
    for projection in network.projections:
        if (rule := projection.plasticity) and (slots := resolution.histories.get(projection.name)):
            end = End(rule, projection.name, "pre", scheme_in(network, projection, rule))
            source = network.population_of(projection.source)
            shown = end.at_rest(state.variables[source.name], source.size)
            history[projection.name] = {k: jnp.tile(x, (slots, 1)) for k, x in shown.items()}
    return state._changed(history=history)


def with_edge_values(
    network: Circuit, state: State, projection: Projection, rule: Rule, given: Mapping[str, Any]
) -> State:
    scheme, W = scheme_in(network, projection, rule), projection.W
    keys, values = (
        {edge_name(x): x for x in scheme.on_edges[1:]},
        loaded(state, projection.name, scheme),
    )
    for name, value in given.items():
        if name not in keys:
            raise ValueError(
                f"values[{projection.name!r}] can set {sorted(keys)}, got {name!r}. Weights come "
                "from W, and the variables of neurons go by their populations"
            )
        if not isinstance(value := as_entries(name, value, W), CSR):
            W._check_bare(name, value := as_array(name, value))
        value = as_parameter(name, W.with_data(value).data.squeeze(), may_be_infinite=True)
        values[keys[name]] = jnp.broadcast_to(jnp.asarray(value, network.dtype), W.nnz)
    return stored(state, projection.name, scheme, values)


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
    # A copy, since the state may be donated. This way compiles nothing.
    return jnp.broadcast_to(jax.device_put(jnp.asarray(value, dtype), may_alias=False), size)
