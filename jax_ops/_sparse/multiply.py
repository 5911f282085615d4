"""From users' spikes to the product primitive: shape rules, type rules and events."""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import AnyArray, as_array, is_float, sum_dtype, to_jax
from jax_ops._sparse.index import Structure
from jax_ops._sparse.packed import PackedSpikes, words_of
from jax_ops._sparse.product import product
from jax_ops._sparse.structure import MAX_AXIS
from jax_ops._surrogate import with_slope


def multiply(
    data: jax.Array,
    structure: Structure,
    spikes: Any,
    *,
    name: str,
    scatter: bool,
    on_right: bool,
    as_event: bool = False,
    initial: AnyArray | None = None,
) -> jax.Array:
    """`initial` plus the product of a row-compressed matrix with `spikes`.

    Args:
        name: What the caller calls `spikes`.
        scatter: Whether the rows are the sources, and not the columns.
        on_right: Whether the spikes stand right of `@`, where sources run down a matrix's columns.
    """
    sources, targets = structure.shape if scatter else structure.shape[::-1]
    # Bits can stay packed only along the sources.
    if isinstance(spikes, PackedSpikes) and on_right and words_of(spikes).ndim > 1:
        spikes = spikes.unpack()
    is_packed = isinstance(spikes, PackedSpikes)
    values = words_of(spikes) if is_packed else as_array(name, spikes)
    shape = spikes.shape if is_packed else values.shape
    axis = -2 if on_right and len(shape) > 1 else -1
    if not shape or shape[axis] != sources:
        raise ValueError(f"{name} must have {sources} values along axis {axis}, got {shape}")
    batch = tuple(size for i, size in enumerate(shape) if i != len(shape) + axis)
    if math.prod(batch) > MAX_AXIS:
        raise ValueError(f"{name} may hold at most {MAX_AXIS} vectors, got shape {shape}")

    floats = [jax.dtypes.canonicalize_dtype(x.dtype) for x in (data, values) if is_float(x)]
    dtype = reduce(jnp.promote_types, floats) if floats else np.dtype(np.int32)
    if initial is not None:
        _check_initial(initial.shape, batch, targets)
        initial = to_jax("y", initial)
        dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(initial.dtype, dtype))
    if not is_packed:
        if as_event and not is_float(values):
            values = values != 0
        values = to_jax(name, values, bool if values.dtype == bool else sum_dtype(dtype))
    options = {"scatter": scatter, "axis": axis, "as_event": as_event, "dtype": dtype}
    return _multiply(data, structure, values, initial, **options)


def _check_initial(shape: tuple[int, ...], batch: tuple[int, ...], targets: int) -> None:
    sizes = zip(reversed(shape[:-1]), reversed(batch), strict=False)
    if shape[-1:] != (targets,) or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise ValueError(f"y must have the product's shape, {(*batch, targets)}, got {shape}")


@partial(jax.jit, static_argnames=["scatter", "axis", "as_event", "dtype"], inline=True)
def _multiply(
    data: jax.Array,
    structure: Structure,
    spikes: jax.Array,
    initial: jax.Array | None,
    *,
    scatter: bool,
    axis: int,
    as_event: bool,
    dtype: np.dtype,
) -> jax.Array:
    if data.shape == (1,):
        data = data.reshape(())
    if as_event and is_float(spikes):
        spikes = with_slope((spikes != 0).astype(spikes.dtype), spikes, 1)
    spikes = jnp.moveaxis(spikes, axis, -1)
    summed_in = sum_dtype(dtype)
    run = partial(product, data, structure, spikes, scatter=scatter, dtype=summed_in)

    if initial is None:
        sums = run()
    elif initial.shape[:-1] == spikes.shape[:-1] and dtype.itemsize <= summed_in.itemsize:
        sums = run(initial.astype(summed_in))
    else:  # It broadcasts, or holds 64-bit integers.
        sums = initial + run()
    return jnp.moveaxis(sums, -1, axis).astype(dtype)
