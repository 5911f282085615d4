"""Finds where peaks lie between samples, and the filters that move them onto one."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import real_dtype
from jax_ops._native import layout
from jax_ops._sharding.explicit import explicit_sharding

# The samples that a filter reads on each side.
REACH = layout("moments", "TAPS") // 2


def peak_shifts(traces: jax.Array, times: jax.Array, channels: jax.Array) -> jax.Array:
    """The vertex of the parabola through three samples, within half a sample of the middle one.

    It is 0 where they are on a line, or not finite.
    """
    samples = traces.at[times[:, None] + np.arange(-1, 2)[None], channels[:, None]].get(
        mode="fill",
        fill_value=0,
        wrap_negative_indices=False,
        out_sharding=explicit_sharding(times),
    )
    samples = samples.astype(real_dtype(traces.dtype))
    early, middle, late = jnp.where(jnp.isfinite(samples).all(1, keepdims=True), samples, 0).T
    bend = (early - middle) + (late - middle)
    shifts = (early - late) / jnp.where(bend == 0, 1, 2 * bend)
    return jnp.where(bend == 0, 0, jnp.clip(shifts, -0.5, 0.5))


def taps_for(shifts: jax.Array) -> jax.Array:
    """A sinc under a Hann window, which gives the signal so much later. Each sums to 1."""
    distances = jnp.arange(-REACH, REACH + 1, dtype=shifts.dtype)[None] - shifts[:, None]
    taps = jnp.sinc(distances) * (1 + jnp.cos(distances * (np.pi / (REACH + 0.5))))
    return taps / taps.sum(1, keepdims=True)


def peak_channels(templates: jax.Array, before: int) -> jax.Array:
    """The column of each in which the sample `before` lies farthest from the window's mean."""
    heights = jnp.abs(templates[:, before] - templates.mean(1))
    return jnp.argmax(jnp.where(jnp.isfinite(heights), heights, -1), axis=1).astype(np.int32)
