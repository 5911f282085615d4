"""Builds an `Index`. Concrete structure is sorted on the host, and traced structure by XLA."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import MAX_AXIS, is_concrete
from jax_ops._jax import eagerly
from jax_ops._sparse.index import Index
from jax_ops._sparse.structure import Shape, checked, coordinates, is_sound

# A tile of the kernel is a whole number of pieces, and must fit shared memory.
_PIECE_WIDTHS = 1024, 2048, 4096, 8192
# With these, an index takes under 12 bytes an entry: 10.25, and half a byte each for two sets of
# tile starts and the view's indptr.
_ENTRIES_PER_START = 8
_ENTRIES_PER_COLUMN = 8
# One block of threads takes a row's whole run in a tile. Only duplicates can make it this long.
_LONGEST_RUN = 2 * _PIECE_WIDTHS[-1]


def prepare(
    indices: jax.Array,
    indptr: jax.Array,
    shape: Shape,
    tiles: bool,
    view: bool,
    deterministic: bool,
    is_sorted: bool,
) -> Index:
    if (entries := len(indices)) > MAX_AXIS:
        raise ValueError(f"prepare takes at most {MAX_AXIS} entries, got {entries}")
    if 0 in (entries, *shape):
        return Index(deterministic=deterministic)
    parts: dict[str, Any] = {}
    with _evaluated(indices, indptr):
        order = row_order(indices, indptr, shape) if tiles and not is_sorted else None
        in_order = indices if order is None else indices[order]
        starts = _tile_starts(in_order, indptr, shape) if tiles else None
        if starts is not None and order is not None:
            starts = jnp.where(jnp.any(indices != in_order), ~starts, starts)
        if starts is not None or shape[1] < 1 << 18:
            short_indices, high_bits = _shorten(indices, shape[1])
            parts = {"short_indices": short_indices, "high_bits": high_bits, "cuts": starts}
        # Exact sums fall back on the matrix by target, in either direction.
        if deterministic or (view and entries >= _ENTRIES_PER_COLUMN * shape[1]):
            parts |= (columns := column_view(indices, indptr, shape))
            parts["view_cuts"] = _tile_starts(
                columns["view_indices"], columns["view_indptr"], shape[::-1]
            )
    # Checkpoint libraries refuse empty arrays.
    kept = {name: part for name, part in parts.items() if part is not None and part.size}
    is_unsorted = order is not None and "cuts" in kept
    return Index(**kept, deterministic=deterministic, has_unsorted_rows=is_unsorted)


def _is_known(*structure: jax.Array) -> bool:
    return all(map(is_concrete, structure))


def _evaluated(*structure: jax.Array) -> AbstractContextManager[Any]:
    """Keeps what is derived from concrete structure concrete."""
    return eagerly() if _is_known(*structure) else nullcontext()


def _places_on_host(indices: jax.Array, indptr: jax.Array, shape: Shape) -> Any:
    """A SciPy matrix whose weights number the entries."""
    import scipy.sparse

    with eagerly():
        checked(0, indices, indptr, shape)  # SciPy would crash on a malformed matrix.
    stored = (np.asarray(array, np.int32) for array in (indices, indptr))
    return scipy.sparse.csr_array((np.arange(len(indices), dtype=np.int32), *stored), shape=shape)


def _beside(indices: jax.Array, array: np.ndarray) -> jax.Array:
    is_placed = indices.committed and len(indices.devices()) == 1
    with eagerly():
        return jax.device_put(np.asarray(array, np.int32), indices.sharding if is_placed else None)


def row_order(indices: jax.Array, indptr: jax.Array, shape: Shape) -> jax.Array | None:
    """The stable order that sorts each row by column. None if they are known to be sorted."""
    if not _is_known(indices, indptr):
        return _traced_row_order(indices, indptr)
    places = _places_on_host(indices, indptr, shape)
    if places.has_sorted_indices:
        return None
    places = places.sorted_indices()
    return _beside(indices, _with_ties_in_order(places.data, places.indices))


def _with_ties_in_order(order: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """SciPy's sort is not stable. A tie across two rows is in order already, and stays so."""
    repeats = np.concatenate([[False], columns[1:] == columns[:-1]])
    is_tied = repeats | np.roll(repeats, -1)
    ties = np.cumsum(~repeats[is_tied], dtype=np.int64)
    order[is_tied] = np.sort(ties << 32 | order[is_tied]) & MAX_AXIS
    return order


@jax.jit
def _traced_row_order(indices: jax.Array, indptr: jax.Array) -> jax.Array:
    """Entries outside the matrix stay outside, and bad columns end their row."""
    entries = jnp.arange(len(indices), dtype=np.int32)
    rows = jnp.searchsorted(indptr, entries.astype(indptr.dtype), side="right")
    return lax.sort((rows, indices.view(np.uint32), entries), num_keys=2)[2]


def column_view(indices: jax.Array, indptr: jax.Array, shape: Shape) -> dict[str, Any]:
    """Those fields of an `Index`."""
    if _is_known(indices, indptr):
        by_column = _places_on_host(indices, indptr, shape).tocsc()
        parts = by_column.indices, by_column.indptr, by_column.data
        view = [_beside(indices, part) for part in parts]
    else:
        view = _traced_view(indices, indptr, shape)
    return dict(zip(("view_indices", "view_indptr", "view_positions"), view, strict=True))


@partial(jax.jit, static_argnums=2)
def _traced_view(indices: jax.Array, indptr: jax.Array, shape: Shape) -> list[jax.Array]:
    """Entries outside the matrix miss it."""
    rows, columns = coordinates(indices, indptr, shape)
    entries = jnp.arange(len(indices), dtype=np.int32)
    columns, rows, positions = lax.sort((columns, rows.astype(np.int32), entries))
    starts = jnp.searchsorted(columns, jnp.arange(shape[1] + 1, dtype=np.int32)).astype(np.int32)
    return [rows, jnp.where(is_sound(indptr, len(indices)), starts, -1), positions]


@partial(jax.jit, static_argnums=1)
def _shorten(indices: jax.Array, columns: int) -> tuple[jax.Array, jax.Array | None]:
    # A bad column stays just outside the matrix.
    kept = jnp.minimum(indices.view(np.uint32), columns)
    if not 1 << 16 <= columns < 1 << 18:
        return kept.astype(np.uint16), None
    shifts = np.arange(0, 16, 2, dtype=np.uint32)[None]
    high = (kept[: len(kept) // 8 * 8] >> 16).reshape(-1, 8) << shifts
    return kept.astype(np.uint16), high.sum(axis=1).astype(np.uint16)


def _tile_starts(indices: jax.Array, indptr: jax.Array, shape: Shape) -> jax.Array | None:
    """None if the matrix is too sparse for tiles, or has too many duplicates."""
    rows, columns = shape
    most = len(indices) // (_ENTRIES_PER_START * rows)
    # Even a narrow matrix gets a second piece, since tile starts say that it is fit for tiles.
    below = 1 << (max(columns - 1, 1).bit_length() - 1)
    widths = (below,) if columns <= _PIECE_WIDTHS[0] else _PIECE_WIDTHS
    width = next((width for width in widths if 0 < (columns - 1) // width <= most), None)
    if width is None:
        return None
    starts = _first_at_least(indices, indptr, np.arange(width, columns, width, dtype=np.uint32))
    if is_concrete(starts):
        offsets = np.asarray(indptr)
        if np.diff(np.vstack([offsets[:-1], starts, offsets[1:]]), axis=0).max() > _LONGEST_RUN:
            return None
    return starts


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
