"""Reads the sparse products, deliveries and arrivals of a cycle as transfers through rings."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import MAX_AXIS
from jax_ops._jax import Literal, source_line
from jax_ops._scan.scalar import NotElementwise
from jax_ops._scan.transfers import Ring, Transfer
from jax_ops._sparse.index import Structure
from jax_ops._sparse.structure import coordinates, if_sound, is_sound
from jax_ops._synapse.delay import spread_entries

TRANSFERS = _PRODUCT, _DELIVERY, _ARRIVAL = "csr_product", "deliver_delayed", "take_arrivals"
# What a transfer can do itself to its operands.
ABSORBED = "slice", "split", "zeros_beside"

# From a variable to its value, or to its values in all steps.
Reader = Callable[[Any], Any]


def _structure(equation: Any, read: Reader) -> Any:
    """For a delivery, also that of its delays."""
    tree = equation.params["tree"]
    return tree.unflatten(list(map(read, equation.invars[-tree.num_leaves :])))


def _step_of(equation: Any) -> Any:
    return equation.invars[2 if equation.primitive.name == _DELIVERY else 1]


def is_transfer(equation: Any, fixed: set[Any]) -> bool:
    name, given = equation.primitive.name, equation.invars
    if name not in TRANSFERS or equation.outvars[0].aval.dtype not in (np.float32, np.float64):
        return False
    if name == _ARRIVAL:
        return not _step_of(equation).aval.ndim and bool(given[0].aval.size)
    structure = _structure(equation, lambda x: x.aval)
    if name == _PRODUCT:
        shared, is_plain = [given[0], *given[-equation.params["tree"].num_leaves :]], True
    else:
        shared, is_plain, structure = given[3:], not _step_of(equation).aval.ndim, structure[0]
    return (
        is_plain
        and all(isinstance(x, Literal) or x in fixed for x in shared)
        and given[1].aval.dtype != np.uint32
        and 0 not in (*structure.shape, equation.outvars[0].aval.size)
        and 0 < structure.indices.size <= MAX_AXIS
        # A GPU's atomic sums have no fixed order.
        and not structure.index.deterministic
    )


def ring_variables(equations: Sequence[Any]) -> set[Any]:
    own = (x for x in equations if x.primitive.name in (_DELIVERY, _ARRIVAL))
    return {x for equation in own for x in (equation.invars[0], equation.outvars[0])}


def _is_next_tap(taps: list[Any], later: Any) -> bool:
    """Whether a delivery follows those, and differs only in its weights and its delays."""
    earlier = taps[-1]
    return (
        earlier.primitive.name == later.primitive.name == _DELIVERY
        and earlier.params == later.params
        and (len(taps) + 1) * _structure(later, lambda x: x.aval)[0].indices.size <= MAX_AXIS
        and all(
            a is b
            for a, b in zip(
                [*earlier.outvars, *earlier.invars[1:3], *earlier.invars[5:]],
                [*later.invars[:3], *later.invars[5:]],
                strict=True,
            )
        )
    )


def _refused(equation: Any) -> NotElementwise:
    return NotElementwise(equation.primitive.name + source_line(equation))


class Rings:
    """Raises `NotElementwise` unless each ring is a carry that only its transfers touch.

    Args:
        equations: The transfers of a part.
        carries: Those of its carries that are rings.
        makers: The equation of each variable of the step.
        read: What anything else reads.
    """

    def __init__(
        self, equations: Sequence[Any], carries: Sequence[Any], makers: Any, read: set[Any]
    ) -> None:
        self.carries, self.transfers = carries, list[Transfer]()
        self.rings = [Ring(*x.outvars[0].aval.shape[-2:]) for x in carries]
        # The variables of the transfers' operands and results, and the ring of each result.
        self.operands, self.results, self.origins = list[Any](), list[Any](), list[int]()
        # For each transfer, its equations, and where its operand starts in that variable.
        self._parts = list[tuple[list[Any], int]]()
        current = [x.outvars[0] for x in carries]
        for equation in equations:
            name, given = equation.primitive.name, equation.invars
            if name == _PRODUCT:
                sums = given[2 : -equation.params["tree"].num_leaves]
                if any(x not in makers or makers[x].primitive.name != "zeros_beside" for x in sums):
                    raise _refused(equation)
                self.rings.append(Ring(2, equation.outvars[0].aval.shape[-1], True))
                ring = len(self.rings) - 1
            elif given[0] not in current or not read.isdisjoint([given[0], equation.outvars[0]]):
                raise _refused(equation)
            else:
                current[ring := current.index(given[0])] = equation.outvars[0]
            if self._parts and _is_next_tap(self._parts[-1][0], equation):
                self._parts[-1][0].append(equation)
                self.rings[ring] = self.rings[ring]._replace(has_taps=True)
            elif name != _ARRIVAL:
                spikes, start = _unsliced(given[1], makers)
                self._add("deliver", spikes, ring, equation, start)
            if name != _DELIVERY:
                self._add("take", equation.outvars[-1], ring, equation, 0)
        types = {x.outvars[0].aval.dtype for x in equations}
        if current != [x.invars[0] for x in carries] or len(types) > 1 or not self.results:
            raise _refused(equations[0])
        (self.real,) = types
        for k in range(len(carries)):
            own = [
                x
                for (taps, _), each in zip(self._parts, self.transfers, strict=True)
                for x in taps
                if each.ring == k
            ]
            deliveries = [x for x in own if x.primitive.name == _DELIVERY]
            if len({id(_step_of(x)) for x in own}) == 1 and all(
                x.params["timing"].least for x in deliveries
            ):
                self.rings[k] = self.rings[k]._replace(spares_current=True)

    def _add(self, kind: str, variable: Any, ring: int, equation: Any, start: int) -> None:
        if isinstance(variable, Literal):
            raise _refused(equation)
        self.transfers.append(Transfer(kind, variable.aval.shape[-1], ring))
        self._parts.append(([equation], start))
        (self.results if kind == "take" else self.operands).append(variable)
        self.origins += [ring] * (kind == "take")

    def arrays(self, read: Reader, steps: int) -> tuple[list[jax.Array], list[jax.Array]]:
        """Those of the transfers, and for each ring 0, or NaN if a matrix is not sound."""
        arrays, spoilers = list[jax.Array](), [jnp.zeros((), self.real) for _ in self.rings]
        for (kind, width, k), (taps, start) in zip(self.transfers, self._parts, strict=True):
            ring = self.rings[k]
            step = jnp.arange(steps) if ring.is_private else read(_step_of(taps[0]))
            arrays.append(jnp.broadcast_to(step % ring.slots, steps).astype(np.int32))
            if kind == "deliver":
                each = (_entries(x, read, ring, self.real) for x in taps)
                weights, places, (indptr, *_) = zip(*each, strict=True)
                spoilers[k] = if_sound(indptr, len(places[0]), spoilers[k])
                margins = start, width + 1 - start - len(indptr)
                indptr = jnp.pad(indptr.astype(np.int32) * len(taps), margins, "edge")
                weights = tuple(jnp.broadcast_to(x, places[0].shape) for x in weights)
                arrays += [jnp.stack(weights, 1).ravel(), jnp.stack(places, 1).ravel(), indptr]
        return arrays, spoilers


def _unsliced(spikes: Any, makers: Any) -> tuple[Any, int]:
    """What they are a range of along the last axis, if anything, and where that starts."""
    maker = None if isinstance(spikes, Literal) else makers.get(spikes)
    if maker is None or maker.primitive.name not in ("slice", "split"):
        return spikes, 0
    whole, params = maker.invars[0], maker.params
    if whole.aval.shape[:-1] != spikes.aval.shape[:-1] or set(params.get("strides") or ()) - {1}:
        return spikes, 0
    if maker.primitive.name == "slice":
        return whole, params["start_indices"][-1]
    return whole, int(sum(params["sizes"][: maker.outvars.index(spikes)]))


def _entries(equation: Any, read: Reader, ring: Ring, real: np.dtype) -> tuple[Any, Any, Any]:
    """The weights, the places and the `indptr`, with the sources as rows."""
    structure = _structure(equation, read)
    if equation.primitive.name == _DELIVERY:
        weights, delays = map(read, equation.invars[3:5])
        return spread_entries(
            structure, weights.astype(real), delays, ring.slots, equation.params["timing"]
        )
    weights, places, indptr = (
        read(equation.invars[0]).astype(real),
        structure.indices,
        structure.indptr,
    )
    if not equation.params["scatter"]:
        places, indptr, positions = _by_column(structure)
        weights = weights.at[positions].get(mode="clip") if weights.ndim else weights
    return weights, jnp.where(places < ring.targets, places, -1), indptr


def _by_column(structure: Structure) -> tuple[Any, Any, Any]:
    """The rows, the `indptr` and the positions of its column-major view."""
    if (index := structure.index).has_view:
        return index.view_indices, index.view_indptr, index.view_positions
    rows, columns = coordinates(structure.indices, structure.indptr, structure.shape)
    columns, positions = lax.sort((columns, jnp.arange(len(rows), dtype=np.int32)))
    indptr = jnp.searchsorted(columns, jnp.arange(structure.shape[1] + 1, dtype=columns.dtype))
    indptr = jnp.where(is_sound(structure.indptr, len(rows)), indptr, -1)
    return rows[positions].astype(np.int32), indptr, positions
