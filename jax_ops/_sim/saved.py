"""Brings a state of the first release up to date."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sim.model.circuit import Slots
from jax_ops._sim.model.state import Layout, State, empty_sums


def migrated(state: State, dtype: np.dtype, rings: Slots, needed: Layout) -> tuple[State, Layout]:
    """The first release held integer variables as floats, which they stay. It also rounded some
    delays down, so a ring may need more slots."""
    pending, remainder = jax.tree.map(lambda x: x, (state.pending, state.remainder))
    for (name, synapse), slots in rings:
        if 0 < len(ring := pending.get(name, {}).get(synapse, ())) < slots:
            ahead = state.step + jnp.arange(len(ring), dtype=np.int32)
            empty = jnp.zeros((slots, *ring.shape[1:]), ring.dtype)
            pending[name][synapse] = empty.at[ahead % slots].set(ring[ahead % len(ring)])
            remainder[name][synapse] = empty_sums(empty, len(remainder[name][synapse]) > 0)
    variables = {path for path in needed if path[0].name == "variables"}
    needed = needed | {path: (dtype, needed[path][1]) for path in variables}
    return state._changed(pending=pending, remainder=remainder), needed
