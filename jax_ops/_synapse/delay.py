"""Delivery with a delay for each synapse.

The primitive's operands are `ring, spikes, step, data, delays` and the leaves of two structures:
the matrix's, and that of the delays if it has yet to be compared. An entry without a valid delay
adds NaN after the least one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import (
    is_traced,
    is_within,
    nan_unless,
    sum_dtype,
)
from jax_ops._bridge import call_in_place, unfused
from jax_ops._jax import is_undefined_primal
from jax_ops._primitive import Op
from jax_ops._require import require
from jax_ops._rules import Axes, stacked
from jax_ops._sharding.batch import Batch
from jax_ops._sparse import product
from jax_ops._sparse.index import Index, Structure
from jax_ops._sparse.matrix import CSC, CSR, structure_message
from jax_ops._sparse.multiply import CheckedSpikes, scalar_if_shared
from jax_ops._sparse.packed import PackedSpikes, kernel_spikes, unpacked
from jax_ops._sparse.product import outer
from jax_ops._synapse.ring import as_step, slot_of, stacked_step


class Timing(NamedTuple):
    """The delays that are valid, in steps."""

    least: int
    most: int
    # Where delays are f32 in ms: their products with this, rounded, are steps. Otherwise 0.
    steps_per_ms: float = 0.0

    def in_steps(self, delays: Any) -> Any:
        return (delays * np.float32(self.steps_per_ms)).round() if self.steps_per_ms else delays


def deliver(
    ring: jax.Array,
    step: ArrayLike,
    s: ArrayLike | PackedSpikes,
    W: CSR,
    delays: jax.Array,
    given: CSR | CSC | None,
    timing: Timing,
) -> jax.Array:
    """`given` is the matrix that the delays came from, if any."""
    stored, spikes = W._operator(on_right=False), CheckedSpikes.of("s", s, W.shape[0])
    if ring.shape != (expected := (*spikes.batch, ring.shape[-2], W.shape[1])):
        raise ValueError(f"ring must have shape {expected} for these spikes, got {ring.shape}")
    dtype, step = spikes.result_dtype(stored.dtype, ring), as_step(step, ring)
    is_matched = W._shares_structure("delays", given) if given else True
    if not jnp.issubdtype(dtype, jnp.floating):  # No NaN can show these.
        step = require(is_matched, structure_message("delays"), step)
        if is_traced(delays):
            holds = is_within(delays, timing.least, timing.most).all()
            step = require(holds, f"delays must be from 0 to {timing.most}", step)
    # Comparing traced structures would read every entry, so kernels compare those that they visit.
    of_delays = (
        given._operator(on_right=False).structure if given and is_traced(is_matched) else None
    )
    structures = stored.structure, of_delays and replace(of_delays, index=Index())
    operands = ring, spikes.operand(dtype), step, stored.data, delays
    return deliver_as(*operands, structures, dtype=dtype, timing=timing)


@partial(jax.jit, static_argnames=["dtype", "timing"], inline=True)
def deliver_as(
    ring: jax.Array,
    spikes: jax.Array,
    step: jax.Array,
    data: jax.Array,
    delays: jax.Array,
    structures: tuple[Structure, Structure | None],
    *,
    dtype: np.dtype,
    timing: Timing,
) -> jax.Array:
    leaves, tree = jax.tree.flatten(structures)
    others, params = (
        (spikes, step, scalar_if_shared(data), delays, *leaves),
        {"tree": tree, "timing": timing},
    )
    if dtype.itemsize > (summed_in := sum_dtype(dtype)).itemsize:  # 64-bit integers
        return ring + _deliver(jnp.zeros(ring.shape, summed_in), *others, **params).astype(dtype)
    return _deliver(ring.astype(summed_in), *others, **params).astype(dtype)


def _native(
    platform: str,
    ring: jax.Array,
    spikes: jax.Array,
    step: jax.Array,
    data: jax.Array,
    delays: jax.Array,
    *leaves: jax.Array,
    tree: Any,
    timing: Timing,
) -> jax.Array:
    structure, of_delays = tree.unflatten(leaves)
    sources, index = structure.shape[0], structure.index
    if 0 in (ring.size, sources, len(structure.indices)):
        return ring
    matrix = structure.indices, structure.indptr, None
    if index.deterministic and platform == "cuda" and ring.dtype != np.int32:
        matrix = index.view_indices, index.view_indptr, index.view_positions
    inputs = [data, kernel_spikes(platform, spikes, sources), *unfused(platform, step), delays]
    return call_in_place(
        "deliver_delayed",
        [*inputs, *matrix, *((of_delays.indices, of_delays.indptr) if of_delays else ())],
        ring,
        [jax.ShapeDtypeStruct((1,), np.int32)],  # See `_ordering`.
        sources=sources,
        slots=ring.shape[-2],
        least=timing.least,
        most=timing.most,
        compares=bool(of_delays),
        steps_per_ms=int(np.float32(timing.steps_per_ms).view(np.uint32)),
    )


def _spread(
    structures: tuple[Structure, Structure | None], delays: jax.Array, slots: int, timing: Timing
) -> tuple[Structure, jax.Array]:
    """The same entries with a column for each delay of each target, and which are valid."""
    structure, of_delays = structures
    (sources, targets), columns, steps = structure.shape, structure.indices, timing.in_steps(delays)
    is_valid = is_within(steps, timing.least, timing.most)
    if of_delays:
        is_valid &= jnp.all(of_delays.indptr == structure.indptr) & (of_delays.indices == columns)
    steps = jnp.where(is_valid, steps.astype(np.int32), timing.least)
    columns = jnp.where((columns >= 0) & (columns < targets), steps * targets + columns, -1)
    index = Index(deterministic=structure.index.deterministic)
    return Structure(columns, structure.indptr, (sources, slots * targets), index), is_valid


def _weights(data: jax.Array, is_valid: jax.Array, dtype: np.dtype) -> jax.Array:
    """Of the spread matrix."""
    if dtype == np.int32:
        return data
    return scalar_if_shared(nan_unless(is_valid, data.astype(dtype)))


def spread_entries(
    structures: tuple[Structure, Structure | None],
    data: jax.Array,
    delays: jax.Array,
    slots: int,
    timing: Timing,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The float weights, the columns and the `indptr` of the spread matrix."""
    spread, is_valid = _spread(structures, delays, slots, timing)
    return data * nan_unless(is_valid, jnp.ones((), data.dtype)), spread.indices, spread.indptr


def _turned(ring: jax.Array, by: jax.Array) -> jax.Array:
    """With the slot `by`, which may be as low as `-slots`, in first place."""
    slots = ring.shape[-2]
    order = jnp.arange(slots, dtype=by.dtype)[:, None] + (by % slots - slots)
    return jnp.take_along_axis(ring, order % slots, axis=-2)


def _reference(
    ring: jax.Array,
    spikes: jax.Array,
    step: jax.Array,
    data: jax.Array,
    delays: jax.Array,
    *leaves: jax.Array,
    tree: Any,
    timing: Timing,
) -> jax.Array:
    spread, is_valid = _spread(tree.unflatten(leaves), delays, ring.shape[-2], timing)
    weights = _weights(data, is_valid, ring.dtype)
    sums = product.reference(weights, spread, spikes, scatter=True, dtype=ring.dtype)
    return ring + _turned(sums.reshape(ring.shape), -slot_of(step, ring))


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], _: Any, **params: Any) -> Any:
    (ring, spikes, step, data, *rest), (d_ring, d_spikes, _, d_data) = operands, tangents[:4]
    for left, right in (d_spikes, data), (spikes, d_data):
        if left is not None and right is not None:
            d_ring = jnp.zeros_like(ring) if d_ring is None else d_ring
            d_ring = _deliver(d_ring, left, step, right, *rest, **params)
    return d_ring


def _ahead(spread: Structure, ring: jax.Array, step: jax.Array) -> tuple[Structure, jax.Array]:
    """The ring from the current slot on, as a vector for that matrix. Of a ring with more places
    than there are entries, only theirs are read, and each gets a column of its own."""
    (sources, places), entries, now = spread.shape, len(spread.indices), slot_of(step, ring)
    if places <= entries or not entries:
        return spread, _turned(ring, now).reshape(*ring.shape[:-2], places)
    is_entry, first = spread.indices >= 0, (now[..., 0] * ring.shape[-1]).astype(np.int32)
    columns = lax.expand_dims(spread.indices.astype(np.int32), range(ring.ndim - 2))
    flat, turned = ring.reshape(*ring.shape[:-2], places), columns + (first - places)
    reached = jnp.take_along_axis(flat, turned, axis=-1, mode="clip")
    own = jnp.where(is_entry, jnp.arange(entries, dtype=np.int32), -1)
    return replace(spread, indices=own, shape=(sources, entries)), reached


# Seen from the current slot, delivery is a product with the spread matrix.
def _transpose(
    cotangent: jax.Array,
    ring: Any,
    spikes: Any,
    step: jax.Array,
    data: Any,
    delays: jax.Array,
    *leaves: jax.Array,
    tree: Any,
    timing: Timing,
) -> list[jax.Array | None]:
    spread, is_valid = _spread(tree.unflatten(leaves), delays, cotangent.shape[-2], timing)
    (spread, ahead), dtype = _ahead(spread, cotangent, step), cotangent.dtype
    gathered = partial(product.product, scatter=False, dtype=dtype, is_dense=True)
    d_spikes = d_data = None
    if is_undefined_primal(spikes):
        d_spikes = gathered(_weights(data, is_valid, dtype), spread, ahead)
    elif is_undefined_primal(data):
        if data.aval.ndim == 0:
            reached = gathered(_weights(jnp.ones((), dtype), is_valid, dtype), spread, ahead)
            d_data = jnp.sum(reached * unpacked(spikes, spread.shape[0]).astype(dtype))
        else:
            d_data = outer(spread, spikes, ahead, events_are_rows=True, dtype=dtype)
            d_data = nan_unless(is_valid, d_data)
        d_data = d_data.astype(data.aval.dtype)
    d_ring = cotangent if is_undefined_primal(ring) else None
    return [d_ring, d_spikes, None, d_data, None, *[None] * len(leaves)]


def _batch(
    operands: Sequence[jax.Array], axes: Axes, **params: Any
) -> tuple[jax.Array, int] | None:
    if any(axis is not None for axis in axes[3:]):
        return None
    ring, spikes, _ = stacked(operands[:3], axes[:3])
    step = stacked_step(operands[2], axes[2], ring)
    return _deliver(ring, spikes, step, *operands[3:], **params), 0


_deliver = Op(
    "deliver_delayed",
    abstract=lambda ring, *_, **params: ring,
    native=_native,
    reference=_reference,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    split=lambda ring, _, step, *rest, **params: Batch.of(
        ring.ndim - 2, [0, 0, 0 if step.ndim else None]
    ),
)
