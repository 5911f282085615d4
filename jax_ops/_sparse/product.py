"""The primitive behind every sparse product: `sums + spikes @ W`, or `sums + spikes @ W.T`.

Its operands are `data, spikes`, optionally `sums`, and then the leaves of the structure. Spikes
have any leading axes. They are bool, bits in uint32, or of the result's dtype, which is the type
summed in. Data is `(nnz,)` or `()`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_ops._bridge import call_in_place
from jax_ops._primitive import Op
from jax_ops._rules import Axes, mapped_first, total
from jax_ops._sharding.batch import Batch
from jax_ops._sparse import outer
from jax_ops._sparse.index import Structure
from jax_ops._sparse.packed import kernel_spikes, unpacked
from jax_ops._sparse.plan import ALWAYS, NEVER, Plan
from jax_ops._sparse.structure import coordinates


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
    plan = Plan(platform, vectors, sources, targets, entries, *kind, index)
    spikes = kernel_spikes(platform, spikes, sources)
    if plan.is_plain and spikes.dtype != np.uint32:
        inputs = [data, structure.indices, structure.indptr, spikes]
        return call_in_place(
            "csr_scatter" if scatter else "csr_gather", inputs, sums, [plan.scratch]
        )

    rows = structure.indices, structure.indptr, None
    view = index.view_indices, index.view_indptr, index.view_positions
    by_source = (index.cuts, *rows) if scatter else (index.view_cuts, *view)
    by_target = view if scatter else rows
    parts = [index.short_indices, index.high_bits]
    parts += [part if plan.busy_from > ALWAYS else None for part in by_source]
    parts += [part if plan.busy_from < NEVER or plan.is_exact else None for part in by_target]
    return call_in_place(
        "csr_indexed",
        [data, spikes, *parts],
        sums,
        [plan.scratch, *plan.exact_scratch],
        sources=sources,
        busy_from=plan.busy_from,
        is_batched=plan.is_batched,
        tiles_from=plan.tiles_from,
    )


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
    return sums.at[..., targets].add(terms, mode="drop")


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
    if ad.is_undefined_primal(spikes):
        d_spikes = product(
            data, structure, cotangent, scatter=not scatter, dtype=dtype, is_dense=True
        )
    elif ad.is_undefined_primal(data):
        if data.aval.ndim == 0:
            one = jnp.ones((), dtype)
            arrived = product(
                one, structure, spikes, scatter=scatter, dtype=dtype, is_dense=is_dense
            )
            d_data = jnp.sum(arrived * cotangent)
        else:
            sides = (spikes, cotangent) if scatter else (cotangent, spikes)
            d_data = outer.outer(structure, *sides, events_are_rows=scatter, dtype=dtype)
        d_data = d_data.astype(data.aval.dtype)
    d_sums = [] if sums is None else [cotangent if ad.is_undefined_primal(sums) else None]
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
    split=_split,
)
