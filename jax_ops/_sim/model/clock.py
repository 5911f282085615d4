"""The time step, and how linear equations are integrated over it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, check_range, is_traced
from jax_ops._pickling import Pickled
from jax_ops._sim.model import noise
from jax_ops._surrogate import with_slope

Variables = dict[str, Any]
Slopes = Callable[[Variables], Variables]

METHODS = ("exact", "euler")
# A time that is meant as a whole or a half number of steps may be a few float32 roundings short.
_SLACK = 2.0**-21


@dataclass(frozen=True)
class Clock(Pickled):
    """What a model's `update` knows of time. `dt` is in ms, and rates are in 1/ms."""

    dt: float
    method: str
    _draws: noise.Draws | None = field(default=None, init=False, repr=False, compare=False)

    def span(self, rate: Any) -> Any:
        """What to multiply `dx/dt` by, for one step of an `x` that relaxes at this rate."""
        if self.method == "euler":
            return self.dt
        return self.dt * exprel(jnp.asarray(-self.dt * rate))

    def decay(self, rate: Any) -> Any:
        """The share of a decaying value that is left after one step."""
        return 1 - self.dt * rate if self.method == "euler" else jnp.exp(-self.dt * rate)

    def steps_within(self, duration: Any) -> Any:
        """How many whole steps fit a duration in ms, as Brian2 counts a refractory period."""
        return jnp.floor(duration * steps_per_ms(self.dt) + 1e-3)

    def held(self, rate: Any, leak_rate: Any) -> Any:
        """The constant input that moves a leaky membrane as far as one that decays from 1."""
        if self.method == "euler":
            return 1.0
        slower = jnp.where(rate < leak_rate, rate, leak_rate)
        faster = jnp.where(rate < leak_rate, leak_rate, rate)
        return self.decay(slower) * self.span(faster - slower) / self.span(leak_rate)

    def exponential_euler(self, slopes: Slopes, state: Variables) -> Variables:
        """One step of `d state / dt = slopes(state)`, with each variable linear in itself.

        It is stable for stiff equations, such as those of gates. Variables with no slope are kept.
        """
        after = dict(state)
        for name, slope in _checked(slopes, state).items():

            def alone(x: Any, name: str = name) -> Any:
                return jnp.asarray(slopes(state | {name: x})[name], x.dtype)

            x = jnp.asarray(state[name], jnp.result_type(state[name], 1.0))
            growth = jax.jvp(alone, [x], [jnp.ones_like(x)])[1]
            after[name] = x + slope * (self.dt * exprel(self.dt * growth))
        return after

    def runge_kutta(self, slopes: Slopes, state: Variables) -> Variables:
        """The same by the classical method of fourth order."""

        def moved(time: float, slope: Variables) -> Variables:
            return state | {name: state[name] + time * x for name, x in slope.items()}

        stages = [_checked(slopes, state)]
        for share in 0.5, 0.5, 1:
            stages.append(slopes(moved(share * self.dt, stages[-1])))
        return moved(self.dt / 6, jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, *stages))

    def normal(self) -> jax.Array:
        """A standard normal number, another for each call, step, and neuron or edge."""
        return self._drawn(noise.normal)

    def uniform(self) -> jax.Array:
        """The same, between 0 and 1."""
        return self._drawn(noise.uniform)

    def _drawing(self, draws: noise.Draws) -> "Clock":
        """For one call of `update`."""
        clock = Clock(self.dt, self.method)
        vars(clock).update(_draws=draws)
        return clock

    def _drawn(self, distribution: Callable[..., jax.Array]) -> jax.Array:
        if self._draws is None:
            raise TypeError(
                "only the clock that a network gives to a neuron or a hook draws random numbers"
            )
        return distribution(self._draws.word(), self._draws.dtype)


def _checked(slopes: Slopes, state: Variables) -> Variables:
    found = slopes(dict(state))
    if not isinstance(found, dict) or not set(found) <= set(state):
        got = sorted(found) if isinstance(found, dict) else type(found).__name__
        raise TypeError(f"slopes must return a dict of some of {sorted(state)}, got {got}")
    return found


@jax.custom_jvp
def exprel(x: jax.Array) -> jax.Array:
    """`(exp(x) - 1) / x`, whose derivative by the quotient rule would cancel near 0."""
    divisor = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1, jnp.expm1(divisor) / divisor)


@exprel.defjvp
def _exprel_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    (x,), is_near = primals, jnp.abs(primals[0]) < 0.5
    near, far, series = jnp.where(is_near, x, 0), jnp.where(is_near, 1, x), jnp.zeros_like(x)
    for k in reversed(range(16 if x.dtype == np.float64 else 9)):
        series = series * near + (k + 1) / math.factorial(k + 2)
    slope = jnp.where(is_near, series, (jnp.exp(far) - exprel(far)) / far)
    return exprel(x), slope * tangents[0]


def steps_per_ms(dt: float) -> float:
    """Times it, a delay rounds to its nearest step, and up from halfway, as in Brian2."""
    return (1 + _SLACK) / dt


def fractional_steps(delays: Any, dt: float, most: int) -> jax.Array:
    """A delay that is meant as one step, or as `most`, is that."""
    steps = jnp.asarray(delays, jnp.result_type(delays, float)) / dt
    bounded = jnp.clip(steps, 1, most)
    return with_slope(
        jnp.where(abs(steps - bounded) <= _SLACK * bounded, bounded, steps), steps, 1.0
    )


def nearest_steps(duration: float, dt: float) -> int:
    """The same rule, for a duration of any length."""
    steps = duration / dt
    return math.floor(steps + min(steps * _SLACK, 2.0**-6) + 0.5)


def as_time(name: str, value: Any, least: float = 1e-9) -> float:
    if is_traced(value) or (time := as_array(name, value)).ndim:
        raise TypeError(f"{name} must be a concrete number, in ms, got {value!r}")
    check_range(name, time, least, 1e12, f"must be from {least:g} to 1e12 ms")
    return float(time)
