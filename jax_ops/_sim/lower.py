"""Lowers a network to the one plan that `step` and the engine both run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sim.dynamics import Dynamics, Feed, Fluctuation, SpikeTrace
from jax_ops._sim.layers import Layer, first_streams, layers_of, own_draws
from jax_ops._sim.model.circuit import Circuit, max_delay_steps, ring_of
from jax_ops._sim.model.clock import Clock
from jax_ops._sim.model.inputs import Noise, Poisson, Timed
from jax_ops._sim.model.node import Node, check_sizes, finite_or_nan, static
from jax_ops._sim.model.noise import FIRST_STREAM
from jax_ops._sim.model.population import Group, Population
from jax_ops._sim.model.projection import STDP, Projection, delays_of, timed_delays, trace_names
from jax_ops._sim.resolution import Resolution, has_fine_steps
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._synapse.delay import Timing
from jax_ops._synapse.taps import Taps


class Events(Node):
    """Poisson events."""

    # In one step.
    mean: Any
    # With its population's, what sets its random numbers apart.
    stream: int = static()


class Cells(Node):
    """A population with all that feeds it."""

    name: str = static()
    size: int = static()
    stream: int = static()
    dynamics: Dynamics
    # For each feed of the dynamics: events, timed inputs that lie apart, or None for a constant.
    signals: list[Events | list[Timed] | None]

    @property
    def draw_streams(self) -> range:
        """Of the words that its dynamics take, counted from its own."""
        return range(FIRST_STREAM, FIRST_STREAM + self.dynamics.draws)


class Link(Node):
    """A projection with its ring and its delays settled."""

    name: str = static()
    source: Group = static()
    target: Group = static()
    synapse: str = static()
    W: CSR
    delays: Any
    timing: Timing = static()
    # The matrix that the delays came on, if any.
    of_delays: CSR | CSC | None
    rule: STDP | None
    # The variables of its source and of its target.
    traces: tuple[str, str] = static()


class Plan(Node):
    populations: list[Cells]
    links: list[Link]
    dtype: np.dtype = static()


def lower(network: Circuit, resolution: Resolution) -> Plan:
    streams = first_streams(network, resolution.has_listed_streams)
    populations = [
        _cells(network, resolution, *x) for x in zip(network.populations, streams, strict=True)
    ]
    links = [x for each in network.projections for x in _links(network, each, resolution)]
    return Plan(populations, links, network.dtype)


def _links(network: Circuit, projection: Projection, resolution: Resolution) -> list[Link]:
    ring = ring_of(network, projection)
    longest = max_delay_steps(network) or dict(resolution.slots)[ring] - 1
    delays, timing = timed_delays(projection, network.dt, longest)
    link = Link(
        name=projection.name,
        source=projection.source,
        target=projection.target,
        synapse=ring[1],
        W=projection.W,
        delays=jnp.asarray(delays),
        timing=timing,
        of_delays=delays_of(projection)[2],
        rule=projection.plasticity,
        traces=trace_names(projection),
    )
    if not projection.interpolate:
        return [link.replace(delays=_rounded(link.delays))]
    taps = Taps(link.delays.astype(network.dtype), 1.0, timing.least, timing.most)
    return [
        link.replace(W=link.W.with_data(link.W.data.astype(network.dtype) * shares), delays=slots)
        for slots, shares in map(taps.at, range(2))
    ]


@jax.custom_jvp
def _rounded(delays: jax.Array) -> jax.Array:
    return delays


@_rounded.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(
        "a delay that is rounded to steps has no derivative; give its Projection interpolate=True, "
        "or hold it fixed with delay_steps or jax.lax.stop_gradient"
    )


def _cells(network: Circuit, resolution: Resolution, population: Population, stream: int) -> Cells:
    dtype, is_listed = network.dtype, resolution.has_listed_streams
    check_sizes(population.name, population, population.size)
    layers = layers_of(network, population, is_listed)
    noises = [layer for layer in layers if issubclass(layer.kind, Noise)]
    layers = [layer for layer in layers if not issubclass(layer.kind, Noise)]
    dynamics = Dynamics(
        population.neuron._spoiled(dtype),
        {name: synapse._spoiled(dtype) for name, synapse in population.synapses.items()},
        [Feed(layer.gain(), layer.synapse) for layer in layers],
        _fluctuations(population, noises),
        _traces(network, population),
        has_fine_steps(network, population) if population.name in resolution.fine else None,
        Clock(network.dt, population.method),
        dtype,
        own_draws(network, population),
    )
    check_sizes(population.name, dynamics, population.size)
    return Cells(
        population.name,
        population.size,
        stream,
        jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), dynamics),
        [_signal(layer, network.dt) for layer in layers],
    )


def _signal(layer: Layer, dt: float) -> Events | list[Timed] | None:
    if issubclass(layer.kind, Poisson):
        return Events(layer.mean_events(dt), layer.stream)
    return layer.inputs if issubclass(layer.kind, Timed) else None


def _fluctuations(population: Population, layers: list[Layer]) -> list[Fluctuation]:
    """Layers with a `tau` come first."""
    found = []
    for k, layer in enumerate(layers):
        inputs = [given._spoiled(layer.dtype) for given in layer.inputs]
        sigma, tau, name = finite_or_nan(layer.joined([x.sigma for x in inputs])), None, None
        if inputs[0].tau is not None:
            tau, name = layer.joined([x.tau for x in inputs], 1), f"noise_{k}" if k else "noise"
        if name in (*population.synapses, *population.neuron.initial()):
            raise ValueError(f"{population.name} has a {name!r}, which is the name of its Noise")
        found.append(Fluctuation(sigma, tau, name))
    return found


def _traces(network: Circuit, population: Population) -> dict[str, SpikeTrace]:
    traces = {}
    for projection in network.projections:
        if projection.plasticity:
            rule, (pre, post) = (
                projection.plasticity._spoiled(network.dtype),
                trace_names(projection),
            )
            if projection.source.population == population.name:
                traces[pre] = SpikeTrace(rule.tau_pre, rule.potentiation, counts_this_step=True)
            if projection.target.population == population.name:
                traces[post] = SpikeTrace(rule.tau_post, -rule.depression, counts_this_step=False)
    return traces
