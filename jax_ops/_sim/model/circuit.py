"""A network as a description: its parts, checked against each other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, fields
from typing import Any

import jax
import numpy as np

from jax_ops._arrays import MAX_AXIS, as_array, as_size, check_range
from jax_ops._program.random import MAX_POISSON_MEAN
from jax_ops._sim.model.clock import as_time, nearest_steps
from jax_ops._sim.model.inputs import Input, Poisson, Timed
from jax_ops._sim.model.node import Node, check_kind, static
from jax_ops._sim.model.population import Group, Population, synapse_named
from jax_ops._sim.model.projection import MAX_DELAY_STEPS, Projection, longest_delay, trace_names

MAX_PARTS = 4096

# A population and a synapse.
Ring = tuple[str, str]
# The slots of each ring, wherever projections arrive.
Slots = tuple[tuple[Ring, int], ...]


class Circuit(Node):
    """The fields of a `Network`."""

    populations: Sequence[Population]
    projections: Sequence[Projection] = ()
    inputs: Sequence[Input] = ()
    _: KW_ONLY
    dt: float = static(default=0.1)
    dtype: Any = static(default=np.float32)
    max_delay: float | None = static(default=None)
    # What its delays needed when it was built.
    slots: Slots = static(init=False)

    def __post_init__(self) -> None:
        self._set(
            populations=as_parts("populations", self.populations, Population, "a Population"),
            projections=as_parts("projections", self.projections, Projection, "a Projection"),
            inputs=as_parts("inputs", self.inputs, Input, "a Constant, Noise, Poisson or Timed"),
            dt=as_time("dt", self.dt),
            dtype=as_dtype(self.dtype),
            max_delay=None if self.max_delay is None else as_time("max_delay", self.max_delay),
        )
        if not self.populations:
            raise ValueError("a network needs a population")
        _check_distinct("populations", [population.name for population in self.populations])
        _check_distinct("plastic projections", [p.name for p in self.projections if p.plasticity])
        for given in self.inputs:
            self._check_input(given)
        self._connect()

    def _check_input(self, given: Input) -> None:
        target = self.population_of(given.target)
        if isinstance(given, Poisson) or (isinstance(given, Timed) and given.synapse is not None):
            synapse_named(target, given.synapse)
        if isinstance(given, Poisson):
            most = MAX_POISSON_MEAN * 1000 / self.dt
            rule = f"may be at most {most:g} Hz at this dt; share it among several inputs"
            check_range("rate", as_array("rate", given.rate), 0, most, rule)

    def _connect(self) -> None:
        for projection in self.projections:
            ends = map(self.population_of, (projection.source, projection.target))
            for end, name in zip(ends, trace_names(projection), strict=True):
                if projection.plasticity and name in (*end.synapses, *end.neuron.initial()):
                    raise ValueError(
                        f"{end.name} has a {name!r}, which is the name of an STDP trace"
                    )
        self._set(slots=slots_of(self, {}))

    def _saved(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self) if x.init}

    def _load(self, saved: dict[str, Any]) -> None:
        # The first release also saved what it had derived.
        super()._load({x.name: saved[x.name] for x in fields(self) if x.name in saved})
        self._connect()

    def population_of(self, group: Group) -> Population:
        """The population that a slice is part of."""
        population = self._named(group.population)
        if group.stop > population.size:
            raise ValueError(f"{group} reaches past the network's {population.size} such neurons")
        return population

    def _named(self, name: str) -> Population:
        for population in self.populations:
            if population.name == name:
                return population
        names = [population.name for population in self.populations]
        raise ValueError(f"the network has no population {name!r}, only {names}")

    def steps(self, duration: float) -> int:
        """The nearest number of steps to a duration in ms, and the higher from halfway."""
        return nearest_steps(as_time("duration", duration, least=0), self.dt)


def ring_of(network: Circuit, projection: Projection) -> Ring:
    target = network.population_of(projection.target)
    return target.name, synapse_named(target, projection.synapse)


def max_delay_steps(network: Circuit) -> int | None:
    if network.max_delay is None:
        return None
    steps = nearest_steps(network.max_delay, network.dt)
    return as_size("max_delay in steps", steps, 1, MAX_DELAY_STEPS)


def slots_of(network: Circuit, if_traced: dict[Ring, int]) -> Slots:
    """Slots are a power of two, so that the low bits of the clock pick one."""
    most, rings = max_delay_steps(network), dict[Ring, int]()
    for projection in network.projections:
        ring, longest = ring_of(network, projection), longest_delay(projection, network.dt, most)
        if longest is None and ring not in if_traced:
            raise TypeError(f"{projection.name} has traced delays, so give the network a max_delay")
        slots = if_traced[ring] if longest is None else 1 << longest.bit_length()
        rings[ring] = max(rings.get(ring, 0), slots)
        if slots * network.population_of(projection.target).size > MAX_AXIS:
            raise ValueError(
                f"{ring[0]} needs {slots} slots for delays, but slots times neurons may be at most "
                f"{MAX_AXIS}; split the population"
            )
    return tuple(sorted(rings.items()))


def as_parts(name: str, parts: Any, kind: Any, described: str) -> tuple[Any, ...]:
    check_kind(name, parts, list | tuple, "a list")
    if len(parts) > MAX_PARTS:
        raise ValueError(f"{name} may have at most {MAX_PARTS} items, got {len(parts)}")
    for part in parts:
        check_kind(f"each item of {name}", part, kind, described)
    return tuple(parts)


def as_dtype(value: Any) -> np.dtype:
    if value is None or (dtype := np.dtype(value)) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, got {value!r}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError("a float64 network needs jax.config.update('jax_enable_x64', True)")
    return dtype


def _check_distinct(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} {kind} are named {name!r}; give each a name of its own")
