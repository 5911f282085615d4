"""Populations, and ranges of their neurons."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jax_ops._arrays import as_size
from jax_ops._pickling import Pickled
from jax_ops._sim.model.clock import METHODS
from jax_ops._sim.model.neurons import Neuron
from jax_ops._sim.model.node import Node, check_kind, check_sizes, static
from jax_ops._sim.model.synapses import Delta, Synapse

MAX_NEURONS = 2**29


@dataclass(frozen=True)
class Group(Pickled):
    """The neurons from `start` up to `stop` of the population of that name: `cells[start:stop]`."""

    population: str
    start: int
    stop: int

    def __post_init__(self) -> None:
        as_size("stop", self.stop, as_size("start", self.start, 0, MAX_NEURONS) + 1, MAX_NEURONS)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def __getitem__(self, chosen: slice) -> "Group":
        check_kind("the index of a population", chosen, slice, "a slice, such as [3:4]")
        start, stop, stride = chosen.indices(self.size)
        if stride != 1 or stop <= start:
            raise ValueError(
                f"{chosen} must choose one or more neighbours among {self.size} neurons"
            )
        return Group(self.population, self.start + start, self.start + stop)


class Population(Node):
    """Neurons of one model. `cells[:3200]` can stand wherever the whole can.

    Args:
        synapses: By name. A `Current` or a `Conductance` is also a variable of that name. The
            default is one `Delta`.
        method: "exact" solves linear equations in closed form, with conductances held at their
            mean over each step. "euler" takes forward Euler steps.
    """

    name: str = static()
    size: int = static()
    neuron: Neuron
    synapses: Mapping[str, Synapse] = field(default_factory=lambda: {"delta": Delta()})
    method: str = static(default="exact", kw_only=True)

    def __post_init__(self) -> None:
        check_kind("name", self.name, str, "a string")
        check_kind("neuron", self.neuron, Neuron, "a neuron model, such as LIF()")
        check_kind("synapses", self.synapses, Mapping, "a dict from names to synapses")
        self._set(size=as_size("size", self.size, 1, MAX_NEURONS), synapses=dict(self.synapses))
        check_sizes(self.name, self, self.size)
        taken = self.neuron.initial()
        for name, synapse in self.synapses.items():
            check_kind("the name of a synapse", name, str, "a string")
            check_kind(f"synapses[{name!r}]", synapse, Synapse, "a Delta, Current or Conductance")
            if name in taken:
                raise ValueError(f"the synapse {name!r} has the name of a variable of the neuron")
        if not (isinstance(self.method, str) and self.method in METHODS):
            raise ValueError(f"method must be one of {METHODS}, got {self.method!r}")

    def __getitem__(self, chosen: slice) -> Group:
        return Group(self.name, 0, self.size)[chosen]


def as_group(name: str, value: Any) -> Group:
    check_kind(name, value, Population | Group, "a Population or a slice of one")
    return value[:] if isinstance(value, Population) else value


def synapse_named(population: Population, name: str | None) -> str:
    """None stands for the only one."""
    if name is None and len(population.synapses) == 1:
        return next(iter(population.synapses))
    if name is None or name not in population.synapses:
        choices = sorted(population.synapses)
        raise ValueError(f"synapse must be one of {population.name}'s {choices}, got {name!r}")
    return name
