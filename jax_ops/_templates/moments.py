"""Counts, means and second central moments, and how they combine."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import (
    MAX_AXIS,
    as_array,
    as_size,
    is_float,
    is_integer,
    nan_unless,
    sum_dtype,
    to_jax,
)
from jax_ops._pickling import Pickled
from jax_ops._require import narrowed


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Moments(Pickled):
    """Statistics of segments, as a pytree. An empty segment has zeros.

    Attributes:
        count: Integers `[..., segments]`.
        mean: `[..., segments, *shape]`.
        m2: The sum of squared distances from the mean, of the same shape.
        remainder: What rounding took from `mean`, which keeps merges from drifting. None is zero.
    """

    __module__ = "jax_ops"
    count: Any
    mean: Any
    m2: Any
    remainder: Any = None

    def var(self, ddof: int = 0) -> jax.Array:
        """`m2 / (count - ddof)`. It is 0 for an empty segment, and NaN for 1 to `ddof` items."""
        own, ddof = _checked("moments", self), as_size("ddof", ddof, 0, MAX_AXIS)
        count = per_value(own.count, own.mean)
        variance = own.m2 / jnp.maximum(count - ddof, 1).astype(own.m2.dtype)
        return nan_unless((count > ddof) | (count == 0), variance)

    def std(self, ddof: int = 0) -> jax.Array:
        """The root of `var`. Where that is 0, so is the derivative."""
        variance = self.var(ddof)
        return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def per_value(array: jax.Array, values: jax.Array) -> jax.Array:
    """With axes added at its end, to broadcast against `values`."""
    return array.reshape(array.shape + (1,) * (values.ndim - array.ndim))


def _checked(name: str, moments: Any) -> Moments:
    if not isinstance(moments, Moments):
        raise TypeError(f"{name} must be Moments, got {type(moments).__name__}")
    count, mean = as_array(f"{name}.count", moments.count), as_array(f"{name}.mean", moments.mean)
    if not is_integer(count):
        raise TypeError(f"{name}.count must be integers, got dtype {count.dtype}")
    if mean.shape[: count.ndim] != count.shape:
        raise ValueError(
            f"{name}.mean must start with count's shape {count.shape}, got {mean.shape}"
        )

    def values(field: str) -> jax.Array:
        array = as_array(f"{name}.{field}", getattr(moments, field))
        if array.shape != mean.shape:
            raise ValueError(f"{name}.{field} must have shape {mean.shape}, got {array.shape}")
        return to_jax(field, array, sum_dtype(mean.dtype) if is_float(mean) else float)

    remainder = None if moments.remainder is None else values("remainder")
    count = narrowed(f"{name}.count", count, np.int64 if count.dtype.itemsize == 8 else np.int32)
    return Moments(count, values("mean"), values("m2"), remainder)


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of items together, by Chan's formula.

    A segment whose count passes the range of its integers gets NaN.

    >>> from jax_ops import segment_moments
    >>> both = merge_moments(segment_moments([1, 3], [0, 0], 1), segment_moments([8], [0], 1))
    >>> both.count.tolist(), both.mean.tolist(), both.m2.tolist()
    ([3], [4.0], [26.0])
    """
    a, b = _checked("a", a), _checked("b", b)
    if (a.count.shape, a.mean.shape) != (b.count.shape, b.mean.shape):
        raise ValueError(
            f"a and b must have the same shapes, got counts of {a.count.shape} and "
            f"{b.count.shape}, and means of {a.mean.shape} and {b.mean.shape}"
        )
    return _merged(a, b)


@jax.jit
def _merged(a: Moments, b: Moments) -> Moments:
    real, count = jnp.result_type(a.mean, b.mean), a.count + b.count
    a_low, b_low = (0 if x.remainder is None else x.remainder for x in (a, b))
    # The larger set's mean moves toward the other, so an empty set changes nothing.
    is_a = a.count >= b.count
    fewer, more = jnp.minimum(a.count, b.count), jnp.maximum(a.count, b.count)
    share = nan_unless(count >= 0, fewer.astype(real) / jnp.maximum(count, 1).astype(real))
    is_a, share, more = (per_value(x, a.mean) for x in (is_a, share, more.astype(real)))

    distance = (2 * is_a.astype(real) - 1) * ((b.mean - a.mean) + (b_low - a_low))
    base, step = jnp.where(is_a, a.mean, b.mean), distance * share
    shift = step + jnp.where(is_a, a_low, b_low)
    mean = base + shift
    added = mean - base
    remainder = lax.stop_gradient((base - (mean - added)) + (shift - added))
    return Moments(count, mean, a.m2 + b.m2 + step * more * distance, remainder)
