"""Each device records its own neurons and edges, and they join them at the end."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._bits.pack import pack_bits, unpack_bits
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.probes import Probe, Spikes, Weights
from jax_ops._sim.shards.ranges import Ranges, side_by_side

# The rows of a raster that are unpacked at once.
_ROWS = 64


class Columns:
    """For a probe of neurons in a population of this size."""

    def __init__(self, probe: Any, size: int, ranges: Ranges) -> None:
        self._group, self._width, self._ranges = probe.group, ranges.width(size), ranges
        self._count = (
            self._group.size if self._group._chosen else min(self._group.size, self._width)
        )
        self.probe: Probe = replace(probe, group=Group(self._group.population, 0, self._count))

    def _first(self, place: jax.Array) -> jax.Array:
        return jnp.clip(self._group.start - place * self._width, 0, self._width - self._count)

    def own(self, values: jax.Array) -> jax.Array:
        """Of the values of all the device's neurons."""
        place = self._ranges.place()
        if self._group._chosen:
            return values[self._group.ids % self._width]
        return lax.dynamic_slice_in_dim(values, self._first(place), self._count)

    def joined(self, record: jax.Array) -> jax.Array:
        group, gathered = self._group, self._ranges.gathered(record)
        columns = jnp.arange(group.size, dtype=np.int32)
        places, within = jnp.divmod(
            group.ids if group._chosen else group.start + columns, self._width
        )
        chosen = places * self._count + (columns if group._chosen else within - self._first(places))
        if not (isinstance(self.probe, Spikes) and self.probe.dtype is None):
            return side_by_side(gathered)[..., chosen]

        def row(words: jax.Array) -> jax.Array:
            return pack_bits(unpack_bits(words, self._count).ravel()[chosen])

        return lax.map(row, gathered.swapaxes(0, 1), batch_size=min(_ROWS, len(record)) or None)


class Entries:
    """The same for a probe of edges."""

    def __init__(self, probe: Weights, positions: jax.Array, count: int, ranges: Ranges) -> None:
        self.probe, self._where = probe, (positions, count, ranges)

    def own(self, values: jax.Array) -> jax.Array:
        return values

    def joined(self, record: jax.Array) -> jax.Array:
        return in_order(record, *self._where)


def in_order(own: jax.Array, positions: jax.Array, count: int, ranges: Ranges) -> jax.Array:
    """From values for a device's entries to those for all, in the order of `W.data`."""
    values, positions = (side_by_side(ranges.gathered(x)) for x in (own, positions))
    return (
        jnp.zeros((*own.shape[:-1], count), own.dtype).at[..., positions].set(values, mode="drop")
    )
