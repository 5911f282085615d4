"""Delta modulation. The primitive takes `x` as `[steps, *channels]`, and a threshold for each."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import as_array, as_floats, is_float, positive_range, sum_dtype, to_jax
from jax_ops._bridge import call
from jax_ops._primitive import Op
from jax_ops._require import within
from jax_ops._sharding.batch import Batch


def delta_code(x: ArrayLike, threshold: ArrayLike) -> jax.Array:
    """An int8 train, shaped like `x`, of the changes in signals whose first axis is time.

    A level starts at `x[0]`. In a step where the signal is at least `threshold` above or below it,
    the spike is 1 or -1, and the level moves by `threshold`. So `x[0] + threshold * cumsum(train)`
    follows any signal that changes by no more than that in a step.

    Args:
        threshold: Positive, and broadcast against one step of `x`.

    >>> delta_code([0.0, 0.6, 1.2, 1.3, -1.0, -1.0], 1.0).tolist()
    [0, 0, 1, 0, -1, -1]
    """
    given, threshold = as_array("x", x), as_array("threshold", threshold)
    if given.ndim == 0:
        raise ValueError("x must have time as its first axis, got a scalar")
    real = sum_dtype(jax.dtypes.canonicalize_dtype(given.dtype if is_float(given) else float))
    huge = float(np.finfo(real).max)
    x = as_floats("x", within("x", given, -huge, huge, "must be finite"))
    threshold = within("threshold", threshold, *positive_range(real))
    try:
        thresholds = jnp.broadcast_to(to_jax("threshold", threshold, real), x.shape[1:])
    except ValueError:
        raise ValueError(
            f"threshold must broadcast to a step of x, {x.shape[1:]}, got {threshold.shape}"
        ) from None
    return delta(x.astype(real), thresholds)


def _abstract(x: Any, _: Any) -> Any:
    return x.update(dtype=np.dtype(np.int8), weak_type=False)


def _native(platform: str, x: jax.Array, thresholds: jax.Array) -> jax.Array:
    inputs = x.reshape(len(x), thresholds.size), thresholds.ravel()
    return call("delta_code", inputs, _abstract(*map(jax.typeof, inputs))).reshape(x.shape)


def reference(x: jax.Array, thresholds: jax.Array) -> jax.Array:
    def follow(level: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        up, down = value - level >= thresholds, level - value >= thresholds
        spikes = up.astype(np.int8) - down.astype(np.int8)
        return jnp.where(spikes != 0, level + spikes.astype(x.dtype) * thresholds, level), spikes

    return lax.scan(follow, x[0], x)[1] if len(x) else x.astype(np.int8)


delta = Op(
    "delta_code",
    abstract=_abstract,
    native=_native,
    reference=reference,
    split=lambda x, thresholds: Batch.of(thresholds.ndim, [1, 0], [1]),
)
