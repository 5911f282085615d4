"""Neuron models. Each is written once, here, for `step`, the CPU and the GPU alike."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, check_range
from jax_ops._sim.clock import Clock
from jax_ops._sim.node import Model, Parameter, static
from jax_ops._surrogate import Surrogate, spike

Variables = dict[str, Any]


class Drive(NamedTuple):
    """All that reaches a neuron in one step. At `v`, its input is `current - conductance * v`."""

    current: Any = 0.0
    conductance: Any = 0.0
    jump: Any = 0.0  # Of `v`, from delta synapses.


class Neuron(Model):
    """The base of neuron models. A subclass is a dataclass of parameters, with two methods.

    Write `update` for one neuron, in scalar `jax.numpy`. `Network.run` compiles it into its
    kernels, and `Network.step` maps it over the population.

    >>> class Counter(Neuron):
    ...     period: float = 3.0
    ...     def initial(self):
    ...         return {"count": 0.0}
    ...     def update(self, state, drive, clock):
    ...         fired = state["count"] + 1 >= self.period
    ...         return {"count": jnp.where(fired, 0.0, state["count"] + 1)}, fired
    """

    def initial(self) -> Variables:
        """The name and the starting value of each variable."""
        raise NotImplementedError(f"{type(self).__name__} must define initial(self)")

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        """The variables after one step, and the spike: a bool, or 0 or 1 from `jax_ops.spike`."""
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, state, drive, clock)"
        )

    def leak_rate(self) -> Any:
        """How fast the membrane relaxes, in 1/ms, so that synapses can be integrated exactly."""
        return 0.0


class LIF(Neuron):
    """Leaky integrate-and-fire: `tau dv/dt = rest - v + resistance * input`.

    It fires where `v > threshold`. `v` then stays at `reset`, deaf to delta synapses, until
    `refractory` ms after the start of that step. The variable `wait` counts the steps left.
    """

    tau: Parameter = 20.0
    rest: Parameter = -65.0
    threshold: Parameter = -50.0
    reset: Parameter = -65.0
    refractory: Parameter = 0.0
    resistance: Parameter = 1.0
    surrogate: str | Surrogate = static(default="superspike")

    def __post_init__(self) -> None:
        super().__post_init__()
        refractory = as_array("refractory", self.refractory)
        check_range("refractory", refractory, 0, np.inf, "must not be negative")

    def initial(self) -> Variables:
        return {"v": self.rest, "wait": 0.0}

    def leak_rate(self) -> Any:
        return 1 / self.tau

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        v, wait = state["v"], state["wait"]
        pull = self.rest - v + self.resistance * (drive.current - drive.conductance * v)
        span = clock.span((1 + self.resistance * drive.conductance) / self.tau)
        is_free = wait <= 0
        v = jnp.where(is_free, v + pull * (span / self.tau) + drive.jump, v)
        fired = is_free * spike(v - self.threshold, self.surrogate)
        pause = jnp.maximum(jnp.round(self.refractory / clock.dt) - 1, 0)
        return {
            "v": jnp.where(fired > 0, self.reset, v),
            "wait": jnp.where(fired > 0, pause, jnp.maximum(wait - 1, 0)),
        }, fired


class AdaptiveLIF(LIF):
    """An `LIF` whose input is less a current `w`, with `tau_w dw/dt = coupling * (v - rest) - w`.

    Each spike adds `increment` to `w`. Within a step, `v` and `w` see each other as constant.
    """

    tau_w: Parameter = 100.0
    coupling: Parameter = 0.0
    increment: Parameter = 1.0

    def initial(self) -> Variables:
        return {**super().initial(), "w": 0.0}

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        w = state["w"]
        after, fired = super().update(state, drive._replace(current=drive.current - w), clock)
        pull = self.coupling * (state["v"] - self.rest) - w
        w = w + pull * (clock.span(1 / self.tau_w) / self.tau_w)
        return {**after, "w": w + self.increment * fired}, fired


class Izhikevich(Neuron):
    """`dv/dt = 0.04 v^2 + 5 v + 140 - u + input` and `du/dt = a (b v - u)`, by Euler steps.

    Above `peak`, `v` becomes `c` and `u` grows by `d`. The defaults are the regular-spiking cell of
    Izhikevich (2003).
    """

    a: Parameter = 0.02
    b: Parameter = 0.2
    c: Parameter = -65.0
    d: Parameter = 8.0
    peak: Parameter = 30.0
    surrogate: str | Surrogate = static(default="superspike")

    def initial(self) -> Variables:
        return {"v": self.c, "u": self.b * self.c}

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        v, u = state["v"], state["u"]
        slope = (0.04 * v + (5 - drive.conductance)) * v + (140 + drive.current) - u
        v, u = v + clock.dt * slope + drive.jump, u + clock.dt * self.a * (self.b * v - u)
        fired = spike(v - self.peak, self.surrogate)
        return {"v": jnp.where(fired > 0, self.c, v), "u": u + self.d * fired}, fired


class Relay(Neuron):
    """Fires in each step in which its input is positive: it turns an input into spikes."""

    def initial(self) -> Variables:
        return {}

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        return {}, drive.current + drive.jump > 0
