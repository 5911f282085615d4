"""One step of one neuron, with its synapses, inputs and traces. `step` and `run` share it."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sim.clock import Clock
from jax_ops._sim.inputs import Constant, Input, Poisson
from jax_ops._sim.neurons import Drive, Neuron, Variables
from jax_ops._sim.node import Node, check_sizes, static
from jax_ops._sim.population import Group, Population, synapse_named
from jax_ops._sim.projection import Projection
from jax_ops._sim.synapses import Delta, Synapse, decayed
from jax_ops._surrogate import with_slope

if TYPE_CHECKING:
    from jax_ops._sim.network import Network


class Feed(Node):
    """An input adds its signal times `gain` to a synapse, or with none to the current."""

    gain: Any
    synapse: str | None = static()


class SpikeTrace(Node):
    """One side of STDP. `gain` times the trace is what the other side's spikes add to weights."""

    tau: Any
    gain: Any
    counts_this_step: bool = static()


class Dynamics(Node):
    """Its leaves are numbers or have one for each neuron. `advance` takes them as numbers."""

    neuron: Neuron
    synapses: dict[str, Synapse]
    feeds: list[Feed]
    traces: dict[str, SpikeTrace]
    clock: Clock = static()

    def initial(self) -> Variables:
        decaying = [name for name, kind in self.synapses.items() if not isinstance(kind, Delta)]
        return {**self.neuron.initial(), **dict.fromkeys([*decaying, *self.traces], 0.0)}

    def advance(
        self, before: Variables, arrivals: Variables, signals: list[Any]
    ) -> tuple[Variables, Any, Variables]:
        """The new variables, the spike as 0 or 1, and each trace's change of weights.

        A signal of None is 1.
        """
        received: dict[str | None, Any] = dict(arrivals.items())
        for feed, signal in zip(self.feeds, signals, strict=True):
            amount = feed.gain if signal is None else feed.gain * signal
            received[feed.synapse] = received.get(feed.synapse, 0.0) + amount

        after, total = {}, Drive(current=received.get(None, 0.0))
        for name, synapse in self.synapses.items():
            if isinstance(synapse, Delta):
                drive = Drive(jump=received.get(name, 0.0))
            else:
                value = before[name] + received.get(name, 0.0)
                after[name], drive = decayed(synapse, value, self.clock, self.neuron.leak_rate())
            total = Drive(*(a + b for a, b in zip(total, drive, strict=True)))

        own = {name: before[name] for name in self.neuron.initial()}
        updated, fired = _checked(
            self.neuron, own, self.neuron.update(dict(own), total, self.clock)
        )

        changes = {}
        for name, trace in self.traces.items():
            earlier = before[name] * jnp.exp(-self.clock.dt / trace.tau)
            after[name] = earlier + fired
            changes[name] = trace.gain * (after[name] if trace.counts_this_step else earlier)
        return after | updated, fired, changes


def _checked(neuron: Neuron, before: Variables, result: Any) -> tuple[Variables, Any]:
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)
    if not is_pair or set(result[0]) != set(before) or any(map(np.ndim, jax.tree.leaves(result))):
        raise TypeError(
            f"{type(neuron).__name__}.update must return a dict of the numbers {sorted(before)} "
            f"and one spike, got {jax.tree.map(np.shape, result)} as shapes"
        )
    fired = jnp.asarray(result[1])
    # The kernels know only whether a neuron fired, so the value is made 0 or 1 here too.
    return result[0], fired if fired.dtype == bool else with_slope((fired != 0) * 1.0, fired, 1.0)


def trace_names(projection: Projection) -> tuple[str, str]:
    """The variables of its source and of its target."""
    return f"{projection.name}_pre", f"{projection.name}_post"


def inputs_of(network: "Network", population: Population) -> list[Input]:
    return [given for given in network.inputs if given.target.population == population.name]


def spread(value: Any, group: Group, size: int) -> Any:
    """A group's parameter as one of its population, which is zero elsewhere."""
    if group.size == size:
        return value
    return jnp.pad(jnp.broadcast_to(value, group.size), (group.start, size - group.stop))


def mean_events(given: Poisson, network: "Network", size: int) -> jax.Array:
    return spread(jnp.asarray(given.rate, network.dtype) * (network.dt / 1000), given.target, size)


def stream_of(population: int, feed: int) -> int:
    """What sets one Poisson input's random numbers apart from the others'."""
    return population << 16 | feed


def dynamics_of(network: "Network", population: Population) -> Dynamics:
    feeds = []
    for given in inputs_of(network, population):
        if isinstance(given, Constant):
            feeds.append(Feed(spread(given.current, given.target, population.size), None))
        elif isinstance(given, Poisson):
            gain = given.weight
            gain = spread(gain, given.target, population.size) if np.ndim(gain) else gain
            feeds.append(Feed(gain, synapse_named(population, given.synapse)))
        else:
            feeds.append(Feed(1.0, given.synapse))
    traces = {}
    for projection in network.projections:
        if rule := projection.plasticity:
            pre, post = trace_names(projection)
            if projection.source.population == population.name:
                traces[pre] = SpikeTrace(rule.tau_pre, rule.potentiation, counts_this_step=True)
            if projection.target.population == population.name:
                traces[post] = SpikeTrace(rule.tau_post, -rule.depression, counts_this_step=False)
    clock = Clock(network.dt, population.method)
    dynamics = Dynamics(population.neuron, dict(population.synapses), feeds, traces, clock)
    check_sizes(population.name, dynamics, population.size)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, network.dtype), dynamics)
