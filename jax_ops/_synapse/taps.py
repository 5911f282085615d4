"""A delay between whole steps, as a few whole ones that share its spike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import is_within, nan_unless


class Taps(NamedTuple):
    """A triangle of half-width `width` around each delay, cut off at slots `least` and `most`."""

    delays: jax.Array
    width: Any
    least: int
    most: int

    def at(self, tap: Any) -> tuple[jax.Array, jax.Array]:
        """Its slots and its shares, for a tap below `2 * width`. A bad delay has a share of NaN."""
        width, least, most = self[1:]
        is_valid = is_within(self.delays, least, most) & (width > 0.5) & jnp.isfinite(width)
        delays = jnp.where(is_valid, self.delays, least)
        whole = jnp.clip(jnp.floor(delays), least, max(most - 1, least))
        part = delays - whole
        # A slot at the foot of the triangle counts on one side, so that a whole delay has a slope.
        before = jnp.where(part < 1, jnp.ceil(width - part), jnp.floor(width - part) + 1)
        after = jnp.where(part < 1, jnp.floor(width + part), jnp.ceil(width + part) - 1)
        before, after = jnp.minimum(before, whole + 1 - least), jnp.minimum(after, most - whole)
        total = before * (width - part - (before - 1) / 2) + after * (
            width + part - (after + 1) / 2
        )
        offset = tap + 1 - before
        height = jnp.where(offset > 0, width + part - offset, width - part + offset)
        shares = jnp.where(offset > after, 0, height / total)
        slots = jnp.where(is_valid, jnp.minimum(whole + offset, most), least)
        # The sum gives a bad delay NaN for a derivative too.
        shares = nan_unless(is_valid, shares + 0 * self.delays)
        return slots.astype(np.min_scalar_type(most)), shares
