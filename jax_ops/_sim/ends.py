"""The part of a rule that runs on each neuron at one end of its projection."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_ops._sim.model.clock import Variables
from jax_ops._sim.model.neurons import Drive
from jax_ops._sim.model.node import Node, static
from jax_ops._sim.model.rules import Decaying, Key, Rule, Values, declared
from jax_ops._sim.model.scheme import SPIKE, Scheme, state_name
from jax_ops._surrogate import with_slope


def first_value(declaration: Any) -> Any:
    return declaration.rest if isinstance(declaration, Decaying) else declaration


def relaxed(value: Any, decaying: Decaying, scheme: Scheme) -> Any:
    """After one step. A factor so near 1 would have too few digits of the rate."""
    change = jnp.expm1(decaying._exponent(scheme.clock.dt, scheme.dtype))
    return value + (value - decaying.rest) * change


def gated(spike: Any, is_graded: bool, new: Any, old: Any) -> Any:
    """`new` where there is a spike, which has the difference as its surrogate slope."""
    slope = jnp.where(spike == 0, new - old, 0) if is_graded else new - old
    nothing = with_slope(jnp.zeros((), jnp.result_type(new)), spike, slope)
    return jnp.where(spike != 0, new, old) + nothing


def size_of(spike: Any) -> Any:
    """What a hook is told of its own spike. With none, its results serve only as slopes."""
    return jnp.where(spike != 0, spike, lax.stop_gradient(jnp.ones_like(spike)))


class End(Node):
    # With the parameters that all entries share.
    rule: Rule
    projection: str = static()
    side: str = static()
    scheme: Scheme = static()

    @property
    def names(self) -> dict[Key, str]:
        """Of the variables that it adds to the population."""
        return {key: state_name(self.projection, key) for key in self.scheme.on(self.side)}

    @property
    def channels(self) -> list[str]:
        """What it shows to the edges."""
        return sorted({SPIKE, *self.scheme.shown(self.side)})

    def initial(self) -> Variables:
        starts = declared(self.rule, self.scheme.clock)
        return {name: first_value(starts[key]) for key, name in self.names.items()}

    def _values(self, variables: Variables) -> Values:
        names = {key: key[1] for key in self.scheme.others if key[0] == self.side} | self.names
        return {key: jnp.asarray(variables[x], self.scheme.dtype) for key, x in names.items()}

    def drive(self, total: Any, before: Variables) -> Drive:
        return self.scheme.drive(self.rule, total, self._values(before))

    def advance(
        self, before: Variables, after: Variables, spike: Any
    ) -> tuple[Variables, Variables]:
        """Its variables before and after the neuron's spike. `after` has the neuron's new ones."""
        if not (names := self.names):
            return {}, {}
        scheme, values = self.scheme, self._values(before)
        values |= scheme.call(self.rule, "on_step", values)[0]
        starts = declared(self.rule, scheme.clock)
        early = {
            name: relaxed(values[key], starts[key], scheme)
            if key in scheme.decaying
            else values[key]
            for key, name in names.items()
        }
        values = self._values(after | early) | {(self.side, SPIKE): size_of(spike)}
        changes, is_graded = (
            scheme.call(self.rule, f"on_{self.side}", values)[0],
            self.side in scheme.graded,
        )
        return early, {
            name: gated(spike, is_graded, changes[key], early[name])
            if key in changes
            else early[name]
            for key, name in names.items()
        }

    def shown(self, early: Variables, late: Variables, spike: Any) -> Variables:
        """By channel."""

        def one(channel: str) -> Any:
            when, _, name = channel.partition("/")
            name = self.names.get((self.side, name), name)
            return spike if channel == SPIKE else (early if when == "early" else late)[name]

        return {channel: jnp.asarray(one(channel), self.scheme.dtype) for channel in self.channels}

    def at_rest(self, variables: Variables, size: int) -> Variables:
        """What a population with these variables shows in a step in which nothing happens."""
        return self.shown(variables, variables, jnp.zeros(size, self.scheme.dtype))
