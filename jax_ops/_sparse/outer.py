"""The weight gradient's primitive: `left.T @ right`, sampled at the entries of a matrix.

Its operands are `left, right` and the leaves of the structure. The sides are `[..., rows]` and
`[..., columns]`, each bool, bits in uint32 or of the result's dtype. Leading axes are summed over.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_ops._bridge import call, call_in_place, unfused
from jax_ops._primitive import Op
from jax_ops._rules import total
from jax_ops._sharding.batch import Batch
from jax_ops._sparse import plan, product
from jax_ops._sparse.index import Structure
from jax_ops._sparse.packed import unpacked
from jax_ops._sparse.structure import coordinates

# Fewer vectors are added one by one. On a GPU, that is in no fixed order.
_BATCH_FROM = {"cpu": 16, "cuda": 4}
# The same goes for fewer entries, since a GPU thread takes its own through the whole batch.
_LEAST_ENTRIES = 1 << 15
# So a large batch is cut into parts, of at least this many vectors, until their sums fill a GPU.
_PART_VECTORS, _MOST_PARTS, _FILLING_SUMS = 128, 1024, 1 << 19
# Also in src/ops/sparse/outer_batch.rs.
_CPU_LANES = 32


def outer(
    structure: Structure,
    left: jax.Array,
    right: jax.Array,
    *,
    events_are_rows: bool,
    dtype: np.dtype,
) -> jax.Array:
    """`events_are_rows` says that it is `left`, and not `right`, that is mostly zero."""
    leaves, tree = jax.tree.flatten(structure)
    return _outer(left, right, *leaves, tree=tree, events_are_rows=events_are_rows, dtype=dtype)


def _abstract(left: Any, right: Any, *leaves: Any, tree: Any, dtype: np.dtype, **_: Any) -> Any:
    return tree.unflatten(leaves).indices.update(dtype=dtype, weak_type=False)


def _native(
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


def _one_by_one(structure: Structure, left: Any, right: Any, dtype: np.dtype) -> jax.Array:
    inputs = [structure.indices, structure.indptr, *map(unpacked, (left, right), structure.shape)]
    return call_in_place("csr_outer", inputs, jnp.zeros(structure.indices.shape, dtype))


def _on_cpu(
    structure: Structure, left: Any, right: Any, vectors: int, events_are_rows: bool, dtype: Any
) -> jax.Array:
    index, is_batched = structure.index, vectors >= _BATCH_FROM["cpu"]
    has_view = index.has_view and not events_are_rows
    if not (is_batched or has_view):
        return _one_by_one(structure, left, right, dtype)
    inputs = [structure.indices, structure.indptr, *map(unpacked, (left, right), structure.shape)]
    slabs = -(-vectors // _CPU_LANES) if is_batched else 0
    shapes = structure.indices.shape, (slabs, sum(structure.shape), _CPU_LANES)
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    if has_view:
        view = index.view_indices, index.view_indptr, index.view_positions
        return call("csr_outer_view", [*inputs, *view], results)[0]
    return call("csr_outer_batch", [*inputs, None, None], results, columns=structure.shape[1])[0]


def _on_cuda(
    structure: Structure, left: Any, right: Any, vectors: int, events_are_rows: bool, dtype: Any
) -> jax.Array:
    index, entries = structure.index, len(structure.indices)
    tiles_from = 0 if index.deterministic else plan.tiles_from(vectors, entries, index.cuts)
    parts = max(min(vectors // _PART_VECTORS, _MOST_PARTS, _FILLING_SUMS // entries), 1)
    fills_gpu = parts * entries >= _LEAST_ENTRIES or (events_are_rows and tiles_from > 0)
    if not (vectors > 1 if index.deterministic else vectors >= _BATCH_FROM["cuda"] and fills_gpu):
        return _one_by_one(structure, left, right, dtype)
    bits = structure.shape[not events_are_rows], -(-vectors // 32)
    return call(
        "csr_outer_batch",
        [structure.indices, structure.indptr, left, right, index.short_indices, index.cuts],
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
    return terms.sum(axis=range(terms.ndim - 1))


def _reference(
    left: jax.Array, right: jax.Array, *leaves: jax.Array, tree: Any, dtype: np.dtype, **_: Any
) -> jax.Array:
    return reference(tree.unflatten(leaves), left, right, dtype)


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], _: jax.Array, tree: Any, **params: Any
) -> jax.Array | None:
    (left, right, *leaves), (d_left, d_right) = operands, tangents[:2]
    sides = [(d_left, right), (left, d_right)]
    return total(
        outer(tree.unflatten(leaves), a, b, **params)
        for a, b in sides
        if a is not None and b is not None
    )


# With C the matrix whose weights are the cotangent, <C, left.T @ right> = <left @ C, right>. So
# `right` gets `left @ C`, and likewise `left` gets `right @ C.T`.
def _transpose(
    cotangent: jax.Array,
    left: Any,
    right: Any,
    *leaves: jax.Array,
    tree: Any,
    events_are_rows: bool,
    dtype: np.dtype,
) -> list[jax.Array | None]:
    for_right = ad.is_undefined_primal(right)
    result = product.product(
        cotangent,
        tree.unflatten(leaves),
        left if for_right else right,
        scatter=for_right,
        dtype=dtype,
        is_dense=for_right != events_are_rows,
    )
    sides = [None, result] if for_right else [result, None]
    return [*sides, *[None] * len(leaves)]


_outer = Op(
    "csr_outer",
    abstract=_abstract,
    native=_native,
    reference=_reference,
    jvp=_jvp,
    transpose=_transpose,
    split=lambda left, *_, **params: Batch.of(left.ndim - 1, [0, 0], [None]),
)
