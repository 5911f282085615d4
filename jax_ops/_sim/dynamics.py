"""One step of one neuron, with its synapses, inputs and traces. `step` and `run` share it."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import is_float, is_integer, nan_unless
from jax_ops._sim.inspection import check_model, with_roundings
from jax_ops._sim.model.clock import Clock, Variables
from jax_ops._sim.model.neurons import Drive, Neuron
from jax_ops._sim.model.node import Node, finite_or_nan, static
from jax_ops._sim.model.noise import Draws, normal, ornstein_uhlenbeck
from jax_ops._sim.model.synapses import Conductance, Delta, Synapse
from jax_ops._surrogate import with_slope


class Feed(Node):
    """An input adds its signal times `gain` to a synapse, or with none to the current."""

    gain: Any
    synapse: str | None = static()


class Fluctuation(Node):
    """A layer of `Noise` inputs. White noise has no `tau` and no variable."""

    sigma: Any
    tau: Any
    variable: str | None = static()


class SpikeTrace(Node):
    """One side of STDP. `gain` times the trace is what the other side's spikes add to weights."""

    tau: Any
    gain: Any
    counts_this_step: bool = static()


class Dynamics(Node):
    """Its leaves are numbers or have one for each neuron. `advance` takes them as numbers."""

    neuron: Neuron
    synapses: dict[str, Synapse]
    feeds: list[Feed]
    fluctuations: list[Fluctuation]
    traces: dict[str, SpikeTrace]
    # 1 where steps are fine, so that variables keep residues, and otherwise 0. None is 0 for all.
    is_fine: Any
    clock: Clock = static()
    dtype: np.dtype = static()
    # How many random numbers the neuron's update takes.
    own_draws: int = static()

    @property
    def draws(self) -> int:
        """The random words that `advance` takes."""
        return self.own_draws + len(self.fluctuations) + len(self.noise_variables)

    @property
    def noise_variables(self) -> list[str]:
        return [each.variable for each in self.fluctuations if each.variable]

    def initial(self) -> Variables:
        """Each variable's starting value, in its own dtype."""
        decaying = [name for name, kind in self.synapses.items() if not isinstance(kind, Delta)]
        zeros = dict.fromkeys([*decaying, *self.traces, *self.noise_variables], 0.0)
        values = {**self.neuron.initial(), **zeros}
        integers = self._integer_dtypes()
        return {k: jnp.asarray(x, integers.get(k, self.dtype)) for k, x in values.items()}

    def _integer_dtypes(self) -> dict[str, np.dtype]:
        """Of the variables that start as integers, and that the neuron's update keeps so."""
        values, real = self.neuron.initial(), jax.ShapeDtypeStruct((), self.dtype)
        integers = {}
        for name, value in values.items():
            if is_integer(array := jnp.asarray(value)):
                is_kept = array.dtype.itemsize in (4, self.dtype.itemsize) and not array.weak_type
                integers[name] = array.dtype if is_kept else np.dtype(np.int32)
        while integers:
            state = {k: jax.ShapeDtypeStruct((), integers.get(k, self.dtype)) for k in values}
            neuron, drive = jax.tree.map(lambda _: real, (self.neuron, Drive()))
            after = jax.eval_shape(partial(self._updated, words=[]), neuron, state, drive)[0]
            if not (floats := [name for name in integers if is_float(after[name])]):
                break
            integers = {name: dtype for name, dtype in integers.items() if name not in floats}
        return integers

    def spoil(self, variables: Variables) -> Variables:
        """With NaN for neurons that have such a parameter, which a comparison would hide."""
        valid = (~jnp.isnan(leaf) for leaf in jax.tree.leaves(self.neuron))
        is_valid = reduce(jnp.logical_and, valid, jnp.array(True))
        return {k: nan_unless(is_valid, x) if is_float(x) else x for k, x in variables.items()}

    def keeps_residues(self, variables: Variables) -> list[str]:
        return [] if self.is_fine is None else [k for k, x in variables.items() if is_float(x)]

    def advance(
        self,
        before: Variables,
        residues: Variables,
        arrivals: Variables,
        signals: list[Any],
        words: list[Any],
    ) -> tuple[Variables, Variables, Any, Variables]:
        """The new variables and residues, the spike as 0 or 1, and each trace's change of weights.

        A signal of None is 1.
        """
        received: dict[str | None, Any] = {
            name: x if isinstance(self.synapses[name], Conductance) else finite_or_nan(x)
            for name, x in arrivals.items()
        }
        for feed, signal in zip(self.feeds, signals, strict=True):
            amount = feed.gain if signal is None else feed.gain * signal
            received[feed.synapse] = received.get(feed.synapse, 0.0) + amount

        noises, rest = {}, iter(words[self.own_draws :])
        for each in self.fluctuations:
            mean = normal(next(rest), self.dtype)
            if each.variable:
                noises[each.variable], mean = ornstein_uhlenbeck(
                    before[each.variable],
                    self.clock.dt / each.tau,
                    mean,
                    normal(next(rest), self.dtype),
                )
            scale = each.sigma if each.variable else each.sigma * self.clock.dt**-0.5
            received[None] = received.get(None, 0.0) + scale * mean

        before = {name: x for name, x in before.items() if name not in noises}
        step = partial(self._stepped, received=received, words=words[: self.own_draws])
        (after, (fired, changes)), lacks = step(before), dict[str, Any]()
        own = {name: before[name] for name in self.neuron.initial()}
        check_model(self.neuron, own, self.clock, self.dtype, self._fed(received))
        if residues:
            after, (fired, changes), lacks = with_roundings(step, before, residues)
        left = dict(residues)
        for name, lack in lacks.items():
            # More than a few roundings is none of this value's, which was replaced or is infinite.
            is_own = (jnp.abs(lack) < 2.0**-20 * jnp.abs(after[name])) & (self.is_fine > 0)
            rounded, lack = after[name], jnp.where(is_own, lack, 0)
            after[name] = rounded + lack
            left[name] = jax.lax.stop_gradient(jnp.where(is_own, lack - (after[name] - rounded), 0))
        return after | noises, left, fired, changes

    def _fed(self, received: dict[str | None, Any]) -> list[str]:
        kinds = self.synapses.items()
        is_fed = {
            "current": None in received or not all(isinstance(x, Delta) for _, x in kinds),
            "conductance": any(isinstance(x, Conductance) for _, x in kinds),
            "jump": any(isinstance(x, Delta) and name in received for name, x in kinds),
        }
        return [name for name in is_fed if is_fed[name]]

    def _stepped(
        self, before: Variables, received: Any, words: list[Any]
    ) -> tuple[Variables, tuple[Any, Variables]]:
        after, total = {}, Drive(current=received.get(None, 0.0))
        for name, synapse in self.synapses.items():
            if isinstance(synapse, Delta):
                drive = Drive(jump=received.get(name, 0.0))
            else:
                value, rate = before[name] + received.get(name, 0.0), 1 / synapse.tau
                after[name] = self._decayed(value, rate, self.clock)
                drive = synapse.drive(value * self.clock.held(rate, self.neuron.leak_rate()))
            total = Drive(*(a + b for a, b in zip(total, drive, strict=True)))

        own = {name: before[name] for name in self.neuron.initial()}
        updated, spike = self._updated(self.neuron, own, total, words)
        # The kernels know only whether a neuron fired, so the value is made 0 or 1 here too.
        fired = (spike if spike.dtype == bool else spike != 0).astype(self.dtype)
        fired = with_slope(fired, spike.astype(self.dtype), 1.0) if is_float(spike) else fired

        changes = {}
        for name, trace in self.traces.items():
            earlier = self._decayed(before[name], 1 / trace.tau, Clock(self.clock.dt, "exact"))
            after[name] = earlier + fired
            changes[name] = trace.gain * (after[name] if trace.counts_this_step else earlier)
        after |= {name: x.astype(before[name].dtype) for name, x in updated.items()}
        return after, (fired, changes)

    def _decayed(self, value: Any, rate: Any, clock: Clock) -> Any:
        plain = value * clock.decay(rate)
        if self.is_fine is None:
            return plain
        # A factor so near 1 has too few digits of the rate.
        return jnp.where(self.is_fine > 0, value - value * (rate * clock.span(rate)), plain)

    def _updated(
        self, neuron: Neuron, before: Variables, drive: Drive, words: list[Any]
    ) -> tuple[Any, Any]:
        result = neuron.update(dict(before), drive, self.clock._drawing(Draws(words, self.dtype)))
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)
        if (
            not is_pair
            or set(result[0]) != set(before)
            or any(map(np.ndim, jax.tree.leaves(result)))
        ):
            raise TypeError(
                f"{type(neuron).__name__}.update must return a dict of the numbers "
                f"{sorted(before)} and one spike, got {jax.tree.map(np.shape, result)} as shapes"
            )
        return jax.tree.map(jnp.asarray, result)
