"""Replaces some entries by new edges, and moves other values for each entry along."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, concrete, is_concrete
from jax_ops._require import require
from jax_ops._sparse.entries import Places
from jax_ops._sparse.structure import Shape, as_indices


def replaced(
    places: Places, where: Any, pre: Any, post: Any, shape: Shape
) -> tuple[Places, jax.Array]:
    """The places after the change, and whether each entry is new."""
    entries, chosen = len(places[0]), as_array("where", where)
    ends = as_indices("pre", pre, shape[0]), as_indices("post", post, shape[1])
    if chosen.dtype == bool and chosen.shape != (entries,):
        raise ValueError(f"a mask must have shape ({entries},), got {chosen.shape}")
    if not ends[0].shape == ends[1].shape == chosen.shape:
        raise ValueError(
            f"pre and post must have the shape of where, {chosen.shape}, got {ends[0].shape} and "
            f"{ends[1].shape}"
        )
    xp = np if all(map(is_concrete, (*places, *ends, chosen))) else jnp
    if chosen.dtype != bool:
        if not len(chosen):
            return places, jnp.zeros(entries, bool)
        turns = _turns(as_indices("where", chosen, entries), entries)
        ends, chosen = tuple(xp.asarray(x)[turns] for x in ends), turns >= 0
    rows, columns = (xp.where(chosen, new, old) for new, old in zip(ends, places, strict=True))
    return (rows, columns), jnp.asarray(chosen)


def _turns(chosen: Any, entries: int) -> Any:
    """For each entry, where it stands among the chosen, or -1."""
    numbers, message = np.arange(len(chosen), dtype=np.int32), "where must name no entry twice"
    if (known := concrete(chosen)) is not None:
        turns = np.full(entries, -1, np.int32)
        turns[known] = numbers
        if (turns[known] != numbers).any():
            raise ValueError(message)
        return turns
    is_padding = (chosen < 0) | (chosen >= entries)
    chosen = jnp.where(is_padding, entries, chosen)
    found = jnp.full(entries + 1, -1, np.int32).at[chosen].set(numbers)
    return require((is_padding | (found[chosen] == numbers)).all(), message, found[:-1])


def moved(values: Any, order: jax.Array, is_new: jax.Array) -> Any:
    """Along the last axis. A scalar, such as an optimiser's count, stays."""
    if not np.ndim(values):
        return values
    if np.shape(values)[-1] != len(order):
        raise ValueError(
            f"move takes scalars, and arrays with a value for each of the {len(order)} entries, "
            f"got shape {np.shape(values)}; pass only this matrix's part of a state"
        )
    values = jnp.asarray(values)
    return jnp.where(is_new, jnp.zeros_like(values), values)[..., order]
