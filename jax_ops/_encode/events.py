"""From lists of events to counts on a grid."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import MAX_AXIS, as_array, as_integers, as_size, check_range, is_traced, to_jax
from jax_ops._require import narrowed, within
from jax_ops._rules import over_batch

# A time that is meant as the start of a step may be a few float32 roundings short of it.
_SLACK = 2.0**-21


def bin_events(times: ArrayLike, units: ArrayLike, steps: int, size: int, dt: float) -> jax.Array:
    """Each unit's events in each of the first `steps` steps, as int32 `[..., steps, size]`.

    Args:
        times: `[..., events]`, from 0, in the unit of `dt`.
        units: Of the same shape, below `size`. A negative one is padding, whatever its time.

    >>> bin_events([0.0, 0.25, 0.3, 0.0], [1, 0, 0, -1], steps=3, size=2, dt=0.125).tolist()
    [[0, 1], [0, 0], [2, 0]]
    """
    times, units = as_array("times", times), as_integers("units", units, "numbers of units")
    steps, size = as_size("steps", steps, 0, 2**20), as_size("size", size, 0, MAX_AXIS)
    if times.shape != units.shape or not times.ndim:
        raise ValueError(
            f"times and units must share a shape with an axis, got {times.shape} and {units.shape}"
        )
    if is_traced(dt) or (step := as_array("dt", dt)).ndim:
        raise TypeError(f"dt must be a concrete number, got {dt!r}")
    check_range("dt", step, 1e-30, 1e30, "must be positive")
    if steps * size > MAX_AXIS:
        raise ValueError(f"steps times size may be at most {MAX_AXIS}, got {steps * size}")
    units = narrowed(
        "units", within("units", units, -np.inf, size - 1, f"must be below {size}"), np.int32
    )
    xp = jnp if is_traced(times) or is_traced(units) else np
    real = np.float64 if xp is np else jnp.result_type(float)
    times = within(
        "times",
        xp.where(xp.asarray(units) < 0, 0, xp.asarray(times).astype(real)),
        0,
        np.inf,
        "must not be negative",
    )
    places = xp.minimum(times * ((1 + _SLACK) / float(step)), steps).astype(np.int32)

    def count(places: jax.Array, units: jax.Array) -> jax.Array:
        grid = jnp.zeros((steps, size), np.int32)
        return (
            grid.at[places, jnp.where(units < 0, size, units)].add(1, mode="drop")
            if grid.size
            else grid
        )

    return over_batch(count, [to_jax("times", places), units], [1, 1])
