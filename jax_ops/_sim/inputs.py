"""Input from outside a network."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_2x32

from jax_ops._arrays import MAX_AXIS, as_array, as_size, check_range, is_integer, to_jax
from jax_ops._sim.node import (
    Node,
    Parameter,
    as_parameter,
    check_finite,
    check_kind,
    check_sizes,
    static,
)
from jax_ops._sim.population import as_group

# Beyond this, the chance of no event is too small for a float32.
MAX_EVENTS_PER_STEP = 64


class Constant(Node):
    """A steady current: one number, or one for each neuron of `target`."""

    target: Any = static()
    current: Parameter

    def __post_init__(self) -> None:
        self._set(target=as_group("target", self.target))
        self._set(current=as_parameter("current", self.current))
        check_sizes("current", self.current, self.target.size)


class Poisson(Node):
    """Independent Poisson spikes for each neuron of `target`, which act in the step they fall in.

    Args:
        rate: In Hz. For 1,000 afferents of 8 Hz each, give 8,000.
        synapse: Its name, which may be left out if the target has only one.
    """

    target: Any = static()
    rate: Parameter
    weight: Parameter = 1.0
    synapse: str | None = static(default=None)

    def __post_init__(self) -> None:
        check_kind("synapse", self.synapse, str | None, "the name of a synapse")
        self._set(target=as_group("target", self.target))
        self._set(rate=as_parameter("rate", self.rate), weight=as_parameter("weight", self.weight))
        check_sizes("Poisson", self, self.target.size)
        check_range("rate", as_array("rate", self.rate), 0, np.inf, "must not be negative")


class Timed(Node):
    """An array over time, which is zero before its start and after its end.

    Args:
        values: `[time, target.size]`, or `[time]` for all alike.
        synapse: The name of a synapse that takes the values as weights of spikes. By default they
            are a current.
        hold: For how many steps each row applies.
        start: The step of the first row, on the state's clock.
    """

    target: Any = static()
    values: Any
    synapse: str | None = static(default=None)
    _: KW_ONLY
    hold: int = static(default=1)
    start: Any = 0

    def __post_init__(self) -> None:
        check_kind("synapse", self.synapse, str | None, "the name of a synapse")
        target, values = as_group("target", self.target), as_array("values", self.values)
        if values.ndim == 0 or values.shape[1:] not in ((), (target.size,)):
            raise ValueError(
                f"values must have shape (time,) or (time, {target.size}), got {values.shape}"
            )
        check_finite("values", values)
        start = as_array("start", self.start)
        if start.ndim or not is_integer(start):
            raise TypeError(f"start must be one integer, in steps, got {self.start!r}")
        self._set(
            target=target,
            values=to_jax("values", values),
            hold=as_size("hold", self.hold, 1, MAX_AXIS),
            start=to_jax("start", start, np.int32),
        )


Input = Constant | Poisson | Timed


def sample(timed: Timed, step: jax.Array, size: int, dtype: np.dtype) -> jax.Array:
    """Its values in one step, for a whole population."""
    if not len(timed.values):
        return jnp.zeros(size, dtype)
    since = step - timed.start
    row = timed.values.at[since // timed.hold].get(mode="fill", fill_value=0)
    row = jnp.where(since >= 0, row.astype(dtype), 0)
    return jnp.zeros(size, dtype).at[timed.target.start : timed.target.stop].set(row)


def poisson_terms(mean: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean count, and the chances of none and of some, which are NaN for a bad mean."""
    is_valid = (mean >= 0) & (mean <= MAX_EVENTS_PER_STEP * (1 + 1e-6))
    mean = jnp.where(is_valid, lax.stop_gradient(mean), np.nan)
    return mean, jnp.exp(-mean), -jnp.expm1(-mean)


def poisson_counts(
    mean: jax.Array, seed: jax.Array, stream: int, step: jax.Array, size: int
) -> jax.Array:
    """One step's events, drawn as the kernels draw them, so that a saved state resumes anywhere.

    Threefry gives neurons `2 i` and `2 i + 1` a word each, for the counter `(i, step)`. The
    distribution is inverted from its upper tail, where small uniform numbers are finest.
    """
    pairs = jnp.arange(-(-size // 2), dtype=np.uint32)
    counters = jnp.stack([pairs, jnp.broadcast_to(step.astype(np.uint32), pairs.shape)])
    bits = threefry_2x32((seed[0], seed[1] + np.uint32(stream)), counters).T.ravel()[:size]
    mean, chance, of_some = (jnp.broadcast_to(x, size) for x in poisson_terms(mean))

    def draw_next(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        k, counts, chance, rest = carry
        counts, chance = counts + (rest > 0), chance * (mean * (1 / k))
        is_open = (chance > 2.0**-32) | (k <= mean)
        return k + 1, counts, chance, jnp.where(is_open, rest - chance, 0)

    rest = of_some - bits.astype(mean.dtype) * 2.0**-32
    first: tuple[jax.Array, ...] = jnp.ones((), mean.dtype), rest * 0, chance + rest * 0, rest
    return lax.while_loop(lambda carry: jnp.any(carry[3] > 0), draw_next, first)[1]
