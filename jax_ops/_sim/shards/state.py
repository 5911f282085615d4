"""A state whose edges are spread over devices."""

from dataclasses import KW_ONLY, fields
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jax_ops._sim.model.node import static
from jax_ops._sim.model.state import State
from jax_ops._sim.shards.ranges import Ranges
from jax_ops._sim.shards.records import in_order

# Each is a dict by projection.
ON_EDGES = "weights", "edges", "lazy"


class SplitState(State):
    """Its leaves have each device's entries. Attributes, and pickles, have them in order."""

    _: KW_ONLY
    positions: Any = None
    entries: tuple[tuple[str, int], ...] = static(default=())
    ranges: Any = static(default=None)

    def __getattribute__(self, name: str) -> Any:
        own = super().__getattribute__(name)
        if name not in ON_EDGES:
            return own
        entries = dict(self.entries)
        return {
            key: _joined(x, self.positions[key], entries[key], self.ranges)
            for key, x in own.items()
        }

    def _as_stored(self) -> State:
        return object.__new__(State)._changed(**{x.name: vars(self)[x.name] for x in fields(State)})

    def _whole(self) -> State:
        return self._as_stored()._changed(**{name: getattr(self, name) for name in ON_EDGES})

    def replace(self, **changes: Any) -> Any:
        return self._whole().replace(**changes)

    def __reduce__(self) -> Any:
        return object.__new__, (State,), self._whole().__getstate__()


@partial(jax.jit, static_argnums=(2, 3))
def _joined(tree: Any, positions: jax.Array, count: int, ranges: Ranges) -> Any:
    def join(tree: Any, positions: jax.Array) -> Any:
        return jax.tree.map(lambda x: in_order(x, positions, count, ranges), tree)

    return ranges.on_each(join, P(ranges.axis), P())(tree, positions)


@partial(jax.jit, static_argnums=2)
def split(tree: Any, positions: jax.Array, ranges: Ranges) -> Any:
    """From values for all entries of a projection to those of each device."""

    def pick(tree: Any, positions: jax.Array) -> Any:
        def own(x: jax.Array) -> jax.Array:
            return jax.numpy.pad(x, (0, 1))[positions]

        return jax.tree.map(own, tree)

    return ranges.on_each(pick, (P(), P(ranges.axis)), P(ranges.axis))(tree, positions)
