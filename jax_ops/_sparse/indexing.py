"""What an index chooses of a matrix. That decides the number of entries, so it is concrete."""

from typing import Any

import numpy as np

from jax_ops._arrays import as_array, concrete, is_concrete, is_integer
from jax_ops._sparse.entries import Places
from jax_ops._sparse.structure import Shape


def _along(index: Any, size: int) -> np.ndarray:
    if isinstance(index, slice):
        return np.arange(*index.indices(size))
    if (
        chosen := concrete(as_array("an index", list(index) if type(index) is range else index))
    ) is None:
        raise TypeError("an index of a matrix must be concrete; multiply by a traced mask instead")
    if chosen.dtype == bool:
        if chosen.shape != (size,):
            raise IndexError(f"a mask must have shape ({size},), got {chosen.shape}")
        return np.flatnonzero(chosen)
    if chosen.size and not is_integer(chosen):
        raise TypeError(f"an index must be a slice, a mask or integers, got dtype {chosen.dtype}")
    if (is_outside := (chosen < -size) | (chosen >= size)).any():
        raise IndexError(f"index {chosen[is_outside][0]} is out of range for an axis of {size}")
    return chosen.astype(np.int64) % max(size, 1)


def chosen_places(key: Any, shape: Shape) -> tuple[np.ndarray, np.ndarray, bool]:
    """Rows, columns, and whether every row goes with every column. If not, they have one shape."""
    pair = key if isinstance(key, tuple) else (key, slice(None))
    if len(pair) != 2:
        raise IndexError(f"a matrix takes one index or two, got {len(pair)}")
    pair = tuple(slice(None) if x is ... else x for x in pair)
    rows, columns = map(_along, pair, shape)
    if any(isinstance(x, slice) for x in pair):
        if max(rows.ndim, columns.ndim) > 1:
            raise IndexError("beside a slice, an index must have at most one axis")
        if rows.ndim and columns.ndim:
            return rows, columns, True
    elif rows.shape[1:] == (1,) and columns.ndim and columns.shape[:-1] in ((), (1,)):
        return rows.ravel(), columns.ravel(), True
    rows, columns = np.broadcast_arrays(rows, columns)
    return rows, columns, False


def submatrix(
    places: Places, rows: np.ndarray, columns: np.ndarray, shape: Shape
) -> tuple[np.ndarray, Places]:
    """The entries in those rows and columns, as often as each is chosen, and where they go."""
    if not all(map(is_concrete, places)):
        raise TypeError(
            "choosing rows or columns needs a concrete structure; close over the matrix, and pass "
            "its data through with_data"
        )
    entries, found = np.arange(len(places[0])), list[np.ndarray]()
    for own, chosen, size in zip(places, (rows, columns), shape, strict=True):
        counts, own = np.bincount(chosen, minlength=size + 1), own[entries]
        copies, ends = counts[own], np.cumsum(counts)[own]
        # An entry's copies take, in turn, the positions at which its index was chosen.
        turns = np.repeat(ends - np.cumsum(copies), copies) + np.arange(copies.sum())
        entries, *found = (np.repeat(x, copies) for x in (entries, *found))
        found.append(np.argsort(chosen, kind="stable")[turns])
    return entries, (found[0], found[1])
