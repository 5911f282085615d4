"""A network as a description: its parts, checked against each other."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, fields
from typing import Any

import jax
import numpy as np

from jax_ops._arrays import MAX_AXIS, as_array, as_size, check_range
from jax_ops._program.random import MAX_POISSON_MEAN
from jax_ops._sim.model.clock import Clock, as_time, nearest_steps
from jax_ops._sim.model.inputs import Input, Poisson, Silence, Timed
from jax_ops._sim.model.node import Node, check_kind, static
from jax_ops._sim.model.population import (
    Group,
    Population,
    check_distinct,
    synapse_named,
    traits_of,
    variables_of,
)
from jax_ops._sim.model.projection import (
    MAX_DELAY_STEPS,
    Projection,
    longest_delay,
    waits_at_source,
)
from jax_ops._sim.model.rules import Rule
from jax_ops._sim.model.scheme import ENDS, Scheme, scheme_of, state_name
from jax_ops._sim.model.sources import INLET, PoissonSource, Source, SpikeSource

MAX_PARTS = 4096

# A population and a synapse. A projection alone stands for the history of its sources.
Ring = tuple[str, ...]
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
            inputs=as_parts(
                "inputs", self.inputs, Input, "a Constant, Noise, Poisson, Silence or Timed"
            ),
            dt=as_time("dt", self.dt),
            dtype=as_dtype(self.dtype),
            max_delay=None if self.max_delay is None else as_time("max_delay", self.max_delay),
        )
        if not self.populations:
            raise ValueError("a network needs a population")
        check_distinct("populations", [population.name for population in self.populations])
        check_distinct("plastic projections", [p.name for p in self.projections if p.plasticity])
        for given in self.inputs:
            self._check_input(given)
        for part in *self.populations, *self.inputs:
            if isinstance(part, Poisson | PoissonSource):
                most = highest_rate(self)
                rule = f"may be at most {most:g} Hz at this dt; share it among several inputs"
                check_range("rate", as_array("rate", part.rate), 0, most, rule)
        self._connect()

    def _check_input(self, given: Input) -> None:
        target = self.population_of(given.target)
        if isinstance(target, Source) and not isinstance(given, Silence):
            raise ValueError(f"{target.name} fires as it is told, and takes no input; use a Relay")
        if isinstance(given, Poisson) or (isinstance(given, Timed) and given.synapse is not None):
            synapse_named(target, given.synapse)

    def _connect(self) -> None:
        variables = {each.name: variables_of(each) for each in self.populations}
        inlets = {each.name: [*each.synapses] for each in self.populations}
        for projection in self.projections:
            ends = [self.population_of(end).name for end in (projection.source, projection.target)]
            if projection.plasticity:
                scheme = scheme_in(self, projection, projection.plasticity)
                for side, end in zip(ENDS, ends, strict=True):
                    variables[end] += [state_name(projection.name, key) for key in scheme.on(side)]
                inlets[ends[1]] += [projection.name] * scheme.delivers("on_step")
        for name in variables:
            check_distinct(f"variables of {name} and of its rules", variables[name])
            check_distinct(f"synapses of {name} and sums over its edges", inlets[name])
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


def highest_rate(network: Circuit) -> float:
    return MAX_POISSON_MEAN * 1000 / network.dt


def scheme_in(network: Circuit, projection: Projection, rule: Rule) -> Scheme:
    """Of a projection's rule."""
    ends = dict(
        zip(ENDS, map(network.population_of, (projection.source, projection.target)), strict=True)
    )
    scheme = scheme_of(
        rule,
        [(side, name) for side, end in ends.items() for name in variables_of(end)],
        [side for side, end in ends.items() if traits_of(end, network.dt, network.dtype).is_graded],
        Clock(network.dt, ends["post"].method),
        network.dtype,
    )
    return scheme.frozen() if projection.frozen else scheme


def ring_of(network: Circuit, projection: Projection, hook: str = "on_pre") -> Ring | None:
    """Where its spikes are delivered, if anywhere, or with "on_step" its sums."""
    target, rule = network.population_of(projection.target), projection.plasticity
    if isinstance(target, Source):
        if rule is None:
            raise ValueError(
                f"{target.name} fires as it is told, so {projection.name} does nothing"
            )
        return None
    if rule is None or scheme_in(network, projection, rule).delivers(hook):
        is_sum = hook == "on_step"
        return target.name, projection.name if is_sum else synapse_named(target, projection.synapse)
    if hook == "on_pre" and projection.synapse is not None:
        raise ValueError(
            f"{type(rule).__name__} drives its target itself, so {projection.name} takes no synapse"
        )
    return None


def queue_of(network: Circuit, projection: Projection) -> Ring:
    """Where its spikes wait out their delays: a ring, or the history of its sources."""
    ring = None if waits_at_source(projection) else ring_of(network, projection)
    return ring or (projection.name,)


def max_delay_steps(network: Circuit) -> int | None:
    if network.max_delay is None:
        return None
    steps = nearest_steps(network.max_delay, network.dt)
    return as_size("max_delay in steps", steps, 1, MAX_DELAY_STEPS)


def slots_of(network: Circuit, if_traced: dict[Ring, int]) -> Slots:
    """Slots are a power of two, so that the low bits of the clock pick one."""
    most, rings = max_delay_steps(network), dict[Ring, int]()
    for projection in network.projections:
        ring, longest = queue_of(network, projection), longest_delay(projection, network.dt, most)
        if longest is None and ring not in if_traced:
            raise TypeError(f"{projection.name} has traced delays, so give the network a max_delay")
        slots = if_traced[ring] if longest is None else 1 << longest.bit_length()
        rings[ring] = max(rings.get(ring, 0), slots)
        end = network.population_of(projection.target if len(ring) == 2 else projection.source)
        if slots * end.size > MAX_AXIS:
            raise ValueError(
                f"{end.name} needs {slots} slots for delays, but slots times neurons may be at "
                f"most {MAX_AXIS}; split the population"
            )
    plastic = [each for each in network.projections if each.plasticity]
    at_once = [ring_of(network, each, hook) for each in plastic for hook in ("on_pre", "on_step")]
    at_once += [(each.name, INLET) for each in network.populations if isinstance(each, SpikeSource)]
    return tuple(sorted(({ring: 2 for ring in at_once if ring} | rings).items()))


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
