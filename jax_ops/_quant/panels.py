"""Float products with INT8 weights, by XLA's own matmul on one panel of the weights at a time.

A panel is no larger than the activations and the output together, or than `_LEAST_VALUES`, which
keeps the loop short when there are few rows. `a` is `[..., in]` and `c` is `[..., out]`. Leading
axes are never merged, since one of them may be sharded.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._encode.round import count_groups, spread

_LEAST_VALUES = 1 << 18

# Takes the result so far, where a panel starts, and its size.
Step = Callable[[jax.Array | None, jax.Array | int, int], jax.Array]


def _over_panels(step: Step, vectors: jax.Array, values: jax.Array, axis: int = 0) -> jax.Array:
    rows = math.prod(vectors.shape[:-1])
    length, across = values.shape[axis], values.shape[1 - axis]
    # A quarter as many floats as there are inputs and outputs, with the panel's share of either.
    most = max(rows * (length + across) // 4, _LEAST_VALUES) // (across + rows)
    size = min(max(most // 64 * 64 or most, 1), length)
    first = (length - 1) % size + 1

    # Higher derivatives make each panel again instead of keeping them all.
    @jax.checkpoint
    def body(result: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        return step(result, start, size), None

    result = step(None, 0, first)
    if first == length:
        return result
    return lax.scan(body, result, jnp.arange(first, length, size))[0]


def _outputs(
    values: jax.Array, scales: jax.Array, group: int, start: jax.Array | int, size: int
) -> jax.Array:
    values, scales = (lax.dynamic_slice_in_dim(x, start, size) for x in (values, scales))
    return values.astype(scales.dtype) * spread(scales, group, values.shape[1])


def _place(
    result: jax.Array | None, part: jax.Array, start: jax.Array | int, axis: int, size: int
) -> jax.Array:
    if result is None:
        ends = [size - n if i == axis % part.ndim else 0 for i, n in enumerate(part.shape)]
        return jnp.pad(part, [(0, end) for end in ends])
    return lax.dynamic_update_slice_in_dim(result, part, start, axis)


def product(a: jax.Array, values: jax.Array, scales: jax.Array, group: int) -> jax.Array:
    """`a @ W.T`."""

    def by_outputs(result: jax.Array | None, start: jax.Array | int, size: int) -> jax.Array:
        part = a.astype(scales.dtype) @ _outputs(values, scales, group, start, size).T
        return _place(result, part, start, -1, len(values))

    def by_inputs(result: jax.Array | None, start: jax.Array | int, size: int) -> jax.Array:
        x, v = (
            lax.dynamic_slice_in_dim(y, start, size, -1).astype(scales.dtype) for y in (a, values)
        )
        part = x @ (v * scales[:, (start + jnp.arange(size)) // group]).T
        return part if result is None else result + part

    # The first holds all of `a` as floats, and the second a whole result.
    if a.dtype == scales.dtype or a.shape[-1] <= len(values):
        return _over_panels(by_outputs, a, values)
    return _over_panels(by_inputs, a, values, axis=1)


def input_gradient(c: jax.Array, values: jax.Array, scales: jax.Array, group: int) -> jax.Array:
    """`c @ W`."""

    def step(result: jax.Array | None, start: jax.Array | int, size: int) -> jax.Array:
        part = lax.dynamic_slice_in_dim(c, start, size, -1)
        part @= _outputs(values, scales, group, start, size)
        return part if result is None else result + part

    return _over_panels(step, c, values)


def scale_gradient(c: jax.Array, a: jax.Array, values: jax.Array, group: int) -> jax.Array:
    """`(c.T @ a) * values`, summed over each group."""
    outputs, width = values.shape
    groups, leading = count_groups(width, group), [*range(a.ndim - 1)]

    def step(result: jax.Array | None, start: jax.Array | int, size: int) -> jax.Array:
        panel = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        terms = jnp.tensordot(panel(c, axis=-1), a.astype(c.dtype), (leading, leading))
        terms *= panel(values).astype(c.dtype)
        terms = jnp.pad(terms, [(0, 0), (0, groups * group - width)])
        return _place(result, terms.reshape(size, groups, group).sum(-1), start, 0, outputs)

    return _over_panels(step, c, values)
