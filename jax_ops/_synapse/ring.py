"""A ring of future input, `[..., slots, targets]`, and the primitive that empties its current slot.

In primitives, `step` is int32 or int64, and a scalar or of the ring's leading shape.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import MAX_AXIS, as_array, is_float, is_integer, to_jax
from jax_ops._bridge import call_updating, unfused
from jax_ops._jax import instantiate_zeros
from jax_ops._primitive import Op
from jax_ops._rules import Axes, aval_like, stacked
from jax_ops._sharding.batch import Batch


def take_arrivals(ring: ArrayLike, step: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """What arrives in this step, and the ring with that slot cleared for later use.

    Call it once in each step, after `deliver_delayed`: a delay of 0 then arrives in the same step.

    >>> arrived, ring = take_arrivals([[1.0], [2.0], [3.0]], 4)
    >>> arrived.tolist(), ring.tolist()
    ([2.0], [[1.0], [0.0], [3.0]])
    """
    ring = as_ring(ring)
    ring, arrived = _take(ring, as_step(step, ring))
    return arrived, ring


def as_ring(value: Any) -> jax.Array:
    ring = as_array("ring", value)
    if ring.ndim < 2 or ring.shape[-2] == 0:
        raise ValueError(f"ring must have shape (..., slots, targets) and a slot, got {ring.shape}")
    if ring.shape[-2] * max(ring.shape[-1], 1) > MAX_AXIS:
        raise ValueError(f"ring may have at most {MAX_AXIS} slots times targets, got {ring.shape}")
    if not (is_float(ring) or ring.dtype in (np.int32, np.int64)):
        raise TypeError(f"ring must hold floats, int32 or int64, got dtype {ring.dtype}")
    return to_jax("ring", ring)


def as_step(value: Any, ring: jax.Array) -> jax.Array:
    slots, batch = ring.shape[-2], ring.shape[:-2]
    step = as_array("step", value % slots if type(value) is int else value)
    if not is_integer(step):
        raise TypeError(f"step must be an integer, got dtype {step.dtype}")
    if step.shape not in ((), batch):
        raise ValueError(f"step must have shape () or the ring's {batch}, got {step.shape}")
    if step.dtype.itemsize < 4:
        step = step.astype(np.int32)
    # Kernels take the remainder of a signed step, which spares a GPU a launch.
    if isinstance(step, np.ndarray) or step.dtype.kind == "u":
        step = np.asarray(step % slots) if isinstance(step, np.ndarray) else step % slots
        step = step.astype(np.int32)
    return to_jax("step", step)


def slot_of(step: jax.Array, ring: jax.Array) -> jax.Array:
    """For each vector, with two more axes of length 1."""
    return jnp.broadcast_to(step % ring.shape[-2], ring.shape[:-2])[..., None, None]


def stacked_step(step: jax.Array, axis: int | None, ring: jax.Array) -> jax.Array:
    """Under `vmap`, for a ring that has the mapped axis first."""
    if axis is None:
        return step if step.ndim == 0 else jnp.broadcast_to(step, ring.shape[:-2])
    step = jnp.moveaxis(step, axis, 0)
    return jnp.broadcast_to(
        step.reshape(*step.shape, *[1] * (ring.ndim - 2 - step.ndim)), ring.shape[:-2]
    )


def _abstract(ring: Any, _: Any) -> list[Any]:
    return [ring, aval_like(ring, (*ring.shape[:-2], ring.shape[-1]), ring.dtype)]


def _is_now(ring: jax.Array, step: jax.Array) -> jax.Array:
    now = slot_of(step, ring)
    return jnp.arange(ring.shape[-2], dtype=now.dtype)[:, None] == now


def _reference(ring: jax.Array, step: jax.Array) -> list[jax.Array]:
    is_now = _is_now(ring, step)
    return [jnp.where(is_now, 0, ring), jnp.where(is_now, ring, 0).sum(-2, ring.dtype)]


def _native(platform: str, ring: jax.Array, step: jax.Array) -> list[jax.Array]:
    arrived = jax.ShapeDtypeStruct((*ring.shape[:-2], ring.shape[-1]), ring.dtype)
    if ring.size == 0:
        return [ring, jnp.zeros_like(arrived)]
    return call_updating(
        "take_arrivals", unfused(platform, step), [ring], [arrived], slots=ring.shape[-2]
    )


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], _: Any) -> list[Any]:
    return [None, None] if tangents[0] is None else _take(tangents[0], operands[1])


def _transpose(cotangents: Sequence[Any], ring: Any, step: jax.Array) -> list[Any]:
    d_ring, d_arrived = map(instantiate_zeros, cotangents)
    if step.ndim:
        return [jnp.where(_is_now(d_ring, step), d_arrived[..., None, :], d_ring), None]
    slot = step % d_ring.shape[-2]
    return [lax.dynamic_update_index_in_dim(d_ring, d_arrived, slot, d_ring.ndim - 2), None]


def _batch(operands: Sequence[jax.Array], axes: Axes) -> tuple[list[jax.Array], int]:
    ring, _ = stacked(operands, axes)
    return _take(ring, stacked_step(operands[1], axes[1], ring)), 0


_take = Op(
    "take_arrivals",
    abstract=_abstract,
    native=_native,
    reference=_reference,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    split=lambda ring, step: Batch.of(ring.ndim - 2, [0, 0 if step.ndim else None], [0, 0]),
    multiple_results=True,
)
