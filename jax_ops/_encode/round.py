"""The primitive behind dynamic spikes and INT8: rounding to multiples of a threshold.

Its operands are `x` and the scalar `k`, and its results the counts and the thresholds. The last
axis is cut into groups of `group`. A group's threshold is NaN if a value is not finite, and else
`max(min(mean|x| / k, 1e4), floor, max|x| / limit)`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import is_float, nan_unless
from jax_ops._bridge import call
from jax_ops._primitive import Op
from jax_ops._rules import aval_like
from jax_ops._sharding.batch import Batch


def count_groups(width: int, group: int) -> int:
    return -(-width // group)


def spread(per_group: jax.Array, group: int, width: int) -> jax.Array:
    """Gives each value along the last axis its group's."""
    return jnp.repeat(per_group, min(group, max(width, 1)), axis=-1)[..., :width]


def _abstract(x: Any, k: Any, *, group: int, dtype: np.dtype, **_: Any) -> list[Any]:
    thresholds = (*x.shape[:-1], count_groups(x.shape[-1], group))
    return [x.update(dtype=dtype, weak_type=False), aval_like(x, thresholds, k.dtype)]


def _native(
    platform: str,
    x: jax.Array,
    k: jax.Array,
    *,
    group: int,
    limit: float,
    floor: float,
    dtype: np.dtype,
) -> list[jax.Array]:
    results = _abstract(jax.typeof(x), k, group=group, dtype=dtype)
    scalars = k, jnp.asarray(limit, k.dtype), jnp.asarray(floor, k.dtype)
    return call("round_groups", [x, *scalars], results, group=group)


def _thresholds(x: jax.Array, k: jax.Array, *, group: int, limit: float, floor: float) -> jax.Array:
    width = x.shape[-1]
    groups = count_groups(width, group)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, groups * group - width)]
    sizes = jnp.pad(jnp.abs(x.astype(k.dtype)), padding).reshape(*x.shape[:-1], groups, group)
    lengths = np.minimum(group, width - group * np.arange(groups)).astype(k.dtype)
    mean, largest = sizes.sum(-1) / jnp.broadcast_to(lengths, sizes.shape[:-1]), sizes.max(-1)
    typical = jnp.minimum(mean / k, 1e4)
    thresholds = jnp.maximum(jnp.maximum(typical, floor), largest / limit)
    return nan_unless(jnp.isfinite(largest) & ~jnp.isnan(mean), thresholds)


def reference(
    x: jax.Array, k: jax.Array, *, group: int, limit: float, floor: float, dtype: np.dtype
) -> list[jax.Array]:
    thresholds = _thresholds(x, k, group=group, limit=limit, floor=floor)
    quotients = x.astype(k.dtype) / spread(thresholds, group, x.shape[-1])
    return [jnp.round(jnp.clip(quotients, -limit, limit)).astype(dtype), thresholds]


# The thresholds t have their exact derivative. Float counts c take the one that makes c t follow x:
# from dc t + c dt = dx, dc = (dx - c dt) / t.
def _jvp(
    operands: Sequence[jax.Array],
    tangents: Sequence[Any],
    results: list[jax.Array],
    *,
    group: int,
    limit: float,
    floor: float,
    dtype: np.dtype,
) -> list[jax.Array | None]:
    counts, thresholds = results
    dx, dk = (
        jnp.zeros_like(x) if t is None else t for x, t in zip(operands, tangents, strict=True)
    )
    formula = partial(_thresholds, group=group, limit=limit, floor=floor)
    _, d_thresholds = jax.jvp(formula, tuple(operands), (dx, dk))
    if not is_float(counts):
        return [None, d_thresholds]
    t, dt = (spread(values, group, counts.shape[-1]) for values in (thresholds, d_thresholds))
    d_counts = (dx.astype(t.dtype) - counts.astype(t.dtype) * dt) / t
    return [d_counts.astype(dtype), d_thresholds]


round_groups = Op(
    "round_groups",
    abstract=_abstract,
    native=_native,
    reference=reference,
    jvp=_jvp,
    split=lambda x, k, **_: Batch.of(x.ndim - 1, [0], [0, 0]),
    multiple_results=True,
)
