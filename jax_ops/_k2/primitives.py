"""The primitives of a k2-tree. Its arrays are their last operands."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._bits.pack import unpack_reference
from jax_ops._bridge import call, call_in_place
from jax_ops._k2.tree import Tree, rank
from jax_ops._primitive import Op
from jax_ops._sharding.batch import Batch
from jax_ops._sparse.packed import unpacked
from jax_ops._sparse.structure import Shape


def traced_edges(tree: Tree) -> tuple[jax.Array, jax.Array]:
    """`edges_within` in JAX. Each edge climbs to the root."""
    if not tree.edges:
        return jnp.zeros(0, np.int32), jnp.zeros(0, np.int32)
    upper, leaves = (unpack_reference(x, n=32 * len(x)) for x in (tree.upper, tree.leaves))
    (positions,) = jnp.nonzero(leaves, size=tree.edges)
    # Node `n` hangs from the `n`-th set bit.
    (parents,) = jnp.nonzero(upper, size=max((tree.upper_bits + len(leaves)) // tree.width, 1))
    nodes, children = jnp.divmod(positions, tree.width)
    nodes, rows, columns = nodes + tree.upper_bits // tree.width, 0, 0
    for below in range(tree.height):
        rows, columns = (
            x + y * tree.k**below
            for x, y in zip((rows, columns), jnp.divmod(children, tree.k), strict=True)
        )
        nodes, children = jnp.divmod(parents[nodes - 1], tree.width)
    return jnp.int32(rows), jnp.int32(columns)


def adjacent(tree: Tree, rows: jax.Array, columns: jax.Array) -> jax.Array:
    if not (tree.edges and rows.size):
        return jnp.zeros(rows.shape, bool)
    leaves, structure = jax.tree.flatten(tree)
    return _adjacent(rows, columns, *leaves, tree=structure)


def _adjacent_native(_: str, rows: jax.Array, columns: jax.Array, *leaves: Any, tree: Any) -> Any:
    answers = jax.ShapeDtypeStruct(rows.shape, bool)
    return call(
        "k2_adjacent", [rows, columns, *leaves], answers, **tree.unflatten(leaves).attributes()
    )


def _adjacent_reference(rows: jax.Array, columns: jax.Array, *leaves: Any, tree: Any) -> jax.Array:
    own, nodes = tree.unflatten(leaves), jnp.zeros(rows.shape, np.uint32)
    found = (rows >= 0) & (rows < own.shape[0]) & (columns >= 0) & (columns < own.shape[1])
    for below in reversed(range(own.height)):
        down, across = (x.astype(np.uint32) // own.k**below % own.k for x in (rows, columns))
        positions = nodes * own.width + down * own.k + across - own.upper_bits * (not below)
        found &= (own.upper if below else own.leaves)[positions // 32] >> positions % 32 & 1 == 1
        nodes = rank(own, positions, jnp) + 1 if below else nodes
    return found


_adjacent = Op(
    "k2_adjacent",
    abstract=lambda rows, *_, tree: rows.update(dtype=np.dtype(bool), weak_type=False),
    native=_adjacent_native,
    reference=_adjacent_reference,
    split=lambda rows, *_, tree: Batch.of(rows.ndim, [0, 0]),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Walked:
    """The `Operator` of a tree, whose edges have a weight of 1."""

    tree: Tree
    scatter: bool = field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return self.tree.shape if self.scatter else self.tree.shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int8)

    def __call__(self, spikes: jax.Array, sums: jax.Array | None, dtype: np.dtype) -> jax.Array:
        leaves, tree = jax.tree.flatten(self.tree)
        values = unpacked(spikes, self.shape[0]).astype(dtype)
        result = _product(values, *leaves, tree=tree, scatter=self.scatter)
        return result if sums is None else sums + result


def _abstract(spikes: Any, *leaves: Any, tree: Any, scatter: bool) -> Any:
    return spikes.update(
        shape=(*spikes.shape[:-1], tree.unflatten(leaves).shape[scatter]), weak_type=False
    )


def _zeros(spikes: jax.Array, tree: Tree, scatter: bool) -> jax.Array:
    return jnp.zeros((*spikes.shape[:-1], tree.shape[scatter]), spikes.dtype)


def _native(_: str, spikes: jax.Array, *leaves: jax.Array, tree: Any, scatter: bool) -> jax.Array:
    sums = _zeros(spikes, own := tree.unflatten(leaves), scatter)
    if not (sums.size and own.edges):
        return sums
    counts = jnp.cumulative_sum(spikes != 0, axis=-1, dtype=np.int32, include_initial=True)
    return call_in_place(
        "k2_product", [spikes, counts, *leaves], sums, scatter=scatter, **own.attributes()
    )


def _reference(spikes: jax.Array, *leaves: jax.Array, tree: Any, scatter: bool) -> jax.Array:
    sums = _zeros(spikes, own := tree.unflatten(leaves), scatter)
    sources, targets = traced_edges(own)[:: 1 if scatter else -1]
    return sums.at[..., targets].add(spikes[..., sources]) if own.edges else sums


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], _: Any, **params: Any) -> Any:
    return None if tangents[0] is None else _product(tangents[0], *operands[1:], **params)


def _transpose(cotangent: jax.Array, _: Any, *leaves: Any, tree: Any, scatter: bool) -> list[Any]:
    return [_product(cotangent, *leaves, tree=tree, scatter=not scatter), *[None] * len(leaves)]


_product = Op(
    "k2_product",
    abstract=_abstract,
    native=_native,
    reference=_reference,
    jvp=_jvp,
    transpose=_transpose,
    split=lambda spikes, *_, **params: Batch.of(spikes.ndim - 1, [0]),
)
