"""A network, and the ways to advance it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import (
    MAX_AXIS,
    as_array,
    as_flag,
    as_key,
    as_size,
    check_range,
    is_integer,
    is_traced,
)
from jax_ops._sim import chunks, engine, stepping
from jax_ops._sim.clock import as_time
from jax_ops._sim.dynamics import dynamics_of, trace_names
from jax_ops._sim.inputs import MAX_EVENTS_PER_STEP, Input, Poisson, Timed
from jax_ops._sim.node import Node, as_parameter, check_kind, check_sizes, static
from jax_ops._sim.population import Group, Population, synapse_named
from jax_ops._sim.probes import MAX_STEPS, Counts, Probe, Trace, bytes_of, presented, recorded
from jax_ops._sim.projection import (
    MAX_DELAY_STEPS,
    Projection,
    column_view,
    delays_in_steps,
    slots_for,
)
from jax_ops._sim.state import Layout, State, check_state, layout_of_state

MAX_PARTS = 4096
MAX_RECORDED_BYTES = 2**34


class Network(Node):
    """Populations, with the projections between them and their inputs. A pytree.

    In each step, what arrives is added to the synapses, neurons advance and fire, and their spikes
    set off.

    Args:
        dt: The step, in ms.
        dtype: float32, or float64 where JAX has it enabled.
        max_delay: In ms. It sizes the state, and is needed only if delays are traced, or if a state
            must suit networks with different delays.

    >>> from jax_ops import sim
    >>> cells = sim.Population("cells", 2, sim.LIF(refractory=2))
    >>> network = sim.Network([cells], inputs=[sim.Constant(cells, [0, 30])])
    >>> state, counts = network.run(network.init(), 10_000, sim.Counts(cells))
    >>> counts.tolist()
    [0, 63]
    """

    populations: Sequence[Population]
    projections: Sequence[Projection] = ()
    inputs: Sequence[Input] = ()
    _: KW_ONLY
    dt: float = static(default=0.1)
    dtype: Any = static(default=np.float32)
    max_delay: float | None = static(default=None)
    # For each projection: its delays in steps, and its columns if it is plastic.
    delays: tuple[jax.Array, ...] = field(init=False, repr=False)
    views: tuple[tuple[jax.Array, ...], ...] = field(init=False, repr=False)
    # A population, a synapse and the slots of its ring, wherever projections arrive.
    rings: tuple[tuple[str, str, int], ...] = static(init=False)

    def __post_init__(self) -> None:
        self._set(
            populations=_as_parts("populations", self.populations, Population, "a Population"),
            projections=_as_parts("projections", self.projections, Projection, "a Projection"),
            inputs=_as_parts("inputs", self.inputs, Input, "a Constant, Poisson or Timed"),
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
            most = MAX_EVENTS_PER_STEP * 1000 / self.dt
            rule = f"may be at most {most:g} Hz at this dt; share it among several inputs"
            check_range("rate", as_array("rate", given.rate), 0, most, rule)

    def _connect(self) -> None:
        most = None
        if self.max_delay is not None:
            most = as_size("max_delay in steps", self.steps(self.max_delay), 1, MAX_DELAY_STEPS)
        delays, slots = [], dict[tuple[str, str], int]()
        for projection in self.projections:
            source, target = map(self.population_of, (projection.source, projection.target))
            steps, longest = delays_in_steps(projection, self.dt, most)
            delays.append(steps)
            ring = target.name, synapse_named(target, projection.synapse)
            slots[ring] = max(slots.get(ring, 0), slots_for(longest))
            if slots[ring] * target.size > MAX_AXIS:
                raise ValueError(
                    f"{target.name} needs {slots[ring]} slots for delays, but slots times neurons "
                    f"may be at most {MAX_AXIS}; split the population"
                )
            for end, name in zip((source, target), trace_names(projection), strict=True):
                if projection.plasticity and name in (*end.synapses, *end.neuron.initial()):
                    raise ValueError(
                        f"{end.name} has a {name!r}, which is the name of an STDP trace"
                    )
        self._set(
            delays=tuple(delays),
            views=tuple(column_view(p.W) if p.plasticity else () for p in self.projections),
            rings=tuple((*ring, count) for ring, count in slots.items()),
        )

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
        """The nearest number of steps to a duration in ms."""
        return round(as_time("duration", duration, least=0) / self.dt)

    def init(
        self, key: jax.Array | None = None, values: Mapping[str, Mapping[str, Any]] | None = None
    ) -> State:
        """The state at step 0.

        Args:
            key: Needed only for Poisson inputs.
            values: By population and name, variables that do not start at their model's default.
        """
        if key is None and any(isinstance(given, Poisson) for given in self.inputs):
            raise TypeError("a network with Poisson inputs needs a key, such as jax.random.key(0)")
        seed = (
            jnp.zeros(2, np.uint32)
            if key is None
            else jax.random.bits(as_key(key), (2,), np.uint32)
        )
        check_kind("values", values, Mapping | None, "a dict like {'cells': {'v': -60.0}}")
        state = _initial(self, seed)
        for name, given in (values or {}).items():
            size, variables = self._named(name).size, state.variables[name]
            check_kind(f"values[{name!r}]", given, Mapping, "a dict like {'v': -60.0}")
            for variable, value in given.items():
                _check_variable(name, variable, variables)
                value = as_parameter(variable, value, may_be_infinite=True)
                check_sizes(variable, value, size)
                variables[variable] = jnp.broadcast_to(jnp.array(value, self.dtype), size)
        return state

    def step(
        self, state: State, currents: Mapping[str, Any] | None = None
    ) -> tuple[State, dict[str, jax.Array]]:
        """One step, made of public primitives, so it can be differentiated and takes any model.

        Returns the state, and each population's spikes as floats, with surrogate gradients.

        Args:
            currents: By population, more input for this step.
        """
        self._check_state(state)
        check_kind("currents", currents, Mapping | None, "a dict like {'cells': 1.0}")
        extra = {name: as_parameter(name, value) for name, value in (currents or {}).items()}
        for name, value in extra.items():
            check_sizes(f"currents[{name!r}]", value, self._named(name).size)
        return stepping.step(self, state, extra)

    def run(self, state: State, steps: Any, record: Any = None) -> tuple[State, Any]:
        """Many steps in one kernel. It is pure, and works under `jit` and `vmap`, but not `grad`.

        Args:
            steps: It may be traced if only counts are recorded. A traced negative is 0.
            record: A `Spikes`, `Counts` or `Trace`, or any pytree of them. The second result is
                that pytree, with what each has recorded in its place.
        """
        probes, tree = self._as_probes(state, record)
        room = 0
        if not is_traced(steps):
            room = steps = as_size("steps", steps, 0, MAX_STEPS)
        elif steps.ndim or not is_integer(steps):
            raise TypeError(f"steps must be one integer, got {jax.typeof(steps)}")
        elif not all(isinstance(probe, Counts) for probe in probes):
            raise TypeError("steps must be concrete, since it decides the size of the recording")
        if (size := bytes_of(probes, room, self.dtype)) > MAX_RECORDED_BYTES:
            raise ValueError(
                f"a run may record {MAX_RECORDED_BYTES} bytes, not {size}; "
                "use simulate with on_chunk"
            )
        if all(isinstance(probe, Counts) for probe in probes):
            room = 0  # So that any number of steps shares one compilation.
        state, arrays = engine.run(self, state, steps, 0, probes=probes, room=room)
        pairs = zip(probes, arrays, strict=True)
        return state, tree.unflatten([presented(p, recorded(p, x, room)) for p, x in pairs])

    def simulate(
        self,
        state: State,
        steps: int,
        record: Any = None,
        *,
        on_chunk: Callable[[State, Any], object] | None = None,
        progress: bool = True,
    ) -> tuple[State, Any]:
        """`run` in chunks of a fraction of a second, with a progress bar. Records are NumPy arrays.

        Ctrl-C ends it after the current chunk, with an `Interrupted` that holds the results so far.

        Args:
            on_chunk: Takes the state and the records of each chunk. Rasters and traces are then
                not kept, so memory stays bounded: they are returned with no rows.
        """
        probes, tree = self._as_probes(state, record)
        if any(map(is_traced, jax.tree.leaves((self, state, steps)))):
            raise TypeError("simulate runs on the host; under jit or vmap, use run")
        check_kind("on_chunk", on_chunk, Callable | None, "a function of a state and records")
        steps, progress = as_size("steps", steps, 0, MAX_STEPS), as_flag("progress", progress)
        return chunks.simulate(self, state, steps, probes, tree, on_chunk, progress)

    def _check_state(self, state: State) -> None:
        as_dtype(self.dtype)
        if self not in _LAYOUTS:
            seed = jax.ShapeDtypeStruct((2,), np.uint32)
            _LAYOUTS[self] = layout_of_state(_initial.eval_shape(self, seed))
        check_state(state, _LAYOUTS[self])

    def _as_probes(self, state: State, record: Any) -> tuple[tuple[Probe, ...], Any]:
        self._check_state(state)
        leaves, tree = jax.tree.flatten(record, is_leaf=lambda x: isinstance(x, Node))
        probes = _as_parts("record", leaves, Probe, "a Spikes, Counts or Trace")
        for probe in probes:
            name = self.population_of(probe.group).name
            if isinstance(probe, Trace):
                _check_variable(name, probe.variable, state.variables[name])
        return probes, tree


# Working one out takes longer than a short run.
_LAYOUTS = WeakKeyDictionary[Network, Layout]()


@jax.jit
def _initial(network: Network, seed: jax.Array) -> State:
    def filled(value: Any, size: int) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(value, network.dtype), size)

    def rings() -> dict[str, dict[str, jax.Array]]:
        empty = {population.name: dict[str, jax.Array]() for population in network.populations}
        for name, synapse, slots in network.rings:
            empty[name][synapse] = jnp.zeros((slots, network._named(name).size), network.dtype)
        return empty

    variables = {
        each.name: {
            k: filled(v, each.size) for k, v in dynamics_of(network, each).initial().items()
        }
        for each in network.populations
    }
    weights = {p.name: filled(p.W.data, p.W.nnz) for p in network.projections if p.plasticity}
    return State(jnp.zeros((), np.int32), seed, variables, weights, rings(), rings())


def _as_parts(name: str, parts: Any, kind: Any, described: str) -> tuple[Any, ...]:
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


def _check_variable(population: str, name: str, variables: Mapping[str, Any]) -> None:
    if name not in variables:
        raise ValueError(f"{population} has no variable {name!r}, only {sorted(variables)}")
