"""Neuron models. Each is written once, here, for `step`, the CPU and the GPU alike."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_flag
from jax_ops._jax import eagerly
from jax_ops._sim.model.clock import Clock, Variables, exprel
from jax_ops._sim.model.node import NOT_NEGATIVE, POSITIVE, Model, Parameter, Range, static
from jax_ops._surrogate import Surrogate, slope_at, spike, with_slope

# In ms: what surrogates take as the time between a regular cell's spikes, and any cell's at most.
_REGULAR_INTERVAL, _LONGEST_INTERVAL = 50.0, 100.0
# In mV: where an Izhikevich cell rests, and from where it is sure to fire.
_RESTING, _UPSTROKE = -70.0, -40.0
# In mV: from a Hodgkin-Huxley cell's offset to where it is sure to fire.
_CLIMB = 10.0
# In mV/ms: a potential that moves more slowly lingers.
_LINGERING = 2.0


class Drive(NamedTuple):
    """All that reaches a neuron in one step. At `v`, its input is `current - conductance * v`."""

    current: Any = 0.0
    conductance: Any = 0.0
    jump: Any = 0.0  # Of `v`, from delta synapses.

    def of(self, synapse: str) -> "Drive":
        """The part that comes from the synapse of this name, or from a projection's `on_step`."""
        raise TypeError("only the drive that a network gives to update knows its parts")


class JoinedDrive(Drive):
    """What a network gives to `update`."""

    # A copy that JAX has made, as for `cond`, has none.
    parts: Mapping[str | None, Drive] | None = None

    def of(self, synapse: str) -> Drive:
        if self.parts is None:
            return super().of(synapse)
        try:
            return self.parts[synapse]
        except KeyError:
            names = sorted(name for name in self.parts if name is not None)
            raise ValueError(f"drive.of takes one of {names}, got {synapse!r}") from None

    def _replace(self, **changes: Any) -> "JoinedDrive":
        return _with_parts(super()._replace(**changes), self.parts)


def _with_parts(total: Drive, parts: Mapping[str | None, Drive] | None) -> JoinedDrive:
    drive = JoinedDrive(*total)
    drive.parts = parts
    return drive


def joined(parts: Mapping[str | None, Drive]) -> JoinedDrive:
    """The part of None comes from inputs."""
    return _with_parts(Drive(*(sum(x[1:], x[0]) for x in zip(*parts.values(), strict=True))), parts)


def alike(drive: Drive) -> JoinedDrive:
    """With itself as every part, to trace a model whose synapses do not matter."""
    return _with_parts(drive, defaultdict(lambda: drive))


class Neuron(Model):
    """The base of neuron models. A subclass is a dataclass of parameters, with two methods.

    Write `update` for one neuron, in scalar `jax.numpy`. `Network.run` compiles it into its
    kernels, and `Network.step` maps it over the population. It must use each part of its `Drive`
    that something feeds.

    >>> class Counter(Neuron):
    ...     period: float = 3.0
    ...     def initial(self):
    ...         return {"count": 0.0}
    ...     def update(self, state, drive, clock):
    ...         fired = state["count"] + 1 >= self.period
    ...         return {"count": jnp.where(fired, 0.0, state["count"] + 1)}, fired
    """

    def initial(self) -> Variables:
        """Each variable's name and first value. An integer stays one if `update` keeps it so."""
        raise NotImplementedError(f"{type(self).__name__} must define initial(self)")

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        """The variables after one step, and the spike: a bool, or a size such as `jax_ops.spike`'s
        0 or 1, which multiplies the weights."""
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, state, drive, clock)"
        )

    def leak_rate(self) -> Any:
        """How fast the membrane relaxes, in 1/ms, so that synapses can be integrated exactly."""
        return 0.0


def _mean_slope(x: Any, surrogate: str | Surrogate) -> jax.Array:
    return abs(jax.vmap(lambda x: slope_at(x, surrogate))(jnp.asarray(x))).mean()


# One compilation, where each operation would otherwise have its own.
_mean_named_slope = jax.jit(_mean_slope, static_argnums=1)


def _spike(above: Any, climb: Any, pace: Any, surrogate: str | Surrogate) -> Any:
    """For a neuron that is `above` its threshold, and makes `pace` of its `climb` to it in a step.

    It passes the surrogate's whole area on the way, in a number of steps that depends on `dt`. Each
    gets such a share that their sum is about the true slope of the rate.
    """
    above = jnp.asarray(above)
    below = (-(np.arange(64) + 0.5) / 64).astype(above.dtype)
    with eagerly(), jax.disable_jit(False):
        area = (_mean_named_slope if isinstance(surrogate, str) else _mean_slope)(below, surrogate)
    share, climb = jax.lax.stop_gradient((jnp.minimum(pace / area, 1), climb))
    return spike(above, lambda x: share / climb * slope_at(x / climb, surrogate))


def _felt(v: Any, upstroke: Any) -> Any:
    """On the upstroke, `v` is so sensitive that it would swamp all else in a derivative."""
    return jnp.where(v > upstroke, jax.lax.stop_gradient(v), v)


def _steadied(v: Any, before: Any, growth: Any, clock: Clock) -> Any:
    """`v`, whose derivative does not grow at the rate `growth` while it lingers.

    Between firing and falling back it is sensitive without bound, which would compound over spikes.
    """
    lingers = 1 / (1 + ((v - before) / (clock.dt * _LINGERING)) ** 2)
    share = jax.lax.stop_gradient(clock.dt * jnp.maximum(growth, 0) * lingers)
    return with_slope(v, v - share * before, 1.0)


def _upstroke_spike(
    before: Any,
    v: Any,
    upstroke: Any,
    peak: Any,
    climb: Any,
    clock: Clock,
    surrogate: str | Surrogate,
) -> Any:
    """It fires at its peak, and has the derivative of a spike where its upstroke starts."""
    sets_off = _spike(v - upstroke, climb, clock.dt / _REGULAR_INTERVAL, surrogate)
    return with_slope((v > peak).astype(v.dtype), sets_off, jnp.where(before > upstroke, 0.0, 1.0))


def _sped_up(fired: Any, speed: Any) -> Any:
    """For a cell whose rate grows faster than a regular one's.

    Only others see this slope. In the cell's own adaptation it would be unstable.
    """
    return with_slope(fired, fired, jax.lax.stop_gradient(jnp.clip(speed, 1, 6)))


class LI(Neuron):
    """A leaky integrator, which never fires: `tau dv/dt = rest - v + resistance * input`."""

    tau: Parameter = 20.0
    rest: Parameter = 0.0
    resistance: Parameter = 1.0

    def initial(self) -> Variables:
        return {"v": self.rest}

    def leak_rate(self) -> Any:
        return 1 / self.tau

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        return {"v": state["v"] + _leak(self, state["v"], drive, clock) + drive.jump}, False


def _leak(cell: "LI | LIF", v: Any, drive: Drive, clock: Clock) -> Any:
    """How far `v` moves in a step, without its jumps."""
    # No compiler may drop a product with 0.
    is_absent = type(drive.conductance) is float and drive.conductance == 0
    current = drive.current if is_absent else drive.current - drive.conductance * v
    pull = cell.rest - v + cell.resistance * current
    return pull * (clock.span((1 + cell.resistance * drive.conductance) / cell.tau) / cell.tau)


class LIF(Neuron):
    """Leaky integrate-and-fire: `tau dv/dt = rest - v + resistance * input`.

    It fires where `v > threshold`. `v` then stays at `reset`, deaf to delta synapses, until
    `refractory` ms after the start of that step, rounded down to whole steps. The variable `wait`
    counts the steps left. With `tau=inf`, only delta synapses move `v`.

    Args:
        soft_reset: Whether a spike takes `threshold - reset` off `v`, and so keeps the excess.
        surrogate: It takes the distance above threshold in units of `threshold - reset`.
    """

    tau: Parameter = 20.0
    rest: Parameter = -65.0
    threshold: Parameter = -50.0
    reset: Parameter = -65.0
    refractory: Parameter = 0.0
    resistance: Parameter = 1.0
    surrogate: str | Surrogate = static(default="superspike")
    soft_reset: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(soft_reset=as_flag("soft_reset", self.soft_reset))

    def _ranges(self) -> dict[str, Range]:
        return super()._ranges() | {"refractory": NOT_NEGATIVE}

    def initial(self) -> Variables:
        return {"v": self.rest, "wait": 0.0}

    def leak_rate(self) -> Any:
        return 1 / self.tau

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        v, wait = state["v"], state["wait"]
        is_free = wait <= 0
        # In derivatives, a little more waiting takes that share off the first free step.
        # Mapped over neurons, its value must be as many as its derivatives.
        one = np.ones((), jnp.result_type(wait))
        share = with_slope(jnp.where(is_free, one, one), wait, -1.0)
        moved = _leak(self, v, drive, clock)
        v = jnp.where(is_free, v + moved * share + drive.jump, v)
        drop = jnp.where(jnp.isinf(self.threshold - self.reset), 0, self.threshold - self.reset)
        fired = self._fired(state["v"], v, moved, jnp.where(drop > 0, drop, 1), clock)
        fired = is_free.astype(fired.dtype) * fired
        pause = jnp.maximum(clock.steps_within(self.refractory) - 1, 0)
        pause = with_slope(pause, self.refractory, 1 / clock.dt)
        return {
            "v": v - drop * fired if self.soft_reset else jnp.where(fired > 0, self.reset, v),
            "wait": jnp.where(fired > 0, pause, jnp.where(is_free, 0, wait - 1)),
        }, fired

    def _fired(self, before: Any, v: Any, moved: Any, climb: Any, clock: Clock) -> Any:
        pace = jnp.maximum(abs(moved) / climb, clock.dt / jnp.minimum(self.tau, _LONGEST_INTERVAL))
        return _spike(v - self.threshold, climb, pace, self.surrogate)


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
        pull = self.coupling * (self._adapts_to(state["v"]) - self.rest) - w
        w = w + pull * (clock.span(1 / self.tau_w) / self.tau_w)
        return {**after, "w": w + self.increment * fired}, fired

    def _adapts_to(self, v: Any) -> Any:
        return v


class AdEx(AdaptiveLIF):
    """An `AdaptiveLIF` with `sharpness * exp((v - onset) / sharpness)` added to `tau dv/dt`.

    A spike sets off at `onset`, and is cut at `threshold`. The defaults are those of Brette and
    Gerstner (2005), with currents in pA. The surrogate is centred on `onset + sharpness`.
    """

    tau: Parameter = 281 / 30
    rest: Parameter = -70.6
    threshold: Parameter = -40.4
    reset: Parameter = -70.6
    resistance: Parameter = 1 / 30
    tau_w: Parameter = 144.0
    coupling: Parameter = 4.0
    increment: Parameter = 80.5
    onset: Parameter = -50.4
    sharpness: Parameter = 2.0

    def _ranges(self) -> dict[str, Range]:
        return super()._ranges() | {"sharpness": POSITIVE, "resistance": POSITIVE}

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        # A higher power fires in this step all the same, but may overflow.
        power = jnp.minimum((state["v"] - self.onset) / self.sharpness, 40)
        upstroke = self.sharpness / self.resistance * jnp.exp(power)
        after, fired = super().update(
            state, drive._replace(current=drive.current + upstroke), clock
        )
        # The interval between spikes, at an input that alone would hold `v` at its threshold.
        adaptation = self.resistance * self.increment * self.tau_w
        interval = self.tau + jnp.nan_to_num(abs(adaptation / (self.threshold - self.reset)))
        return after, _sped_up(fired, 30 / interval)

    def _adapts_to(self, v: Any) -> Any:
        return _felt(v, self.onset + self.sharpness)

    def _fired(self, before: Any, v: Any, moved: Any, climb: Any, clock: Clock) -> Any:
        return _upstroke_spike(
            before, v, self.onset + self.sharpness, self.threshold, climb, clock, self.surrogate
        )


class HodgkinHuxley(Neuron):
    """The cell of Traub and Miles, as in the COBAHH network of Brette et al. (2007).

    Units are pF, nS, pA and mV. With the method "exact" it takes exponential Euler steps. It has no
    reset: it fires where `v > threshold`, but not again within `refractory` ms. The variable `age`
    is the time since it last rose through the threshold, and starts at 100 ms.

    A spike's derivative is the share by which its interval shrinks.

    Args:
        offset: The potential that the gates' rates are measured from, often written `V_T`.
        surrogate: For a cell whose `age` is 100 ms or more. It takes the distance above
            `offset + 10`, where a spike sets off, in units of 10 mV.
    """

    capacitance: Parameter = 200.0
    g_leak: Parameter = 10.0
    g_sodium: Parameter = 20_000.0
    g_potassium: Parameter = 6000.0
    rest: Parameter = -60.0
    sodium_reversal: Parameter = 50.0
    potassium_reversal: Parameter = -90.0
    offset: Parameter = -63.0
    threshold: Parameter = -20.0
    refractory: Parameter = 3.0
    surrogate: str | Surrogate = static(default="superspike")

    def _ranges(self) -> dict[str, Range]:
        others = dict.fromkeys(["g_leak", "g_sodium", "g_potassium", "refractory"], NOT_NEGATIVE)
        return super()._ranges() | others | {"capacitance": POSITIVE}

    def initial(self) -> Variables:
        return {"v": self.rest, "m": 0.0, "h": 1.0, "n": 0.0, "wait": 0.0, "age": _LONGEST_INTERVAL}

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        v, u, after = state["v"], state["v"] - self.offset, {}
        rates = {
            "m": (1.28 / exprel((13 - u) / 4), 1.4 / exprel((u - 40) / 5)),
            "h": (0.128 * jnp.exp((17 - u) / 18), 4 * jax.nn.sigmoid((u - 40) / 5)),
            "n": (0.16 / exprel((15 - u) / 5), 0.5 * jnp.exp((10 - u) / 40)),
        }
        for gate, (opening, closing) in rates.items():
            x, rate = state[gate], opening + closing
            after[gate] = x + (opening - rate * x) * clock.span(rate)
        channels = (
            (self.g_leak, self.rest),
            (self.g_sodium * state["m"] ** 3 * state["h"], self.sodium_reversal),
            (self.g_potassium * state["n"] ** 4, self.potassium_reversal),
        )
        current = sum((g * (end - v) for g, end in channels), drive.current - drive.conductance * v)
        rate = sum((g for g, _ in channels), drive.conductance) / self.capacitance
        after["v"] = v + current / self.capacitance * clock.span(rate) + drive.jump

        fired = (after["v"] > self.threshold) & (state["wait"] <= 0)
        pause = jnp.maximum(clock.steps_within(self.refractory) - 1, 0)
        after["wait"] = jnp.where(fired, pause, jnp.maximum(state["wait"] - 1, 0))
        rose, age = fired & (v <= self.threshold), state["age"] + clock.dt
        ago = clock.dt * (after["v"] - self.threshold) / jnp.where(rose, after["v"] - v, 1)
        after["age"], interval = jnp.where(rose, ago, age), jnp.where(rose, age - ago, 1)
        sooner = -jnp.log(jnp.maximum(interval, clock.dt))
        nearer = self._nearness(v, after["v"], age, clock)
        return after, with_slope(fired.astype(v.dtype), sooner + nearer, 1.0)

    def _nearness(self, before: Any, v: Any, age: Any, clock: Clock) -> Any:
        """A silent cell's surrogate, less what only comes of the time of its last spike."""
        own = with_slope(v, v - jax.lax.stop_gradient((v - before) / clock.dt) * age, 1.0)
        above = own - (self.offset + _CLIMB)
        spike = _spike(above, _CLIMB, clock.dt / _LONGEST_INTERVAL, self.surrogate)
        return jnp.where((age >= _LONGEST_INTERVAL) & (before <= self.offset + _CLIMB), spike, 0)


class Izhikevich(Neuron):
    """`dv/dt = 0.04 v^2 + 5 v + 140 - u + input` and `du/dt = a (b v - u)`, by Euler steps.

    Above `peak`, `v` becomes `c` and `u` grows by `d`. The defaults are the regular-spiking cell of
    Izhikevich (2003). The surrogate takes the distance above -40 mV, where a spike sets off, in
    units of 30 mV.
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
        felt = _felt(v, _UPSTROKE)
        v, u = v + clock.dt * slope + drive.jump, u + clock.dt * self.a * (self.b * felt - u)
        v = _steadied(v, state["v"], 0.08 * state["v"] + 5 - drive.conductance, clock)
        fired = _upstroke_spike(
            state["v"], v, _UPSTROKE, self.peak, _UPSTROKE - _RESTING, clock, self.surrogate
        )
        after = {"v": jnp.where(fired > 0, self.c, v), "u": u + self.d * fired}
        speed = abs(self.a) / jnp.maximum(abs(self.d), 1e-3) / (Izhikevich.a / Izhikevich.d)
        return after, _sped_up(fired, speed)


class Relay(Neuron):
    """Turns an input into spikes: in each step, a positive input is the size of its spike.

    In derivatives, so is any other.
    """

    def initial(self) -> Variables:
        return {}

    def update(self, state: Variables, drive: Drive, clock: Clock) -> tuple[Variables, Any]:
        given = jnp.asarray(drive.current + drive.jump)
        return {}, with_slope(jnp.where(given <= 0, 0, given), given, 1.0)
