"""The kernels of the weight gradient: `left.T @ right`, sampled at the entries of a matrix."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._bridge import call, call_in_place, unfused
from jax_ops._native import layout
from jax_ops._rules import Axes, stacked
from jax_ops._sparse import dispatch
from jax_ops._sparse.index import Structure
from jax_ops._sparse.packed import unpacked
from jax_ops._sparse.structure import coordinates, if_sound

# Fewer vectors are added one by one. On a GPU, that is in no fixed order.
_BATCH_FROM = {"cpu": 16, "cuda": 4}
# The same goes for fewer entries, since a GPU thread takes its own through the whole batch.
_LEAST_ENTRIES = 1 << 15
# So a large batch is cut into parts, of at least this many vectors, until their sums fill a GPU.
_PART_VECTORS, _MOST_PARTS, _FILLING_SUMS = 128, 1024, 1 << 19
_CPU_LANES = layout("product", "CPU_LANES")


def native(
    platform: str,
    left: jax.Array,
    right: jax.Array,
    *leaves: jax.Array,
    tree: Any,
    events_are_rows: bool,
    dtype: np.dtype,
) -> jax.Array:
    structure, vectors = tree.unflatten(leaves), math.prod(left.shape[:-1])
    if 0 in (vectors, len(structure.indices), *structure.shape):
        return jnp.zeros(structure.indices.shape, dtype)
    run = _on_cpu if platform == "cpu" else _on_cuda
    left, right = unfused(platform, left, right)
    return run(structure, left, right, vectors, events_are_rows, dtype)


def of_members(
    platform: str, operands: Sequence[jax.Array], axes: Axes, tree: Any, dtype: np.dtype, **_: Any
) -> jax.Array | None:
    """A gradient for each member of a mapped axis, if they share the structure."""
    if 0 in axes[2:]:
        return None
    (left, right), structure = stacked(operands[:2], axes[:2]), tree.unflatten(operands[2:])
    vectors, entries = math.prod(left.shape[1:-1]), len(structure.indices)
    if 0 in (left.size, right.size, entries) or dispatch.members_take_turns(
        platform, vectors, entries, structure.index
    ):
        return None
    left, right = unfused(platform, left, right)
    return _one_by_one(structure, left, right, dtype, members=left.shape[:1])


def _one_by_one(
    structure: Structure,
    left: Any,
    right: Any,
    dtype: np.dtype,
    members: Any = (),
    is_small: bool = False,
) -> jax.Array:
    inputs = [structure.indices, structure.indptr, *map(unpacked, (left, right), structure.shape)]
    return call_in_place(
        "csr_outer", inputs, jnp.zeros((*members, len(structure.indices)), dtype), is_small=is_small
    )


def _on_cpu(
    structure: Structure, left: Any, right: Any, vectors: int, events_are_rows: bool, dtype: Any
) -> jax.Array:
    index, is_batched = structure.index, vectors >= _BATCH_FROM["cpu"]
    has_view = index.has_view and not events_are_rows
    if not (is_batched or has_view):
        return _one_by_one(structure, left, right, dtype)
    inputs = [structure.indices, structure.indptr, *map(unpacked, (left, right), structure.shape)]
    panels = -(-vectors // _CPU_LANES) if is_batched else 0
    shapes = structure.indices.shape, (panels, sum(structure.shape), _CPU_LANES)
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    if has_view:
        view = index.view_indices, index.view_indptr, index.view_positions
        return call("csr_outer_view", [*inputs, *view], results)[0]
    return call("csr_outer_batch", [*inputs, None, None], results, columns=structure.shape[1])[0]


def _on_cuda(
    structure: Structure, left: Any, right: Any, vectors: int, events_are_rows: bool, dtype: Any
) -> jax.Array:
    index, entries = structure.index, len(structure.indices)
    is_small = dispatch.is_small("cuda", vectors, (sum(structure.shape), entries), dtype)
    if is_small and events_are_rows and not index.deterministic:
        return _one_by_one(structure, left, right, dtype, is_small=True)
    tiles_from = (
        0 if index.deterministic else dispatch.tiles_from(vectors, entries, index.cuts is not None)
    )
    parts = max(min(vectors // _PART_VECTORS, _MOST_PARTS, _FILLING_SUMS // entries), 1)
    fills_gpu = parts * entries >= _LEAST_ENTRIES or (events_are_rows and tiles_from > 0)
    if not (vectors > 1 if index.deterministic else vectors >= _BATCH_FROM["cuda"] and fills_gpu):
        return _one_by_one(structure, left, right, dtype)
    tile_starts = None if index.has_unsorted_rows else index.cuts
    bits = structure.shape[not events_are_rows], -(-vectors // 32)
    return call(
        "csr_outer_batch",
        [structure.indices, structure.indptr, left, right, index.short_indices, tile_starts],
        [jax.ShapeDtypeStruct((parts, entries), dtype), jax.ShapeDtypeStruct(bits, np.uint32)],
        columns=structure.shape[1],
        events_are_rows=events_are_rows,
        tiles_from=tiles_from,
    )[0][0]


def reference(
    structure: Structure, left: jax.Array, right: jax.Array, dtype: np.dtype
) -> jax.Array:
    if 0 in (shape := structure.shape):
        return jnp.zeros(structure.indices.shape, dtype)
    rows, columns = coordinates(structure.indices, structure.indptr, shape)
    left = unpacked(left, shape[0]).astype(dtype).at[..., rows].get(mode="fill", fill_value=0)
    right = unpacked(right, shape[1]).astype(dtype).at[..., columns].get(mode="fill", fill_value=0)
    terms = jnp.where((left != 0) & (right != 0), left * right, 0)
    return if_sound(structure.indptr, len(rows), terms.sum(axis=range(terms.ndim - 1)))
