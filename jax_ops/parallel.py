"""Splits a network by target neurons over a mesh axis, for use under `jax.shard_map`.

Each device holds its own neurons and the synapses that reach them, so a step exchanges only spikes.
"""

from jax_ops._parallel.matrix import ShardedCSR
from jax_ops._parallel.partition import Partition

__all__ = ["Partition", "ShardedCSR"]
