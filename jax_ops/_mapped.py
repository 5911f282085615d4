"""The rules of `vmap` as a primitive, for an op that cannot take the mapped axis itself.

Such an op runs in a loop, and a loop over a sharded axis would gather it. So on a mesh the loop is
made only when the operands are one device's share. An op may then have a kernel in its place.
 `axes` is 0 or None for each operand.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._bound import Bound, of_one
from jax_ops._jax import Rule, UndefinedPrimal, is_undefined_primal
from jax_ops._rules import Axes, aval_like, mapped_first
from jax_ops._sharding.batch import Batch, Places


def leading(axes: Axes) -> Axes:
    """What `axes` become by `mapped_first`."""
    return tuple(None if axis is None else 0 for axis in axes)


def run(*operands: jax.Array, inner: Bound, axes: Axes) -> list[jax.Array]:
    def one(slices: dict[int, jax.Array]) -> list[jax.Array]:
        return inner(*(slices.get(i, whole) for i, whole in enumerate(operands)))

    mapped = {i: x for i, x in enumerate(operands) if axes[i] == 0}
    return inner.join(operands, axes) or lax.map(one, mapped)


def native(platform: str, *operands: jax.Array, inner: Bound, axes: Axes) -> list[jax.Array]:
    return inner.mapped(platform, operands, axes) or run(*operands, inner=inner, axes=axes)


def abstract(*avals: Any, inner: Bound, axes: Axes) -> list[Any]:
    size = avals[axes.index(0)].shape[0]
    return [aval_like(x, (size, *x.shape), x.dtype) for x in inner.abstract(of_one(avals, axes))]


def split(*avals: Any, inner: Bound, axes: Axes) -> Batch:
    own = inner.split(of_one(avals, axes))

    def behind(places: Places, axis: int | None = 0) -> Places:
        return (axis, *(None if i is None else i + (axis == 0) for i in places))

    def combine(total: Rule, results: list[jax.Array], *operands: jax.Array) -> list[jax.Array]:
        return jax.vmap(partial(own.combine, total), (0, *axes))(results, *operands)

    operands = own.operands + ((None,) * own.rank,) * (len(avals) - len(own.operands))
    return Batch((*map(behind, operands, axes),), (*map(behind, own.results),), combine)


def jvp(operands: Any, tangents: Any, results: Any, inner: Bound, axes: Axes) -> list[Any]:
    return jax.vmap(inner.jvp, (axes, axes, 0))(tuple(operands), tuple(tangents), results)


def transpose(cotangents: Any, *operands: Any, inner: Bound, axes: Axes) -> list[Any]:
    avals = [x.aval if is_undefined_primal(x) else jax.typeof(x) for x in operands]
    unknown = [UndefinedPrimal(aval) for aval in of_one(avals, axes)]

    def one(cotangents: list[jax.Array], known: Sequence[Any]) -> list[Any]:
        given = [unknown[i] if x is None else x for i, x in enumerate(known)]
        return inner.transpose(cotangents, given)

    known = tuple(None if is_undefined_primal(x) else x for x in operands)
    each = jax.vmap(one, (0, axes))(list(cotangents), known)
    return [x if x is None or axes[i] == 0 else x.sum(0) for i, x in enumerate(each)]


def batch(operands: Sequence[jax.Array], outer: Axes, inner: Bound, axes: Axes) -> Any:
    """The new axis goes inside the loop, if the op can take it."""

    def one(*operands: jax.Array) -> list[jax.Array] | None:
        batched = inner.batch(operands, leading(outer))
        return [jnp.moveaxis(x, batched[1], 0) for x in batched[0]] if batched else None

    loop = [None if axis is None else int(outer[i] is not None) for i, axis in enumerate(axes)]
    results = jax.vmap(one, loop)(*mapped_first(operands, outer))
    return results and (results, 1)
