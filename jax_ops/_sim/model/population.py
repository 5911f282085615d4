"""Populations, and sets of their neurons."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, as_size, check_range, is_concrete, is_integer
from jax_ops._pickling import Pickled
from jax_ops._sim.model.clock import METHODS, Clock
from jax_ops._sim.model.dependence import binary_results
from jax_ops._sim.model.neurons import Drive, Neuron, alike
from jax_ops._sim.model.node import Node, check_kind, check_sizes, static
from jax_ops._sim.model.noise import Draws
from jax_ops._sim.model.synapses import Delta, Synapse, variable_names

MAX_NEURONS = 2**29


@dataclass(frozen=True)
class Group(Pickled):
    """Some neurons of the population of that name, from `start` up to `stop`.

    A population gives one for a slice, a mask, or a list of indices, whose order it keeps.
    """

    population: str
    start: int
    stop: int
    # As int32, the neurons of a group that is not all of its range in order.
    _chosen: bytes | None = None

    def __post_init__(self) -> None:
        as_size("stop", self.stop, as_size("start", self.start, 0, MAX_NEURONS) + 1, MAX_NEURONS)

    def __repr__(self) -> str:
        chosen = (
            np.array2string(self.ids, threshold=8, separator=", ")
            if self._chosen
            else f"{self.start}:{self.stop}"
        )
        return f"{self.population}[{chosen}]"

    @property
    def size(self) -> int:
        return len(self._chosen) // 4 if self._chosen else self._span

    @property
    def ids(self) -> np.ndarray:
        """The index of each of its neurons in the population."""
        if self._chosen:
            return np.frombuffer(self._chosen, "<i4")
        return np.arange(self.start, self.stop, dtype=np.int32)

    @property
    def _span(self) -> int:
        return self.stop - self.start

    @property
    def _index(self) -> Any:
        return self.ids if self._chosen else slice(self.start, self.stop)

    def __getitem__(self, chosen: Any) -> "Group":
        if isinstance(chosen, slice) and not self._chosen:
            start, stop, stride = chosen.indices(self.size)
            if stride == 1 and start < stop:
                return Group(self.population, self.start + start, self.start + stop)
        ids = self.ids[chosen if isinstance(chosen, slice) else as_choice(chosen, self.size)]
        if not len(ids):
            raise ValueError(f"{chosen} must choose one or more among {self.size} neurons")
        in_order = np.sort(ids)
        if len(twice := in_order[1:][in_order[1:] == in_order[:-1]]):
            raise ValueError(f"neuron {twice[0]} of {self.population} is chosen more than once")
        start, stop = int(in_order[0]), int(in_order[-1]) + 1
        is_range = len(ids) == stop - start and np.array_equal(ids, in_order)
        return Group(
            self.population, start, stop, None if is_range else ids.astype("<i4").tobytes()
        )


def as_choice(chosen: Any, size: int) -> np.ndarray:
    """A mask or indices."""
    name, described = "the index of a population", "a slice such as [3:4], a mask, or a list"
    check_kind(name, chosen, list | range | np.ndarray | jax.Array, described)
    if not is_concrete(
        array := as_array(name, np.array(chosen) if type(chosen) is range else chosen)
    ):
        raise TypeError(f"{name} must be concrete; trace weights or a Silence's where instead")
    array = np.asarray(array, None if array.size else np.int32)
    if array.ndim != 1 or not (array.dtype == bool or is_integer(array)):
        raise TypeError(f"{name} must be {described} of integers, got {array.dtype}{array.shape}")
    if array.dtype != bool:
        check_range("index", array, -size, size - 1, f"must be among {size} neurons")
    elif len(array) != size:
        raise ValueError(f"a mask must have {size} values, one for each neuron, got {len(array)}")
    return array


class Population(Node):
    """Neurons of one model. `cells[:3200]`, `cells[[3, 17, 4]]` or `cells[mask]` can stand wherever
    the whole can.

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
        self._check_sizes()
        taken = self.neuron.initial()
        for name, synapse in self.synapses.items():
            check_kind("the name of a synapse", name, str, "a string")
            check_kind(f"synapses[{name!r}]", synapse, Synapse, "a Synapse, such as Delta()")
            if name in taken:
                raise ValueError(f"the synapse {name!r} has the name of a variable of the neuron")
        check_distinct(f"variables of {self.name}", variables_of(self))
        if not (isinstance(self.method, str) and self.method in METHODS):
            raise ValueError(f"method must be one of {METHODS}, got {self.method!r}")

    def _check_sizes(self) -> None:
        check_sizes(f"{self.name}.neuron", self.neuron, self.size)
        check_sizes(f"{self.name}.synapses", self.synapses, self.size)

    def __getitem__(self, chosen: Any) -> Group:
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


def variables_of(population: Population) -> list[str]:
    """Those of its neuron and its synapses."""
    names = (variable_names(*pair).values() for pair in population.synapses.items())
    return [*population.neuron.initial(), *(name for some in names for name in some)]


def check_distinct(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} {kind} are named {name!r}; give each a name of its own")


class Traits(NamedTuple):
    """Of a neuron model."""

    # The random numbers that it takes in a step.
    draws: int
    # Whether its spikes may be other than 1.
    is_graded: bool


def traits_of(population: Population, dt: float, dtype: np.dtype) -> Traits:
    return _traits(jax.tree.structure(population.neuron), Clock(dt, population.method), dtype)


@lru_cache(1024)
def _traits(tree: Any, clock: Clock, dtype: np.dtype) -> Traits:
    counts = []

    def spike(neuron: Neuron, drive: Drive) -> Any:
        arrays = {name: jnp.asarray(x) for name, x in neuron.initial().items()}
        state = {name: x if is_integer(x) else x.astype(dtype) for name, x in arrays.items()}
        # So that no first value passes for a constant.
        state = {name: x + drive.jump.astype(x.dtype) for name, x in state.items()}
        draws = Draws([], dtype)
        result = neuron.update(state, alike(drive), clock._drawing(draws))
        counts.append(draws.count)
        return result[-1] if isinstance(result, tuple) and result else None

    real = jax.ShapeDtypeStruct((), dtype)
    closed = jax.make_jaxpr(spike)(
        tree.unflatten([real] * tree.num_leaves), Drive(real, real, real)
    )
    return Traits(counts[0], not all(binary_results(closed)))
