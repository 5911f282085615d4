"""One step of one neuron, with its synapses, inputs and rules. `step` and `run` share it."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import is_float, is_integer, nan_unless
from jax_ops._sim.ends import End
from jax_ops._sim.inspection import check_model, check_synapse, with_roundings
from jax_ops._sim.model.clock import Clock, Variables
from jax_ops._sim.model.neurons import Drive, Neuron, alike, joined
from jax_ops._sim.model.node import Node, finite_or_nan, static
from jax_ops._sim.model.noise import Draws, normal, ornstein_uhlenbeck
from jax_ops._sim.model.synapses import Conductance, Delta, Exponential, Synapse, variable_names


class Feed(Node):
    """An input adds its signal times `gain` to a synapse, or with none to the current."""

    gain: Any
    synapse: str | None = static()


class Fluctuation(Node):
    """A layer of `Noise` inputs. White noise has no `tau` and no variable."""

    sigma: Any
    tau: Any
    variable: str | None = static()


class Dynamics(Node):
    """Its leaves are numbers or have one for each neuron. `advance` takes them as numbers."""

    neuron: Neuron
    synapses: dict[str, Synapse]
    feeds: list[Feed]
    fluctuations: list[Fluctuation]
    ends: list[End]
    # Positive for neurons whose spikes are dropped. None is 0 for all.
    is_silent: Any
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
        values = {**self.neuron.initial(), **dict.fromkeys(self.noise_variables, 0.0)}
        for name, synapse in self.synapses.items():
            values |= {x: synapse.initial()[k] for k, x in variable_names(name, synapse).items()}
        for end in self.ends:
            values |= end.initial()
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
            update = lambda neuron, state, drive: self._updated(neuron, state, alike(drive), [])  # noqa: E731
            after = jax.eval_shape(update, neuron, state, drive)[0]
            if not (floats := [name for name in integers if is_float(after[name])]):
                break
            integers = {name: dtype for name, dtype in integers.items() if name not in floats}
        return integers

    def spoil(self, variables: Variables, apart: Callable[[Any], Any] = lambda x: x) -> Variables:
        """With NaN for neurons that have such a parameter, which a comparison would hide."""
        valid = (~jnp.isnan(leaf) for leaf in jax.tree.leaves(self.neuron))
        is_valid = apart(reduce(jnp.logical_and, valid, jnp.array(True)))
        return {k: nan_unless(is_valid, x) if is_float(x) else x for k, x in variables.items()}

    def keeps_residues(self, variables: Variables) -> list[str]:
        if self.is_fine is None:
            return self._creeping()
        return [name for name, x in variables.items() if is_float(x)]

    def _creeping(self) -> list[str]:
        """The variables that keep residues even if steps are not fine."""
        names = (end.names.get(key) for end in self.ends for key in end.scheme.creeping)
        return [name for name in names if name and self.dtype == np.float32]

    def advance(
        self,
        before: Variables,
        residues: Variables,
        arrivals: Variables,
        signals: list[Any],
        words: list[Any],
    ) -> tuple[Variables, Variables, Any, list[Variables]]:
        """The new variables and residues, the size of the spike, and what each end shows.

        A signal of None is 1.
        """
        received: dict[str | None, Any] = {
            name: x if isinstance(self.synapses.get(name), Conductance) else finite_or_nan(x)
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
        if residues:
            after, (fired, early), lacks = with_roundings(step, before, residues)
        else:
            (after, (fired, early)), lacks = step(before), {}
        left = dict(residues)
        for name, lack in lacks.items():
            # More than a few roundings is none of this value's, which was replaced or is infinite.
            is_own = jnp.abs(lack) < 2.0**-20 * jnp.abs(after[name])
            is_own &= name in self._creeping() or self.is_fine > 0
            rounded, lack = after[name], jnp.where(is_own, lack, 0)
            after[name] = rounded + lack
            left[name] = jax.lax.stop_gradient(jnp.where(is_own, lack - (after[name] - rounded), 0))
        return after | noises, left, fired, [end.shown(early, after, fired) for end in self.ends]

    def _stepped(
        self, before: Variables, received: Any, words: list[Any]
    ) -> tuple[Variables, tuple[Any, Variables]]:
        own = {name: before[name] for name in self.neuron.initial()}
        after: Variables = {}
        parts: dict[str | None, Drive] = {None: Drive(current=received.get(None, 0.0))}
        for name, synapse in self.synapses.items():
            names = variable_names(name, synapse)
            state = {k: before[x] for k, x in names.items()}
            state, parts[name] = self._synapse_stepped(synapse, state, received.get(name), own)
            after |= {x: jnp.asarray(state[k], self.dtype) for k, x in names.items()}
        for end in self.ends:
            if end.side == "post" and end.scheme.delivers("on_step") and end.projection in received:
                parts[end.projection] = end.drive(received[end.projection], before)

        updated, spike = self._updated(self.neuron, own, joined(parts), words)
        check_model(self.neuron, own, parts, self.clock, self.dtype)
        after |= {name: x.astype(before[name].dtype) for name, x in updated.items()}
        fired = spike.astype(self.dtype)
        if self.is_silent is not None:
            fired = jnp.where(self.is_silent > 0, 0, fired)

        early, late = dict[str, Any](), dict[str, Any]()
        for end in self.ends:
            sooner, later = end.advance(before, after, fired)
            early, late = early | sooner, late | later
        return after | late, (fired, early)

    def _synapse_stepped(
        self, synapse: Synapse, state: Variables, arrived: Any, neuron: Variables
    ) -> tuple[Variables, Drive]:
        """`arrived` is None if nothing feeds it."""
        amount = 0.0 if arrived is None else arrived
        if isinstance(synapse, Exponential):
            value, rate = state["value"] + amount, 1 / synapse.tau
            drive = synapse.drive(value * self.clock.held(rate, self.neuron.leak_rate()))
            return {"value": self._decayed(value, rate)}, drive
        result = synapse.update(dict(state), amount, dict(neuron), self.clock)
        if not (_is_step(result, state) and isinstance(result[1], Drive)):
            raise TypeError(
                f"{type(synapse).__name__}.update must return a dict of the numbers "
                f"{sorted(state)} and a Drive, got {jax.tree.map(np.shape, result)} as shapes"
            )
        if arrived is not None and not isinstance(synapse, Delta):
            check_synapse(synapse, state, neuron, self.clock, self.dtype)
        return result

    def _decayed(self, value: Any, rate: Any) -> Any:
        plain = value * self.clock.decay(rate)
        if self.is_fine is None:
            return plain
        # A factor so near 1 has too few digits of the rate.
        return jnp.where(self.is_fine > 0, value - value * (rate * self.clock.span(rate)), plain)

    def _updated(
        self, neuron: Neuron, before: Variables, drive: Drive, words: list[Any]
    ) -> tuple[Any, Any]:
        result = neuron.update(dict(before), drive, self.clock._drawing(Draws(words, self.dtype)))
        if not _is_step(result, before):
            raise TypeError(
                f"{type(neuron).__name__}.update must return a dict of the numbers "
                f"{sorted(before)} and one spike, got {jax.tree.map(np.shape, result)} as shapes"
            )
        return jax.tree.map(jnp.asarray, result)


def _is_step(result: Any, before: Variables) -> bool:
    """Whether it is a pair of numbers, of which the first are those variables."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)
    return (
        is_pair and set(result[0]) == set(before) and not any(map(np.ndim, jax.tree.leaves(result)))
    )
