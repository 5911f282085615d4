"""Delivery with a delay for each synapse.

The primitive's operands are `ring, spikes, step, data, delays` and the leaves of the structure.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ops._arrays import as_integers, check_range, sum_dtype, to_jax
from jax_ops._bridge import call_in_place, unfused
from jax_ops._primitive import Op
from jax_ops._rules import Axes, stacked
from jax_ops._sharding.batch import Batch
from jax_ops._sparse import product
from jax_ops._sparse.index import Index, Structure
from jax_ops._sparse.matrix import CSR
from jax_ops._sparse.multiply import Spikes, scalar_if_shared
from jax_ops._sparse.outer import outer
from jax_ops._sparse.packed import PackedSpikes, kernel_spikes, unpacked
from jax_ops._synapse.ring import as_ring, as_step, slot_of, stacked_step


def deliver_delayed(
    ring: ArrayLike, step: ArrayLike, s: ArrayLike | PackedSpikes, W: CSR, delays: ArrayLike
) -> jax.Array:
    """`ring[(step + delays[e]) % slots, post[e]] += s[pre[e]] * W.data[e]`, for each entry e.

    In a `scan`, or where the ring is donated, this happens in its own buffer. `take_arrivals` reads
    the result. Dtypes promote as in `accumulate`.

    Args:
        ring: `[..., slots, targets]`, with the leading axes of `s`.
        step: One integer, or one for each vector of `s`.
        delays: In steps, from 0 to `slots - 1`: one for each entry, in the order of `W.data`, or
            one for all. Any integer type will do, and narrow ones are fastest.

    >>> W = CSR.fromdense([[2.0, 3.0]])
    >>> deliver_delayed(jnp.zeros((3, 2)), 0, [True], W, [1, 2]).tolist()
    [[0.0, 0.0], [2.0, 0.0], [0.0, 3.0]]
    """
    if not isinstance(W, CSR):
        raise TypeError(f"W must be a jax_ops.CSR, got {type(W).__name__}")
    stored, ring = W._projection(on_right=False), as_ring(ring)
    spikes = Spikes.checked("s", s, W.shape[0])
    if ring.shape != (expected := (*spikes.batch, ring.shape[-2], W.shape[1])):
        raise ValueError(f"ring must have shape {expected} for these spikes, got {ring.shape}")
    dtype = spikes.result_dtype(stored.dtype, ring)
    delays = _as_delays(delays, W.nnz, ring.shape[-2])
    operands = ring, spikes.operand(dtype), as_step(step, ring), stored.data, delays
    return _deliver_as(*operands, stored.structure, dtype=dtype)


def _as_delays(value: Any, entries: int, slots: int) -> jax.Array:
    delays = as_integers("delays", value, "steps")
    if delays.shape not in ((), (1,), (entries,)):
        raise ValueError(f"delays must have shape ({entries},), () or (1,), got {delays.shape}")
    rule = f"must be from 0 to {slots - 1} for a ring of {slots} slots"
    check_range("delays", delays, 0, slots - 1, rule)
    narrowest = np.min_scalar_type(slots - 1) if isinstance(delays, np.ndarray) else None
    return to_jax("delays", delays, narrowest)


@partial(jax.jit, static_argnames=["dtype"], inline=True)
def _deliver_as(
    ring: jax.Array,
    spikes: jax.Array,
    step: jax.Array,
    data: jax.Array,
    delays: jax.Array,
    structure: Structure,
    *,
    dtype: np.dtype,
) -> jax.Array:
    leaves, tree = jax.tree.flatten(structure)
    others = spikes, step, scalar_if_shared(data), delays, *leaves
    if dtype.itemsize > (summed_in := sum_dtype(dtype)).itemsize:  # 64-bit integers
        return ring + _deliver(jnp.zeros(ring.shape, summed_in), *others, tree=tree)
    return _deliver(ring.astype(summed_in), *others, tree=tree).astype(dtype)


def _native(
    platform: str,
    ring: jax.Array,
    spikes: jax.Array,
    step: jax.Array,
    data: jax.Array,
    delays: jax.Array,
    *leaves: jax.Array,
    tree: Any,
) -> jax.Array:
    structure = tree.unflatten(leaves)
    sources, index = structure.shape[0], structure.index
    if 0 in (ring.size, sources, len(structure.indices)):
        return ring
    matrix = structure.indices, structure.indptr, None
    if index.deterministic and platform == "cuda" and ring.dtype != np.int32:
        matrix = index.view_indices, index.view_indptr, index.view_positions
    inputs = [data, kernel_spikes(platform, spikes, sources), *unfused(platform, step), delays]
    mark = jax.ShapeDtypeStruct((1,), np.int32)  # See `_ordering`.
    sizes = {"sources": sources, "slots": ring.shape[-2]}
    return call_in_place("deliver_delayed", [*inputs, *matrix], ring, [mark], **sizes)


def _spread(structure: Structure, delays: jax.Array, slots: int) -> Structure:
    """The same entries in a matrix with a column for each delay of each target."""
    (sources, targets), columns = structure.shape, structure.indices
    if delays.dtype.itemsize < 4:
        delays = delays.astype(np.int32)
    is_inside = (delays >= 0) & (delays < slots) & (columns >= 0) & (columns < targets)
    columns = jnp.where(is_inside, delays.astype(np.int32) * targets + columns, -1)
    index = Index(deterministic=structure.index.deterministic)
    return Structure(columns, structure.indptr, (sources, slots * targets), index)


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
) -> jax.Array:
    spread = _spread(tree.unflatten(leaves), delays, ring.shape[-2])
    sums = product.reference(data, spread, spikes, scatter=True, dtype=ring.dtype)
    return ring + _turned(sums.reshape(ring.shape), -slot_of(step, ring))


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], _: Any, tree: Any) -> Any:
    (ring, spikes, step, data, *rest), (d_ring, d_spikes, _, d_data) = operands, tangents[:4]
    for left, right in (d_spikes, data), (spikes, d_data):
        if left is not None and right is not None:
            d_ring = jnp.zeros_like(ring) if d_ring is None else d_ring
            d_ring = _deliver(d_ring, left, step, right, *rest, tree=tree)
    return d_ring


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
) -> list[jax.Array | None]:
    spread, dtype = _spread(tree.unflatten(leaves), delays, cotangent.shape[-2]), cotangent.dtype
    ahead = _turned(cotangent, slot_of(step, cotangent))
    ahead = ahead.reshape(*ahead.shape[:-2], spread.shape[1])
    gathered = partial(product.product, scatter=False, dtype=dtype, is_dense=True)
    d_spikes = d_data = None
    if ad.is_undefined_primal(spikes):
        d_spikes = gathered(data, spread, ahead)
    elif ad.is_undefined_primal(data):
        if data.aval.ndim == 0:
            reached = gathered(jnp.ones((), dtype), spread, ahead)
            d_data = jnp.sum(reached * unpacked(spikes, spread.shape[0]))
        else:
            d_data = outer(spread, spikes, ahead, events_are_rows=True, dtype=dtype)
        d_data = d_data.astype(data.aval.dtype)
    d_ring = cotangent if ad.is_undefined_primal(ring) else None
    return [d_ring, d_spikes, None, d_data, None, *[None] * len(leaves)]


def _batch(operands: Sequence[jax.Array], axes: Axes, tree: Any) -> tuple[jax.Array, int] | None:
    if any(axis is not None for axis in axes[3:]):
        return None
    ring, spikes, _ = stacked(operands[:3], axes[:3])
    step = stacked_step(operands[2], axes[2], ring)
    return _deliver(ring, spikes, step, *operands[3:], tree=tree), 0


_deliver = Op(
    "deliver_delayed",
    abstract=lambda ring, *_, tree: ring,
    native=_native,
    reference=_reference,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    split=lambda ring, _, step, *rest, tree: Batch.of(
        ring.ndim - 2, [0, 0, 0 if step.ndim else None]
    ),
)
