"""The two primitives behind every sparse product, each of which is in the other's transpose.

The product is `sums + spikes @ W`, or `sums + spikes @ W.T`. Its operands are `data, spikes`,
optionally `sums`, and then the leaves of the structure. Spikes have any leading axes. They are
bool, bits in uint32, or of the type that is summed in. Data is `(nnz,)` or `()`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._bridge import call_in_place
from jax_ops._jax import is_undefined_primal
from jax_ops._primitive import Op
from jax_ops._rules import Axes, mapped_first, stacked, total
from jax_ops._sharding.batch import Batch
from jax_ops._sparse import outer as outer_kernels
from jax_ops._sparse.dispatch import Dispatch, filters, members_take_turns
from jax_ops._sparse.index import Structure
from jax_ops._sparse.packed import kernel_spikes, unpacked
from jax_ops._sparse.structure import coordinates, if_sound


class _Operands(NamedTuple):
    """Or their avals, tangents or mapped axes."""

    data: Any
    spikes: Any
    sums: Any
    structure: Structure


def _named(operands: Sequence[Any], tree: Any) -> _Operands:
    data, spikes, *sums = operands[: -tree.num_leaves]
    structure = tree.unflatten(operands[-tree.num_leaves :])
    return _Operands(data, spikes, sums[0] if sums else None, structure)


def product(
    data: jax.Array,
    structure: Structure,
    spikes: jax.Array,
    sums: jax.Array | None = None,
    *,
    scatter: bool,
    dtype: np.dtype,
    is_dense: bool = False,
) -> jax.Array:
    """`scatter` says that the rows are the sources, and `is_dense` that few spikes will be zero."""
    leaves, tree = jax.tree.flatten(structure)
    operands = data, spikes, *([] if sums is None else [sums]), *leaves
    return _product(*operands, tree=tree, scatter=scatter, dtype=dtype, is_dense=is_dense)


def _result_shape(spikes: Any, structure: Structure, scatter: bool) -> tuple[int, ...]:
    return (*spikes.shape[:-1], structure.shape[scatter])


def _abstract(*avals: Any, tree: Any, scatter: bool, dtype: np.dtype, is_dense: bool) -> Any:
    _, spikes, _, structure = _named(avals, tree)
    shape = _result_shape(spikes, structure, scatter)
    return spikes.update(shape=shape, dtype=dtype, weak_type=False)


def _native(
    platform: str, *operands: jax.Array, tree: Any, scatter: bool, dtype: np.dtype, is_dense: bool
) -> jax.Array:
    data, spikes, sums, structure = _named(operands, tree)
    if sums is None:
        sums = jnp.zeros(_result_shape(spikes, structure, scatter), dtype)
    vectors, entries, index = math.prod(spikes.shape[:-1]), len(structure.indices), structure.index
    sources, targets = structure.shape if scatter else structure.shape[::-1]
    if 0 in (vectors, entries, sources, targets):
        return sums
    kind = dtype, scatter, is_dense, spikes.dtype == dtype
    dispatch = Dispatch(platform, vectors, sources, targets, entries, *kind, index)
    return dispatch.call(data, structure, kernel_spikes(platform, spikes, sources), sums)


def _of_members(
    platform: str,
    operands: Sequence[jax.Array],
    axes: Axes,
    tree: Any,
    scatter: bool,
    dtype: np.dtype,
    is_dense: bool,
) -> jax.Array | None:
    """For mapped weights on one structure."""
    if jax.tree.leaves(_named(axes, tree).structure):
        return None
    given = len(operands) - tree.num_leaves
    data, spikes, sums, structure = _named(
        [*stacked(operands[:given], axes[:given]), *operands[given:]], tree
    )
    sums = jnp.zeros(_result_shape(spikes, structure, scatter), dtype) if sums is None else sums
    vectors, entries = math.prod(spikes.shape[1:-1]), len(structure.indices)
    if 0 in (spikes.size, sums.size, entries) or members_take_turns(
        platform, vectors, entries, structure.index
    ):
        return None
    sources = structure.shape[not scatter]
    inputs = (
        data.reshape(len(data), -1),
        kernel_spikes(platform, spikes, sources),
        structure.indices,
        structure.indptr,
    )
    scratch = filters(len(data) * vectors * (platform == "cuda" and not scatter), sources)
    return call_in_place("csr_members", inputs, sums, [scratch], sources=sources, scatter=scatter)


def reference(
    data: jax.Array, structure: Structure, spikes: jax.Array, *, scatter: bool, dtype: np.dtype
) -> jax.Array:
    sums = jnp.zeros(_result_shape(spikes, structure, scatter), dtype)
    if 0 in structure.shape:
        return sums
    rows, columns = coordinates(structure.indices, structure.indptr, structure.shape)
    sources, targets = (rows, columns) if scatter else (columns, rows)
    spikes = unpacked(spikes, structure.shape[not scatter])
    arriving = spikes.astype(dtype).at[..., sources].get(mode="fill", fill_value=0)
    terms = jnp.where(arriving != 0, arriving * data.astype(dtype), 0)
    sums = sums.at[..., targets].add(terms, mode="drop")
    return if_sound(structure.indptr, len(structure.indices), sums)


def _reference(*operands: jax.Array, tree: Any, is_dense: bool, **params: Any) -> Any:
    data, spikes, sums, structure = _named(operands, tree)
    return total([sums, reference(data, structure, spikes, **params)])


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], _: jax.Array, tree: Any, **params: Any
) -> jax.Array | None:
    (data, spikes, _, structure), d = _named(operands, tree), _named(tangents, tree)
    terms = [d.sums]
    if d.data is not None:
        terms.append(product(d.data, structure, spikes, **params))
    if d.spikes is not None:
        params["is_dense"] = True
        terms.append(product(data, structure, d.spikes, **params))
    return total(terms)


# With c the cotangent, <c, s @ W> = sum over entries e of s[row e] data[e] c[column e]. So the
# spikes get the product in the other direction, and entry e gets s[row e] c[column e]. A shared
# weight gets the total of those, which is <c, s @ W> at weight 1 and needs no array of entries.
def _transpose(
    cotangent: jax.Array, *operands: Any, tree: Any, scatter: bool, dtype: np.dtype, is_dense: bool
) -> list[jax.Array | None]:
    data, spikes, sums, structure = _named(operands, tree)
    d_data = d_spikes = None
    if is_undefined_primal(spikes):
        d_spikes = product(
            data, structure, cotangent, scatter=not scatter, dtype=dtype, is_dense=True
        )
    elif is_undefined_primal(data):
        if data.aval.ndim == 0:
            one = jnp.ones((), dtype)
            arrived = product(
                one, structure, spikes, scatter=scatter, dtype=dtype, is_dense=is_dense
            )
            d_data = jnp.sum(arrived * cotangent)
        else:
            sides = (spikes, cotangent) if scatter else (cotangent, spikes)
            d_data = outer(structure, *sides, events_are_rows=scatter, dtype=dtype)
        d_data = d_data.astype(data.aval.dtype)
    d_sums = [] if sums is None else [cotangent if is_undefined_primal(sums) else None]
    return [d_data, d_spikes, *d_sums, *[None] * tree.num_leaves]


def _batch(
    operands: Sequence[jax.Array], axes: Axes, tree: Any, **params: Any
) -> tuple[jax.Array, int] | None:
    """Mapped spikes become one more leading axis of the same product."""
    mapped = _named(axes, tree)
    if jax.tree.leaves((mapped.data, mapped.structure)):
        return None
    data, spikes, sums, structure = _named(mapped_first(operands, axes), tree)
    if sums is not None and None in (mapped.spikes, mapped.sums):
        return sums + product(data, structure, spikes, **params), 0
    return product(data, structure, spikes, sums, **params), 0


def _split(*avals: Any, tree: Any, **params: Any) -> Batch:
    _, spikes, sums, _ = _named(avals, tree)
    return Batch.of(spikes.ndim - 1, [None, 0, None if sums is None else 0])


_product = Op(
    "csr_product",
    abstract=_abstract,
    native=_native,
    reference=_reference,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    mapped=_of_members,
    split=_split,
)


def outer(
    structure: Structure,
    left: jax.Array,
    right: jax.Array,
    *,
    events_are_rows: bool,
    dtype: np.dtype,
) -> jax.Array:
    """`left.T @ right`, sampled at the entries.

    The sides are `[..., rows]` and `[..., columns]`, of the types that spikes may have. Leading
    axes are summed over. `events_are_rows` says that `left`, and not `right`, is mostly zero.
    """
    leaves, tree = jax.tree.flatten(structure)
    return _outer(left, right, *leaves, tree=tree, events_are_rows=events_are_rows, dtype=dtype)


def _outer_abstract(
    left: Any, right: Any, *leaves: Any, tree: Any, dtype: np.dtype, **_: Any
) -> Any:
    return tree.unflatten(leaves).indices.update(dtype=dtype, weak_type=False)


def _outer_reference(
    left: jax.Array, right: jax.Array, *leaves: jax.Array, tree: Any, dtype: np.dtype, **_: Any
) -> jax.Array:
    return outer_kernels.reference(tree.unflatten(leaves), left, right, dtype)


def _outer_jvp(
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
def _outer_transpose(
    cotangent: jax.Array,
    left: Any,
    right: Any,
    *leaves: jax.Array,
    tree: Any,
    events_are_rows: bool,
    dtype: np.dtype,
) -> list[jax.Array | None]:
    for_right = is_undefined_primal(right)
    result = product(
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
    abstract=_outer_abstract,
    native=outer_kernels.native,
    reference=_outer_reference,
    jvp=_outer_jvp,
    transpose=_outer_transpose,
    mapped=outer_kernels.of_members,
    split=lambda left, *_, **params: Batch.of(left.ndim - 1, [0, 0], [None]),
)
