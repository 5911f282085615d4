"""The time step, and how linear equations are integrated over it."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jax_ops._arrays import as_array, check_range, is_traced

METHODS = ("exact", "euler")


@dataclass(frozen=True)
class Clock:
    """What a model's `update` knows of time. `dt` is in ms, and rates are in 1/ms."""

    dt: float
    method: str

    def span(self, rate: Any) -> Any:
        """What to multiply `dx/dt` by, for one step of an `x` that relaxes at this rate."""
        if self.method == "euler":
            return self.dt
        exponent = -self.dt * rate
        is_zero = exponent == 0
        divisor = jnp.where(is_zero, 1, exponent)
        return self.dt * jnp.where(is_zero, 1 + exponent / 2, jnp.expm1(divisor) / divisor)

    def decay(self, rate: Any) -> Any:
        """The share of a decaying value that is left after one step."""
        return 1 - self.dt * rate if self.method == "euler" else jnp.exp(-self.dt * rate)

    def held(self, rate: Any, leak_rate: Any) -> Any:
        """The constant input that moves a leaky membrane as far as one that decays from 1."""
        if self.method == "euler":
            return 1.0
        slower = jnp.where(rate < leak_rate, rate, leak_rate)
        faster = jnp.where(rate < leak_rate, leak_rate, rate)
        return self.decay(slower) * self.span(faster - slower) / self.span(leak_rate)


def as_time(name: str, value: Any, least: float = 1e-9) -> float:
    if is_traced(value) or (time := as_array(name, value)).ndim:
        raise TypeError(f"{name} must be a concrete number, in ms, got {value!r}")
    check_range(name, time, least, 1e12, f"must be from {least:g} to 1e12 ms")
    return float(time)
