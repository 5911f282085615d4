"""Builds an `Index`. Concrete structure is sorted on the host, and traced structure by XLA."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import MAX_AXIS, is_concrete
from jax_ops._sparse.index import Index
from jax_ops._sparse.structure import Arrays, Shape, checked, coordinates

# A tile of the kernel is a whole number of pieces, and must fit shared memory.
_PIECE_WIDTHS = 1024, 2048, 4096, 8192
# With these, an index takes under 12 bytes an entry: 10.25, and half a byte each for two sets of
# cuts and the view's indptr.
_ENTRIES_PER_CUT = 8
_ENTRIES_PER_COLUMN = 8
# One block of threads takes a row's whole run in a tile. Only duplicates can make it this long.
_LONGEST_RUN = 2 * _PIECE_WIDTHS[-1]

# Indices, indptr and positions.
View = tuple[Any, Any, Any]


def prepare(
    arrays: Arrays, shape: Shape, *, tiles: bool, view: bool, deterministic: bool
) -> tuple[Arrays, Index]:
    """The arrays with each row in the order of its columns, and their index."""
    data, indices, indptr = arrays
    if (entries := len(indices)) > MAX_AXIS:
        raise ValueError(f"prepare takes at most {MAX_AXIS} entries, got {entries}")
    if 0 in (entries, *shape):
        return arrays, Index(deterministic=deterministic)
    # Exact sums fall back on the matrix by target, in either direction.
    view = deterministic or (view and entries >= _ENTRIES_PER_COLUMN * shape[1])
    is_known = is_concrete(indices) and is_concrete(indptr)
    sort = _sort_on_host if is_known else _sort_traced
    order, indices, columns = sort(indices, indptr, shape, view)
    if order is not None and data.shape == indices.shape:
        data = data.at[order].get(unique_indices=True)

    parts: dict[str, Any] = {}
    with jax.ensure_compile_time_eval() if is_known else nullcontext():
        cuts = _cuts(indices, indptr, shape) if tiles else None
        if cuts is not None or shape[1] < 1 << 18:
            short_indices, high_bits = _shorten(indices, shape[1])
            parts = {"short_indices": short_indices, "high_bits": high_bits, "cuts": cuts}
        if columns is not None:
            parts |= zip(("view_indices", "view_indptr", "view_positions"), columns, strict=True)
            parts["view_cuts"] = _cuts(columns[0], columns[1], shape[::-1])
    # Checkpoint libraries refuse empty arrays.
    kept: dict[str, Any] = {
        name: part for name, part in parts.items() if part is not None and part.size
    }
    return (data, indices, indptr), Index(**kept, deterministic=deterministic)


def _sort_on_host(
    indices: jax.Array, indptr: jax.Array, shape: Shape, view: bool
) -> tuple[jax.Array | None, jax.Array, View | None]:
    import scipy.sparse

    def beside_indices(array: np.ndarray) -> jax.Array:
        is_placed = indices.committed and len(indices.devices()) == 1
        return jax.device_put(np.asarray(array, np.int32), indices.sharding if is_placed else None)

    with jax.ensure_compile_time_eval():
        checked(0, indices, indptr, shape)  # SciPy would crash on a malformed matrix.
        entries = np.arange(len(indices), dtype=np.int32)
        stored = (np.asarray(array, np.int32) for array in (indices, indptr))
        by_row, order = scipy.sparse.csr_array((entries, *stored), shape=shape), None
        if not by_row.has_sorted_indices:
            by_row = by_row.sorted_indices()
            order = beside_indices(_with_ties_in_order(by_row.data, by_row.indices))
            indices, by_row.data = beside_indices(by_row.indices), entries
        if not view:
            return order, indices, None
        by_column = by_row.tocsc()
        rows, starts, positions = map(
            beside_indices, (by_column.indices, by_column.indptr, by_column.data)
        )
        return order, indices, (rows, starts, positions)


def _with_ties_in_order(order: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """SciPy's sort is not stable. A tie across two rows is in order already, and stays so."""
    repeats = np.concatenate([[False], columns[1:] == columns[:-1]])
    is_tied = repeats | np.roll(repeats, -1)
    ties = np.cumsum(~repeats[is_tied], dtype=np.int64)
    order[is_tied] = np.sort(ties << 32 | order[is_tied]) & MAX_AXIS
    return order


@partial(jax.jit, static_argnums=(2, 3))
def _sort_traced(
    indices: jax.Array, indptr: jax.Array, shape: Shape, view: bool
) -> tuple[jax.Array | None, jax.Array, View | None]:
    """Entries outside the matrix stay outside: bad columns end their row, and miss the view."""
    entries = jnp.arange(len(indices), dtype=np.int32)
    rows = jnp.searchsorted(indptr, entries, side="right")
    _, unsigned, order = lax.sort((rows, indices.view(np.uint32), entries), num_keys=2)
    indices = unsigned.view(np.int32)
    if not view:
        return order, indices, None
    rows, columns = coordinates(indices, indptr, shape)
    columns, rows, positions = lax.sort((columns, rows.astype(np.int32), entries))
    starts = jnp.searchsorted(columns, jnp.arange(shape[1] + 1)).astype(np.int32)
    return order, indices, (rows, starts, positions)


@partial(jax.jit, static_argnums=1)
def _shorten(indices: jax.Array, columns: int) -> tuple[jax.Array, jax.Array | None]:
    # A bad column stays just outside the matrix.
    kept = jnp.minimum(indices.view(np.uint32), columns)
    if not 1 << 16 <= columns < 1 << 18:
        return kept.astype(np.uint16), None
    shifts = np.arange(0, 16, 2, dtype=np.uint32)[None]
    high = (kept[: len(kept) // 8 * 8] >> 16).reshape(-1, 8) << shifts
    return kept.astype(np.uint16), high.sum(axis=1).astype(np.uint16)


def _cuts(indices: jax.Array, indptr: jax.Array, shape: Shape) -> jax.Array | None:
    """None if the matrix is too sparse for tiles, or has too many duplicates."""
    rows, columns = shape
    most = len(indices) // (_ENTRIES_PER_CUT * rows)
    # Even a narrow matrix gets a cut, since having cuts is what marks it as fit for tiles.
    below = 1 << (max(columns - 1, 1).bit_length() - 1)
    widths = (below,) if columns <= _PIECE_WIDTHS[0] else _PIECE_WIDTHS
    width = next((width for width in widths if 0 < (columns - 1) // width <= most), None)
    if width is None:
        return None
    cuts = _first_at_least(indices, indptr, np.arange(width, columns, width, dtype=np.uint32))
    if is_concrete(cuts):
        offsets = np.asarray(indptr)
        if np.diff(np.vstack([offsets[:-1], cuts, offsets[1:]]), axis=0).max() > _LONGEST_RUN:
            return None
    return cuts


@jax.jit
def _first_at_least(indices: jax.Array, indptr: jax.Array, columns: jax.Array) -> jax.Array:
    """For each of `columns` and each sorted row, the first entry in that column or a later one."""
    offsets = jnp.clip(indptr, 0, len(indices)).astype(np.int32)
    # Derived from the indices, so that under `shard_map` they vary as the loop's results do.
    zeros = jnp.broadcast_to(0 * indices[0], (len(columns), 1))

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_before = (low < high) & (indices.view(np.uint32)[middle] < columns[:, None])
        return jnp.where(is_before, middle + 1, low), jnp.where(is_before, high, middle)

    bounds = zeros + offsets[None, :-1], zeros + offsets[None, 1:]
    return lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, bounds)[0]
