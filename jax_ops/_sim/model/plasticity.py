"""The built-in rules, all written as users write their own."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, as_flag, check_range, is_concrete, nan_unless
from jax_ops._sim.model.neurons import Drive
from jax_ops._sim.model.node import (
    NOT_NEGATIVE,
    Parameter,
    Range,
    check_kind,
    finite_range,
    static,
)
from jax_ops._sim.model.rules import Decaying, Rule

_TIMINGS = "arrival", "emission"


class _BuiltIn(Rule):
    def _ranges(self) -> dict[str, Range]:
        return dict.fromkeys(self._parameters(), finite_range()) | super()._ranges()


class _Bounded(_BuiltIn):
    low: Parameter = 0.0
    high: Parameter

    def __post_init__(self) -> None:
        super().__post_init__()
        if (bounds := self._known_bounds()) and np.any(bounds[0] > bounds[1]):
            raise ValueError(f"(low, high) must be in order, got {bounds[0]} and {bounds[1]}")

    def _known_bounds(self) -> list[np.ndarray] | None:
        bare = self._bare()
        bounds = [as_array("low", bare.low), as_array("high", bare.high)]
        return list(map(np.asarray, bounds)) if all(map(is_concrete, bounds)) else None

    def _clipped(self, weight: Any) -> Any:
        return jnp.clip(weight, self.low, self.high)

    def _spoiled(self, dtype: np.dtype) -> Self:
        rule = super()._spoiled(dtype)
        return rule._changed(high=nan_unless(rule.low <= rule.high, rule.high))

    def _check_weights(self, weights: Any) -> None:
        if (bounds := self._known_bounds()) is None:
            return
        low, high = _widened(bounds[0], bounds[1], jnp.result_type(weights, float), np)
        rule = f"must be within the bounds of {type(self).__name__}"
        if not (low.ndim or high.ndim):
            check_range("W.data", weights, float(low), float(high), rule)
        elif is_concrete(weights) and np.any((np.asarray(weights) < low) | (weights > high)):
            raise ValueError(f"W.data {rule}")

    def _admitted(self, weights: jax.Array, given: np.dtype) -> jax.Array:
        low, high = _widened(self.low, self.high, given, jnp)
        return nan_unless((weights >= low) & (weights <= high), weights)


def _widened(low: Any, high: Any, dtype: np.dtype, xp: Any) -> tuple[Any, Any]:
    """Rounding to the weights' type may have put one just outside."""
    with np.errstate(over="ignore"):
        rounded = [x.astype(dtype).astype(x.dtype) for x in (low, high)]
    return xp.minimum(low, rounded[0]), xp.maximum(high, rounded[1])


class STDP(_Bounded):
    """Additive plasticity over all pairs of spikes.

    Each side has a trace, which grows by 1 at a spike and decays with `tau_pre` or `tau_post` ms.
    A source's spike is delivered, and then takes `depression` times the target's trace off the
    weight. Then a target's spike adds `potentiation` times the source's trace. Each change is
    clipped to `[low, high]`.

    Args:
        timing: A source's spike counts from its "arrival" at the edge, or from its "emission".
    """

    potentiation: Parameter
    depression: Parameter
    tau_pre: Parameter = 20.0
    tau_post: Parameter = 20.0
    timing: str = static(default="arrival")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.timing, str) and self.timing in _TIMINGS):
            raise ValueError(f"timing must be one of {_TIMINGS}, got {self.timing!r}")

    def _load(self, saved: dict[str, Any]) -> None:
        # The first release had no other timing.
        super()._load({"timing": "emission"} | saved)

    def _waits_for_arrival(self) -> bool:
        return self.timing == "arrival"

    def initial(self, edge: Any, pre: Any, post: Any) -> None:
        pre.trace, post.trace = Decaying(self.tau_pre), Decaying(self.tau_post)

    def on_pre(self, edge: Any, pre: Any, post: Any) -> Any:
        delivered = edge.w
        edge.w = self._clipped(edge.w - self.depression * post.trace * pre.spike)
        pre.trace += pre.spike
        return delivered

    def on_post(self, edge: Any, pre: Any, post: Any) -> None:
        edge.w = self._clipped(edge.w + self.potentiation * pre.trace * post.spike)
        post.trace += post.spike


class TripletSTDP(_Bounded):
    """The rule of Pfister and Gerstner (2006), with their fit to the hippocampus as the default.

    Each side has a `fast` and a `slow` trace. An arrival is delivered, and takes
    `post.fast * (depression + triplet_depression * pre.slow)` off the weight. A target's spike adds
    `pre.fast * (potentiation + triplet_potentiation * post.slow)`. Then that side's traces grow.

    Args:
        nearest: Whether a spike sets traces to 1, and does not add 1.
    """

    potentiation: Parameter = 6.1e-3
    depression: Parameter = 1.6e-3
    triplet_potentiation: Parameter = 6.7e-3
    triplet_depression: Parameter = 1.4e-3
    tau_pre: Parameter = 16.8
    tau_post: Parameter = 33.7
    tau_pre_slow: Parameter = 946.0
    tau_post_slow: Parameter = 27.0
    nearest: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(nearest=as_flag("nearest", self.nearest))

    def initial(self, edge: Any, pre: Any, post: Any) -> None:
        pre.fast, pre.slow = Decaying(self.tau_pre), Decaying(self.tau_pre_slow)
        post.fast, post.slow = Decaying(self.tau_post), Decaying(self.tau_post_slow)

    def on_pre(self, edge: Any, pre: Any, post: Any) -> Any:
        delivered, loss = edge.w, self.depression + self.triplet_depression * pre.slow
        edge.w = self._clipped(edge.w - post.fast * loss * pre.spike)
        self._bump(pre)
        return delivered

    def on_post(self, edge: Any, pre: Any, post: Any) -> None:
        gain = self.potentiation + self.triplet_potentiation * post.slow
        edge.w = self._clipped(edge.w + pre.fast * gain * post.spike)
        self._bump(post)

    def _bump(self, side: Any) -> None:
        side.fast = 1.0 if self.nearest else side.fast + side.spike
        side.slow = 1.0 if self.nearest else side.slow + side.spike


class InhibitorySTDP(_Bounded):
    """The rule of Vogels et al. (2011), which brings each target to `target_rate` Hz.

    Each side has a trace that decays with `tau` ms. An arrival adds
    `learning_rate * (post.trace - 2 * tau * target_rate / 1000)` to the weight, and delivers the
    new weight. A target's spike adds `learning_rate * pre.trace`. Weights are positive, so the
    synapse must be an inhibitory `Conductance`.
    """

    learning_rate: Parameter
    target_rate: Parameter
    tau: Parameter = 20.0

    def initial(self, edge: Any, pre: Any, post: Any) -> None:
        pre.trace = post.trace = Decaying(self.tau)

    def on_pre(self, edge: Any, pre: Any, post: Any) -> Any:
        excess = post.trace - 2 * self.tau * self.target_rate / 1000
        edge.w = self._clipped(edge.w + self.learning_rate * excess * pre.spike)
        pre.trace += pre.spike
        return edge.w

    def on_post(self, edge: Any, pre: Any, post: Any) -> None:
        edge.w = self._clipped(edge.w + self.learning_rate * pre.trace * post.spike)
        post.trace += post.spike


class RewardSTDP(_Bounded):
    """The rule of Izhikevich (2007): pairs of spikes change an edge's `eligibility` as `STDP`
    changes a weight, and `dw/dt = eligibility * signal`, per ms.

    It visits every edge in every step.

    Args:
        signal: The name of a variable of the target, such as that of a `Modulator`.
    """

    potentiation: Parameter
    depression: Parameter
    tau_pre: Parameter = 20.0
    tau_post: Parameter = 20.0
    tau_eligibility: Parameter = 1000.0
    signal: str = static(default="dopamine")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kind("signal", self.signal, str, "the name of a variable of the target")

    def initial(self, edge: Any, pre: Any, post: Any) -> None:
        pre.trace, post.trace = Decaying(self.tau_pre), Decaying(self.tau_post)
        edge.eligibility = edge.residue = 0.0

    def on_pre(self, edge: Any, pre: Any, post: Any) -> Any:
        edge.eligibility -= self.depression * post.trace * pre.spike
        pre.trace += pre.spike
        return edge.w

    def on_post(self, edge: Any, pre: Any, post: Any) -> None:
        edge.eligibility += self.potentiation * pre.trace * post.spike
        post.trace += post.spike

    def on_step(self, edge: Any, pre: Any, post: Any) -> None:
        area = edge.eligibility * edge.clock.span(1 / self.tau_eligibility)
        # A step's change may be less than a float32 weight can hold, so the rest is carried.
        change = area * post[self.signal] + edge.residue
        changed = edge.w + change
        edge.residue = change - (changed - edge.w)
        edge.w = self._clipped(changed)
        edge.eligibility -= area / self.tau_eligibility


class TsodyksMarkram(_BuiltIn):
    """Short-term depression and facilitation (Tsodyks, Pawelzik and Markram 1998).

    At an arrival, `u` grows by `release * (1 - u)`. Then `u * (1 - used)` is added to `used`, and
    delivered times the weight. `u` decays with `tau_facilitation` ms, and `used` with
    `tau_recovery` ms. Spikes that share a step deplete in turn, each with the `u` of the first.

    Args:
        tau_facilitation: 0 for none.
    """

    release: Parameter
    tau_recovery: Parameter
    tau_facilitation: Parameter = 0.0

    def _ranges(self) -> dict[str, Range]:
        own = {"release": (0, 1, "must be from 0 to 1"), "tau_facilitation": NOT_NEGATIVE}
        return super()._ranges() | own

    def initial(self, edge: Any, pre: Any, post: Any) -> None:
        pre.u = Decaying(jnp.maximum(self.tau_facilitation, 1e-12))
        pre.used = Decaying(self.tau_recovery)

    def on_pre(self, edge: Any, pre: Any, post: Any) -> Any:
        kept = (1 - pre.u) * (1 - self.release)
        released = (1 - kept**pre.spike) * (1 - pre.used)
        pre.u = 1 - (1 - pre.u) * (1 - self.release) ** pre.spike
        pre.used += released
        return edge.w * released / pre.spike


class NMDA(_BuiltIn):
    """The NMDA conductance of Wang (2002). It visits all edges in each step, and takes no synapse.

    A spike adds 1 to `x`, which decays with `tau_rise` ms, and
    `ds/dt = opening * x * (1 - s) - s / tau_decay`. The target's conductance is the sum of `w * s`,
    over `1 + magnesium * exp(-0.062 v) / 3.57`, with `v` in mV and `magnesium` in mM.
    """

    tau_rise: Parameter = 2.0
    tau_decay: Parameter = 100.0
    opening: Parameter = 0.5
    magnesium: Parameter = 1.0
    reversal: Parameter = 0.0

    def _ranges(self) -> dict[str, Range]:
        return super()._ranges() | dict.fromkeys(["opening", "magnesium"], NOT_NEGATIVE)

    def initial(self, edge: Any, pre: Any, post: Any) -> None:
        pre.x = pre.s = 0.0

    def on_pre(self, edge: Any, pre: Any, post: Any) -> None:
        pre.x += pre.spike

    def on_step(self, edge: Any, pre: Any, post: Any) -> Any:
        clock, term = edge.clock, edge.w * pre.s
        area = pre.x * clock.span(1 / self.tau_rise)
        opening = self.opening * area / clock.dt
        rate = opening + 1 / self.tau_decay
        pre.s += (opening - rate * pre.s) * clock.span(rate)
        pre.x -= area / self.tau_rise
        return term

    def drive(self, total: Any, post: Any) -> Drive:
        conductance = total / (1 + self.magnesium * jnp.exp(-0.062 * post.v) / 3.57)
        return Drive(current=conductance * self.reversal, conductance=conductance)


class GapJunctions(_BuiltIn):
    """Each edge gives its target the current `w * (pre.v - post.v)`, so list a junction in both
    directions. It visits every edge in every step, and takes no synapse."""

    def on_step(self, edge: Any, pre: Any, post: Any) -> Any:
        return edge.w * (pre.v - post.v)
