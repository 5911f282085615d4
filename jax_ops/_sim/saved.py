"""Brings a state of the first release up to date."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sim.initial import with_history
from jax_ops._sim.model.circuit import Circuit
from jax_ops._sim.model.state import Layout, State, empty_sums
from jax_ops._sim.resolution import Resolution


def migrated(
    network: Circuit, resolution: Resolution, state: State, needed: Layout
) -> tuple[State, Layout]:
    """The first release held integer variables as floats, which they stay. It also rounded some
    delays down, so a ring may need more slots. Spikes that it had sent count as arrived."""
    if (
        resolution.histories
        and not state.history
        and set(state.weights) >= set(resolution.histories)
    ):
        state = with_history(network, resolution, state)
    pending, remainder = jax.tree.map(lambda x: x, (state.pending, state.remainder))
    for (name, synapse), slots in resolution.rings:
        if 0 < len(ring := pending.get(name, {}).get(synapse, ())) < slots:
            ahead = state.step + jnp.arange(len(ring), dtype=np.int32)
            empty = jnp.zeros((slots, *ring.shape[1:]), ring.dtype)
            pending[name][synapse] = empty.at[ahead % slots].set(ring[ahead % len(ring)])
            remainder[name][synapse] = empty_sums(empty, len(remainder[name][synapse]) > 0)
        elif len(ring) > slots:  # For delays that now pass at the source.
            place = (
                jax.tree_util.GetAttrKey("pending"),
                *map(jax.tree_util.DictKey, (name, synapse)),
            )
            needed = needed | {place: (network.dtype, (len(ring), *needed[place][1][1:]))}
    variables = {path for path in needed if path[0].name == "variables"}
    needed = needed | {path: (network.dtype, needed[path][1]) for path in variables}
    return state._changed(pending=pending, remainder=remainder), needed
