"""What arriving spikes do to a neuron."""

from typing import Any

from jax_ops._sim.clock import Clock
from jax_ops._sim.neurons import Drive
from jax_ops._sim.node import Model, Parameter


class Delta(Model):
    """A spike moves `v` at once, by its weight."""


class Current(Model):
    """A spike adds its weight to a current, which decays with `tau` ms."""

    tau: Parameter

    def drive(self, current: Any) -> Drive:
        return Drive(current=current)


class Conductance(Model):
    """A spike adds its weight to `g`, which decays with `tau` ms and gives `g * (reversal - v)`."""

    tau: Parameter
    reversal: Parameter

    def drive(self, conductance: Any) -> Drive:
        return Drive(current=conductance * self.reversal, conductance=conductance)


Synapse = Delta | Current | Conductance


def decayed(
    synapse: Current | Conductance, value: Any, clock: Clock, leak_rate: Any
) -> tuple[Any, Drive]:
    """Its variable after a step that starts at `value`, and what it does during that step."""
    rate = 1 / synapse.tau
    return value * clock.decay(rate), synapse.drive(value * clock.held(rate, leak_rate))
