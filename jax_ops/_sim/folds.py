"""Loops of plain JAX over a number of items that is known only at run time, a chunk at a time.

A `visit` takes a carry, some numbers, and which of them are in use. It may read the arrays of
`closure`, which under `shard_map` decide how the carry varies.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._bits.pack import pack_bits
from jax_ops._rules import vary_together

Visit = Callable[[Any, jax.Array, jax.Array], Any]

_CHUNK = 512


def fold_over_range(
    count: jax.Array, visit: Visit, carry: Any, closure: Any, chunk: int = _CHUNK
) -> Any:
    """The numbers below `count`."""

    def advance(own: Any) -> Any:
        numbers = own[0] + jnp.arange(chunk, dtype=np.int32)
        return own[0] + chunk, visit(own[1], numbers, numbers < count)

    leaves, tree = jax.tree.flatten((jnp.zeros((), np.int32), carry))
    leaves = vary_together([*leaves, count, *jax.tree.leaves(closure)])[: len(leaves)]
    return lax.while_loop(lambda own: own[0] < count, advance, jax.tree.unflatten(tree, leaves))[1]


def _fold_over_runs(lengths: jax.Array, visit: Any, carry: Any, closure: Any, chunk: int) -> Any:
    """`visit` gets each item's run before its number, which is within that run."""
    ends = jnp.cumsum(lengths, dtype=np.int32)

    def located(carry: Any, numbers: jax.Array, is_used: jax.Array) -> Any:
        runs = jnp.minimum(jnp.searchsorted(ends, numbers, side="right"), len(ends) - 1)
        return visit(carry, runs, numbers - (ends - lengths)[runs], is_used)

    return fold_over_range(ends[-1], located, carry, closure, chunk)


def fold_over_groups(
    indptr: jax.Array,
    flags: jax.Array,
    group_of: Callable[[jax.Array], jax.Array],
    visit: Visit,
    carry: Any,
    closure: Any,
) -> Any:
    """The entries of a group for each flag that is set, where -1 is none."""
    # A running sum is slow, so flags are counted by words.
    words = pack_bits(flags)

    def visit_groups(carry: Any, places: jax.Array, ranks: jax.Array, is_used: jax.Array) -> Any:
        groups = group_of(32 * places + _set_bit(words[places], ranks))
        is_used &= groups >= 0
        groups = jnp.where(is_used, groups, 0)
        starts = indptr[groups]
        lengths = jnp.where(is_used, indptr[groups + 1] - starts, 0)

        def visit_entries(
            carry: Any, runs: jax.Array, numbers: jax.Array, is_used: jax.Array
        ) -> Any:
            return visit(carry, starts[runs] + numbers, is_used)

        return _fold_over_runs(lengths, visit_entries, carry, closure, _CHUNK)

    counts = lax.population_count(words).astype(np.int32)
    return _fold_over_runs(
        counts, visit_groups, carry, closure, min(_CHUNK, max(len(words) // 4, 32))
    )


def _set_bit(words: jax.Array, ranks: jax.Array) -> jax.Array:
    """The place of the set bit that has so many below it."""
    place = jnp.zeros_like(words)
    for width in 16, 8, 4, 2, 1:
        below = lax.population_count(words << 32 - (place + width)).astype(np.int32)
        place = jnp.where(below <= ranks, place + width, place)
    return place.astype(np.int32)
