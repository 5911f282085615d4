"""Where entries are, and which of them share a place. Concrete structure stays on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import concrete, is_concrete
from jax_ops._require import require
from jax_ops._sparse.structure import UNSOUND, Shape, check_indptr, coordinates, is_sound

# A row and a column for each entry.
Places = tuple[Any, Any]


def places_of(indices: jax.Array, indptr: jax.Array, shape: Shape) -> Places:
    """Of a row-compressed matrix. Padding lies past its ends."""
    offsets, columns = concrete(indptr), concrete(indices)
    if offsets is None or columns is None:
        found = (x.astype(np.int32) for x in coordinates(indices, indptr, shape))
        return require(is_sound(indptr, len(indices)), UNSOUND, next(found)), next(found)
    check_indptr(offsets, shape[0], len(columns))
    rows = np.repeat(np.arange(shape[0], dtype=np.int32), np.diff(offsets))
    is_inside = (columns >= 0) & (columns < shape[1])
    return np.where(is_inside, rows, shape[0]), np.where(is_inside, columns, shape[1])


def joined(first: Places, second: Places) -> Places:
    xp = np if all(map(is_concrete, (*first, *second))) else jnp
    return xp.concatenate([first[0], second[0]]), xp.concatenate([first[1], second[1]])


def first_at_place(places: Places) -> Any:
    """For each entry, the first one that has its row and its column."""
    rows, columns = places
    if is_concrete(rows) and is_concrete(columns):
        keys = np.asarray(rows, np.int64) << 32 | np.asarray(columns)
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        return firsts[groups]
    numbers = jnp.arange(len(rows))
    rows, columns, order = jax.lax.sort((rows, columns, numbers), num_keys=3)
    is_first = (rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))
    return numbers.at[order].set(order[jax.lax.cummax(jnp.where(is_first, numbers, 0))])


def totals_at(wanted: Places, places: Places, weights: jax.Array) -> jax.Array:
    """The matrix of those entries, at the wanted places."""
    firsts, count = first_at_place(joined(places, wanted)), len(weights)
    totals = jnp.zeros(count + 1, weights.dtype).at[firsts[:count]].add(weights)
    return totals.at[firsts[count:]].get(mode="clip")
