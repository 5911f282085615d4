"""What arriving spikes do to a neuron."""

from typing import Any

from jax_ops._sim.model.clock import Clock, Variables
from jax_ops._sim.model.neurons import Drive
from jax_ops._sim.model.node import Model, Parameter


class Synapse(Model):
    """The base of what a target makes of its arrivals. A subclass is a dataclass of parameters,
    with two methods in scalar `jax.numpy`.

    In the population, its one variable has the synapse's name. Several are named like "ampa_g".

    >>> class Alpha(Synapse):
    ...     tau: float = 2.0
    ...     def initial(self):
    ...         return {"x": 0.0, "i": 0.0}
    ...     def update(self, state, arrived, neuron, clock):
    ...         x, left = state["x"] + arrived, clock.decay(1 / self.tau)
    ...         after = {"x": x * left, "i": (state["i"] + x * clock.dt / self.tau) * left}
    ...         return after, Drive(current=state["i"])
    """

    def initial(self) -> Variables:
        """Each variable's name and first value."""
        return {}

    def update(
        self, state: Variables, arrived: Any, neuron: Variables, clock: Clock
    ) -> tuple[Variables, Drive]:
        """The variables after one step, and what drives the neuron in it.

        Args:
            arrived: The sum of the weights that arrive at the start of this step.
            neuron: The neuron's variables at that time.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, state, arrived, neuron, clock)"
        )


def variable_names(name: str, synapse: Synapse) -> dict[str, str]:
    """From the synapse's own to those in its population."""
    own = synapse.initial()
    return {variable: name if len(own) == 1 else f"{name}_{variable}" for variable in own}


class Delta(Synapse):
    """A spike moves `v` at once, by its weight."""

    def update(
        self, state: Variables, arrived: Any, neuron: Variables, clock: Clock
    ) -> tuple[Variables, Drive]:
        return {}, Drive(jump=arrived)


class Exponential(Synapse):
    """It is integrated together with the neuron's leak, so it has no `update` of its own."""

    tau: Parameter

    def initial(self) -> Variables:
        return {"value": 0.0}

    def drive(self, value: Any) -> Drive:
        raise NotImplementedError


class Current(Exponential):
    """A spike adds its weight to a current, which decays with `tau` ms."""

    def drive(self, current: Any) -> Drive:
        return Drive(current=current)


class Conductance(Exponential):
    """A spike adds its weight to `g`, which decays with `tau` ms and gives `g * (reversal - v)`."""

    reversal: Parameter

    def drive(self, conductance: Any) -> Drive:
        return Drive(current=conductance * self.reversal, conductance=conductance)


class Modulator(Synapse):
    """A level, such as that of dopamine, that rules read by the synapse's name. It drives nothing.

    It decays with `tau` ms, and at the end of a step gains what arrived in it.
    """

    tau: Parameter

    def initial(self) -> Variables:
        return {"level": 0.0}

    def update(
        self, state: Variables, arrived: Any, neuron: Variables, clock: Clock
    ) -> tuple[Variables, Drive]:
        level, rate = state["level"], 1 / self.tau
        return {"level": level - level * (rate * clock.span(rate)) + arrived}, Drive()
