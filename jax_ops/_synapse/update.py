"""Plasticity: changes the weights of the neurons that spiked.

The primitive's operands are `data, values, bounds, spikes` and the leaves of the structure. Spikes
are one vector of bools or bits, along the rows if `by_row`, and values lie along the other axis.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._arrays import as_array, as_interval, is_float, is_traced, sum_dtype, to_jax
from jax_ops._bridge import call_in_place, unfused
from jax_ops._jax import SymbolicZero
from jax_ops._ordering import after_readers
from jax_ops._primitive import Op
from jax_ops._rules import total
from jax_ops._sharding.explicit import broadcast_beside
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.multiply import CheckedSpikes
from jax_ops._sparse.packed import PackedSpikes, kernel_spikes, unpacked
from jax_ops._sparse.product import outer

Compressed = TypeVar("Compressed", CSR, CSC)
Bounds = tuple[ArrayLike | None, ArrayLike | None] | None


def update_on_pre(
    W: Compressed,
    pre_spikes: ArrayLike | PackedSpikes,
    post_values: ArrayLike,
    bounds: Bounds = None,
) -> Compressed:
    """`W` with `post_values[j]` added to each entry `(i, j)` whose row `i` spiked.

    In a `scan`, or where `W` is donated, the weights change in their own buffer. Any spike that is
    not zero counts once. The changes of a batch are summed, and then clipped. The derivative in
    float spikes is straight-through.

    Args:
        bounds: `(low, high)`, which clip the entries that were added to, and no others. Either may
            be None.

    >>> W = CSR.fromdense([[1.0, 2.0], [9.0, 0.0]])
    >>> update_on_pre(W, [True, False], [0.5, 4.0], bounds=(0, 5)).data.tolist()
    [1.5, 5.0, 9.0]
    """
    return _updated(W, pre_spikes, post_values, bounds, on_post=False)


def update_on_post(
    W: Compressed,
    post_spikes: ArrayLike | PackedSpikes,
    pre_values: ArrayLike,
    bounds: Bounds = None,
) -> Compressed:
    """`W` with `pre_values[i]` added to each entry `(i, j)` whose column `j` spiked.

    It is otherwise like `update_on_pre`. It reads every index of a `CSR`, unless that is prepared.

    >>> W = CSR.fromdense([[1.0, 2.0], [9.0, 0.0]])
    >>> update_on_post(W, [True, False], [0.5, -4.0]).data.tolist()
    [1.5, 2.0, 5.0]
    """
    return _updated(W, post_spikes, pre_values, bounds, on_post=True)


def _updated(W: Compressed, spikes: Any, values: Any, bounds: Any, on_post: bool) -> Compressed:
    if not isinstance(W, CSR | CSC):
        raise TypeError(f"W must be a jax_ops.CSR or CSC, got {type(W).__name__}")
    stored = W._operator(on_right=on_post)
    if not is_float(stored.data):
        raise TypeError(f"W must have float weights, got dtype {stored.dtype}")
    names = ("post_spikes", "pre_values") if on_post else ("pre_spikes", "post_values")
    spikes, values = CheckedSpikes.of(names[0], spikes, stored.shape[0]), as_array(names[1], values)
    if values.shape not in (shapes := ((), stored.shape[1:], (*spikes.batch, stored.shape[1]))):
        raise ValueError(f"{names[1]} must have shape {shapes[2]}, got {values.shape}")
    real = sum_dtype(stored.dtype)
    fired = spikes.values if spikes.is_packed or spikes.values.dtype == bool else spikes.values != 0
    fired = to_jax(names[0], fired)
    leaves, tree = jax.tree.flatten(stored.structure)
    # A `jit` around the primitive would hide earlier products from `after_readers`.
    run = _update_batch if spikes.batch else _update
    values = broadcast_beside(to_jax(names[1], values, real), shapes[2], fired, len(spikes.batch))
    ends = as_interval("bounds", (None, None) if bounds is None else bounds, real, may_be_open=True)
    before, params = jnp.broadcast_to(stored.data, W.nnz), {"tree": tree, "by_row": stored.scatter}
    data = run(before, values, ends, fired, *leaves, **params)
    if is_traced(spikes.values) and is_float(spikes.values):
        data = _through_spikes(tree, stored.scatter, data, spikes.values, values, ends, *leaves)
    return W.with_data(data)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _through_spikes(tree: Any, by_row: bool, updated: jax.Array, *_: jax.Array) -> jax.Array:
    """The updated weights, differentiated as if each spike scaled the change that it makes."""
    return updated


@partial(_through_spikes.defjvp, symbolic_zeros=True)
def _through_spikes_jvp(tree: Any, by_row: bool, primals: Any, tangents: Any) -> Any:
    (updated, _, values, bounds, *leaves), (d_updated, d_spikes) = primals, tangents[:2]
    terms = [None if isinstance(d_updated, SymbolicZero) else d_updated]
    if not isinstance(d_spikes, SymbolicZero):
        sides = (d_spikes.astype(values.dtype), values)[:: 1 if by_row else -1]
        change = outer(tree.unflatten(leaves), *sides, events_are_rows=by_row, dtype=values.dtype)
        low, high = bounds.astype(updated.dtype)
        terms.append(jnp.where((low < updated) & (updated < high), change.astype(updated.dtype), 0))
    tangent = total(terms)
    return _through_spikes(tree, by_row, *primals), d_updated if tangent is None else tangent


def _native(
    platform: str,
    data: jax.Array,
    values: jax.Array,
    bounds: jax.Array,
    spikes: jax.Array,
    *leaves: jax.Array,
    tokens: Sequence[jax.Array] = (),
    tree: Any,
    by_row: bool,
) -> jax.Array:
    structure = tree.unflatten(leaves)
    if 0 in (len(data), *structure.shape):
        return data
    sources, index = structure.shape[not by_row], structure.index
    matrix = structure.indices, structure.indptr, None
    if not by_row and index.has_view:
        matrix, by_row = (index.view_indices, index.view_indptr, index.view_positions), True
    inputs = [kernel_spikes(platform, spikes, sources), *unfused(platform, values), bounds, *matrix]
    return call_in_place(
        "csr_update", [*tokens, *inputs], data, tokens=len(tokens), sources=sources, by_row=by_row
    )


def _composed(
    data: jax.Array,
    values: jax.Array,
    bounds: jax.Array,
    spikes: jax.Array,
    *leaves: jax.Array,
    tree: Any,
    by_row: bool,
) -> jax.Array:
    """The same from other primitives, for a batch too. It writes every weight."""
    structure = tree.unflatten(leaves)

    def at_entries(fired: jax.Array, others: jax.Array) -> jax.Array:
        sides = (fired, others) if by_row else (others, fired)
        return outer(structure, *sides, events_are_rows=by_row, dtype=values.dtype)

    spikes = unpacked(spikes, structure.shape[not by_row])
    ever = jnp.any(spikes, axis=range(spikes.ndim - 1))
    is_touched = at_entries(ever, jnp.ones(values.shape[-1], bool)) != 0
    sums, (low, high) = data.astype(values.dtype) + at_entries(spikes, values), bounds
    # A NaN stays one, and a NaN bound makes one.
    sums = jnp.where((sums >= low) | jnp.isnan(sums), sums, low)
    sums = jnp.where((sums <= high) | jnp.isnan(sums), sums, high)
    return jnp.where(is_touched, sums.astype(data.dtype), data)


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], _: Any, **params: Any) -> Any:
    def of_floats(*floats: jax.Array) -> jax.Array:
        return _composed(*floats, *operands[3:], **params)

    floats = operands[:3]
    given = [jnp.zeros_like(x) if d is None else d for x, d in zip(floats, tangents, strict=False)]
    return jax.jvp(of_floats, tuple(floats), tuple(given))[1]


_update_batch = jax.jit(_composed, static_argnames=["tree", "by_row"], inline=True)
_update = Op(
    "csr_update",
    abstract=lambda data, *_, **params: data,
    native=_native,
    reference=_composed,
    jvp=_jvp,
    lower=after_readers,
)
