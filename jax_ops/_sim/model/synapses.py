"""What arriving spikes do to a neuron."""

from typing import Any

from jax_ops._sim.model.neurons import Drive
from jax_ops._sim.model.node import Model, Parameter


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
