"""The batch axes of an op, and what splitting them over a mesh means."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

# From operands to a list of results.
Function = Callable[..., list[jax.Array]]
# For each batch axis, the dimension at which an array has it.
Places = tuple[int | None, ...]
# For each batch axis, the mesh axes that it is split over.
MeshAxes = tuple[tuple[Any, ...], ...]


def _added(total: Callable[..., Any], results: list[jax.Array], *_: jax.Array) -> list[jax.Array]:
    return total(results)


@dataclass(frozen=True)
class Batch:
    """The axes along which an op's vectors are independent. Results that lack one are summed."""

    operands: tuple[Places, ...]
    results: tuple[Places, ...]
    # From a sum over devices, one device's results, and its operands, to the results of all.
    combine: Function = _added
    # Where the axes start in each operand and in the results, if another can be put before them.
    starts: tuple[tuple[int | None, ...], int] | None = None

    @classmethod
    def of(
        cls,
        rank: int,
        operands: Sequence[int | None],
        results: Sequence[int | None] = (0,),
        combine: Function = _added,
    ) -> "Batch":
        """`rank` adjacent axes, given where they start in each array. Later operands have none."""

        def places(starts: Sequence[int | None]) -> tuple[Places, ...]:
            return tuple((None,) * rank if i is None else (*range(i, i + rank),) for i in starts)

        starts = None if results[0] is None else (tuple(operands), results[0])
        return cls(places(operands), places(results), combine, starts)

    @property
    def rank(self) -> int:
        return len(self.results[0])

    def _found(self, operands: Sequence[Any], results: Sequence[Any], axis: int) -> Iterator[Any]:
        """Each array that has this batch axis, with its dimension."""
        pairs = (
            *zip(operands, self.operands, strict=False),
            *zip(results, self.results, strict=False),
        )
        return ((x, places[axis]) for x, places in pairs if places[axis] is not None)

    def mesh_axes(
        self, operands: Sequence[Any], results: Sequence[Any], split_over: Callable[..., Any]
    ) -> MeshAxes:
        """Each batch axis is split as in the first array that splits it, over axes still free."""
        mesh_axes: list[tuple[Any, ...]] = []
        for axis in range(self.rank):
            taken = {name for names in mesh_axes for name in names}
            found = (
                split_over(x, dimension) for x, dimension in self._found(operands, results, axis)
            )
            mesh_axes.append(
                next((names for names in found if names and taken.isdisjoint(names)), ())
            )
        return tuple(mesh_axes)

    def specs(self, mesh_axes: MeshAxes, operands: int) -> tuple[tuple[P, ...], list[P]]:
        def spec(places: Places) -> P:
            split = {
                i: names
                for i, names in zip(places, mesh_axes, strict=True)
                if i is not None and names
            }
            return P(*map(split.get, range(max(split, default=-1) + 1)))

        shared = [P()] * (operands - len(self.operands))
        return (*map(spec, self.operands), *shared), [*map(spec, self.results)]

    def on_shard(
        self, function: Function, mesh_axes: MeshAxes, *operands: jax.Array
    ) -> list[jax.Array]:
        def summed(places: Places) -> tuple[Any, ...]:
            pairs = zip(places, mesh_axes, strict=True)
            return tuple(name for place, names in pairs if place is None for name in names)

        results, axes = function(*operands), list(map(summed, self.results))
        if axes[0]:
            return self.combine(partial(lax.psum, axis_name=axes[0]), results, *operands)
        return [lax.psum(x, names) if names else x for x, names in zip_longest(results, axes)]


def mesh_of(avals: Sequence[Any]) -> AbstractMesh | None:
    """The mesh of these types, if `jit` may spread them over several of its devices."""
    for mesh in (aval.sharding.mesh for aval in avals):
        if any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items()):
            return mesh
    return None
