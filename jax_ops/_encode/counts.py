"""Spike counts: from activations, and shifted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ops._arrays import (
    as_array,
    as_floats,
    as_size,
    check_range,
    extremes,
    is_concrete,
    is_float,
    is_within,
    nan_unless,
    positive_range,
    sum_dtype,
    to_jax,
)
from jax_ops._encode.round import round_groups
from jax_ops._require import narrowed, require

MOST_COUNT = 2**31 - 1
LEAST_THRESHOLD = 1e-5
_COUNT_DTYPES = ["int8", "int16", "int32", "float16", "bfloat16", "float32", "float64"]


def dynamic_spikes(
    x: ArrayLike, k: ArrayLike = 3.0, *, max_count: int | None = None, dtype: DTypeLike = jnp.int32
) -> tuple[jax.Array, jax.Array]:
    """Signed spike counts and their threshold, so that `counts * threshold` is close to `x`.

    Along the last axis, `threshold = clip(mean|x| / k, 1e-5, 1e4)`, kept as an axis of size 1, in
    f32 (f64 for f64). `counts = x / threshold`, rounded half to even. A NaN or an infinity makes
    its row's threshold NaN.

    Args:
        k: About the mean size of a count.
        max_count: Raises a row's threshold as far as is needed to keep its counts within this, so
            that none is clipped. `dtype` implies its own maximum too.
        dtype: Of the counts. With a float, `counts * threshold` has the derivative of `x`.

    >>> counts, threshold = dynamic_spikes([0.5, -2.5, 0.0, 3.0])
    >>> counts.tolist(), threshold.tolist()
    ([1, -5, 0, 6], [0.5])
    """
    x = as_floats("x", x)
    if x.ndim == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    real = sum_dtype(x.dtype)
    k, dtype = as_k(k, real), _as_count_dtype(dtype)
    limit = count_limit(max_count, dtype, real)
    if x.shape[-1] == 0:
        return x.astype(dtype), jnp.full((*x.shape[:-1], 1), LEAST_THRESHOLD, real)
    counts, threshold = round_groups(
        x, k, group=x.shape[-1], limit=limit, floor=LEAST_THRESHOLD, dtype=dtype
    )
    return counts, threshold


def as_k(value: Any, real: np.dtype) -> jax.Array:
    k = as_array("k", value)
    if k.ndim != 0:
        raise ValueError(f"k must be a scalar, got shape {k.shape}")
    low, high, rule = positive_range(real)
    check_range("k", k, low, high, rule)
    converted = to_jax("k", k, real)
    return converted if is_concrete(k) else nan_unless(is_within(k, low, high), converted)


def _as_count_dtype(dtype: Any) -> np.dtype:
    try:
        known = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        known = None
    if known is None or known.name not in _COUNT_DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(_COUNT_DTYPES)}, got {dtype!r}")
    return known


def count_limit(max_count: int | None, dtype: np.dtype, real: np.dtype) -> float:
    """The largest count allowed, rounded down to one that both `dtype` and `real` hold exactly."""
    floats = [jnp.finfo(t) for t in (dtype, real) if jnp.issubdtype(t, jnp.floating)]
    limits = [int(float(info.max)) for info in floats]
    if jnp.issubdtype(dtype, jnp.integer):
        limits.append(np.iinfo(dtype).max)
    if max_count is not None:
        limits.append(as_size("max_count", max_count, 1, 2**63 - 1))
    limit = min(limits)
    lost_bits = max(0, limit.bit_length() - 1 - min(info.nmant for info in floats))
    return float(limit >> lost_bits << lost_bits)


def as_counts(value: Any, saturates: bool = False) -> jax.Array:
    """As int8, int16 or int32. Wider counts must fit, unless they are to saturate."""
    counts: Any = as_array("counts", value)
    if is_float(counts) and counts.size > 0:
        raise TypeError(f"counts must be integers, got dtype {counts.dtype}")
    for dtype in np.int8, np.int16, np.int32:
        if np.can_cast(counts.dtype, dtype):
            return to_jax("counts", counts, dtype)
    if saturates and counts.size > 0:
        counts = counts.clip(max(np.iinfo(counts.dtype).min, -MOST_COUNT - 1), MOST_COUNT)
    return narrowed("counts", counts, np.int32)


def shift_counts(counts: ArrayLike, mode: str) -> tuple[jax.Array, jax.Array]:
    """`shifted` and `zero`, both int32, such that `counts == shifted - zero`.

    Args:
        mode: "offset" lifts all counts by one scalar, just enough that none is negative. "half_up"
            gives `floor(counts / 2)`, with `zero = -ceil(counts / 2)`.

    >>> shifted, zero = shift_counts([-3, 0, 2], "offset")
    >>> shifted.tolist(), int(zero)
    ([0, 3, 5], 3)
    """
    if not isinstance(mode, str) or mode not in ("offset", "half_up"):
        raise ValueError(f"mode must be 'offset' or 'half_up', got {mode!r}")
    given = as_array("counts", counts)
    counts = as_counts(given).astype(np.int32)
    if mode == "half_up":
        return counts >> 1, (counts >> 1) - counts
    if given.size > 0 and is_concrete(given):
        least, greatest = extremes(given)
        if max(greatest, 0) - min(least, 0) > MOST_COUNT:
            raise ValueError(f"counts from {least} to {greatest} do not fit int32 once shifted")
    zero = -counts.min(initial=0)
    if given.dtype.itemsize > 2 and not is_concrete(given):
        fits = (zero >= 0) & (counts.max(initial=0) <= MOST_COUNT - zero)
        zero = require(fits, "counts span more than int32, so do not fit it once shifted", zero)
    return counts + zero, zero
