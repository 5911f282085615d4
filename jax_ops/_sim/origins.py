"""Plastic weights live in the state, so other ones in a network would have no effect."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import is_traced
from jax_ops._jax import SymbolicZero
from jax_ops._require import require
from jax_ops._sim.model.circuit import Circuit
from jax_ops._sim.model.projection import Projection
from jax_ops._sim.model.state import State


def starting_weights(projection: Projection, dtype: np.dtype) -> jax.Array:
    return jnp.broadcast_to(projection.W.data.astype(dtype), projection.W.nnz)


def origin_of(weights: jax.Array) -> jax.Array:
    """A hash that is never 0."""
    return hash_of(weights, lax.iota(np.uint32, len(weights)), jnp.ones(len(weights), bool)) | 1


def hash_of(weights: jax.Array, positions: jax.Array, counts: jax.Array) -> jax.Array:
    """A sum over the entries that count, which no order of summing can change."""
    words = weights.dtype.itemsize // 4
    bits = lax.bitcast_convert_type(lax.stop_gradient(weights), np.uint32).reshape(
        len(weights), words
    )
    places = positions.astype(np.uint32)[:, None] * words + np.arange(words, dtype=np.uint32)[None]
    mixed = (bits + places * np.uint32(0x9E3779B9)) * np.uint32(0x85EBCA6B)
    return ((mixed ^ mixed >> 15) * np.uint32(0xC2B2AE35)).sum(
        dtype=np.uint32, where=counts[:, None]
    )


def if_own(name: str, is_own: Any, step: jax.Array) -> jax.Array:
    message = (
        f"the weights of {name} are plastic, and this state started from others than its W "
        "has. Take a state from this network's init, or go on with "
        f"W.with_data(state.weights[{name!r}])"
    )
    return require(is_own, message, step)


@partial(jax.jit, inline=True)
def _compared(start: jax.Array, weights: jax.Array, origin: jax.Array) -> tuple[jax.Array, ...]:
    own = origin_of(start)
    return own, (origin == own) | (origin == 0) | jnp.all(start == weights)


def with_own_weights(network: Circuit, state: State, known: dict[str, int]) -> State:
    """Raises unless the state started from this network's. `known` keeps their hashes."""
    step, weights, origins = state.step, dict(state.weights), dict(state.origins)
    for projection in filter(lambda projection: projection.plasticity, network.projections):
        name = projection.name
        if not is_traced(origins[name]) and int(origins[name]) == known.get(name):
            continue
        start = starting_weights(projection, network.dtype)
        origins[name], is_own = _compared(start, weights[name], origins[name])
        step = if_own(name, is_own, step)
        if is_traced(start):
            weights[name] = _descended(name, weights[name], start)
        elif not is_traced(origins[name]):
            known[name] = int(origins[name])
    return state._changed(step=step, weights=weights, origins=origins)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _descended(name: str, weights: jax.Array, start: jax.Array) -> jax.Array:
    return weights


@partial(_descended.defjvp, symbolic_zeros=True)
def _descended_jvp(name: str, primals: Any, tangents: Any) -> Any:
    if isinstance(tangents[0], SymbolicZero) and not isinstance(tangents[1], SymbolicZero):
        raise TypeError(
            f"the weights of {name} are plastic, so its W acts through the state alone. Call init "
            "inside the function that is differentiated, or differentiate in state.weights"
        )
    return _descended(name, *primals), tangents[0]
