"""Lowers a network to the one plan that `step` and the engine both run."""

from bisect import bisect_left
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sim.dynamics import Dynamics, Feed, Fluctuation
from jax_ops._sim.ends import End
from jax_ops._sim.layers import Layer, first_streams, layers_of, parameters_of, random_rules
from jax_ops._sim.model.circuit import Circuit, queue_of, ring_of, scheme_in
from jax_ops._sim.model.clock import Clock
from jax_ops._sim.model.inputs import Noise, Poisson, Silence, Timed
from jax_ops._sim.model.node import Node, check_sizes, static
from jax_ops._sim.model.noise import FIRST_STREAM, MAX_DRAWS
from jax_ops._sim.model.population import Group, Population, traits_of, variables_of
from jax_ops._sim.model.projection import Projection, delays_of, timed_delays, waits_at_source
from jax_ops._sim.model.rules import HOOKS, Rule
from jax_ops._sim.model.scheme import ENDS, Scheme
from jax_ops._sim.model.sources import INLET, PoissonSource
from jax_ops._sim.resolution import Resolution, has_fine_steps
from jax_ops._sim.wiring import Indexes, Schedule, View, Wiring, longest_in
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._surrogate import without_derivative
from jax_ops._synapse.delay import Timing
from jax_ops._synapse.low_rank import LowRank
from jax_ops._synapse.procedural import Procedural
from jax_ops._synapse.taps import Taps


class Events(Node):
    """Poisson events."""

    # In one step.
    mean: Any
    # With its population's, what sets its random numbers apart.
    stream: int = static()
    # What the mean is multiplied by, if it changes over time.
    rates: Timed | None = None


class Cells(Node):
    """A population with all that feeds it."""

    name: str = static()
    size: int = static()
    stream: int = static()
    dynamics: Dynamics
    # For each feed of the dynamics: events, timed inputs that lie apart, or None for a constant.
    signals: list[Events | list[Timed] | None]
    # Whether its spikes may be other than 1.
    is_graded: bool = static()
    # Spikes of size 1 for its one ring.
    schedule: Schedule | None = None
    # If it is one of several equal ranges of a population, which.
    place: Any = None

    @property
    def draw_streams(self) -> range:
        """Of the words that its dynamics take, counted from its own."""
        return range(FIRST_STREAM, FIRST_STREAM + self.dynamics.draws)


class Link(Node):
    """A projection with fixed weights, with its ring and its delays settled."""

    source: Group = static()
    target: Group = static()
    synapse: str = static()
    W: CSR | Procedural
    delays: Any
    timing: Timing = static()
    # The matrix that the delays came on, if any.
    of_delays: CSR | CSC | None
    # Where neurons are chosen by index, the entries as the engine takes them.
    view: View | None
    # If it has only some targets of a procedural matrix, those, or one past the last for none.
    columns: Any = None

    @property
    def weights(self) -> jax.Array:
        """One for each entry, one for all, or the ends of a procedural range."""
        return self.W.weights if isinstance(self.W, Procedural) else self.W.data

    @property
    def outdegree(self) -> int | None:
        """Of a procedural matrix."""
        return self.W._outdegree if isinstance(self.W, Procedural) else None

    def with_weights(self, weights: jax.Array) -> "Link":
        W = self.W
        return self.replace(
            W=W._with_weights(weights) if isinstance(W, Procedural) else W.with_data(weights)
        )


class RuleLink(Node):
    """One with a rule."""

    name: str = static()
    source: Group = static()
    target: Group = static()
    # The synapse that each hook delivers to, if any.
    synapses: tuple[tuple[str, str], ...] = static()
    W: CSR
    rule: Rule
    wiring: Wiring
    scheme: Scheme = static()
    # Whether a spike reaches an edge after its delay. If not, what the edge delivers is delayed.
    waits: bool = static()
    longest_delay: int = static()
    # The first of those of its random numbers, which lie above all populations'.
    stream: int = static()
    # Of its entries, for those random numbers, if it has only some of a projection's.
    numbers: Any = None

    @property
    def delay_groups(self) -> int:
        """For each source, in its view."""
        return (self.wiring.by_source.indptr.shape[-1] - 1) // self.source._span


class Plan(Node):
    populations: list[Cells]
    links: list[Link]
    rules: list[RuleLink]
    dtype: np.dtype = static()
    # The steps that neurons can take without each other's spikes. None if only the delays can say.
    least_delay: int | None = static()

    def cells(self, name: str) -> Cells:
        return next(cells for cells in self.populations if cells.name == name)

    def rule(self, name: str) -> RuleLink:
        return next(link for link in self.rules if link.name == name)

    def end(self, link: RuleLink, side: str) -> tuple[Cells, int]:
        """A population, and the number of the link's end among its own."""
        cells = self.cells((link.source if side == "pre" else link.target).population)
        return cells, [(x.projection, x.side) for x in cells.dynamics.ends].index((link.name, side))


def lower(network: Circuit, resolution: Resolution, indexes: Indexes) -> Plan:
    links, rules, drawing = [], [], random_rules(network)
    for projection, wiring in zip(network.projections, indexes.wirings, strict=True):
        if isinstance(wiring, Wiring):
            stream = 2**31 + bisect_left(drawing, projection.name) * len(HOOKS) * MAX_DRAWS
            rules.append(_rule_link(network, projection, resolution, wiring, stream))
        else:
            links += _links(network, projection, resolution, wiring)
    populations = [
        cells.replace(schedule=indexes.schedules.get(cells.name))
        for cells in lower_populations(network, resolution)
    ]
    graded = {cells.name for cells in populations if cells.is_graded}
    must_meet = rules or not links or any(link.source.population in graded for link in links)
    least = resolution.least_delay
    must_meet = must_meet or any(link.timing.most == 1 for link in links)
    return Plan(populations, links, rules, network.dtype, 1 if must_meet else least)


def lower_populations(network: Circuit, resolution: Resolution) -> list[Cells]:
    """With no schedules."""
    streams = first_streams(network, resolution.has_listed_streams)
    return [_cells(network, resolution, *x) for x in zip(network.populations, streams, strict=True)]


def _rule_link(
    network: Circuit, projection: Projection, resolution: Resolution, wiring: Wiring, stream: int
) -> RuleLink:
    rings = {hook: ring_of(network, projection, hook) for hook in ("on_pre", "on_step")}
    longest = longest_in(network, projection, resolution)
    # Only for the error that a derivative in them must give.
    _rounded(jnp.asarray(timed_delays(projection, network.dt, longest)[0]))
    return RuleLink(
        name=projection.name,
        source=projection.source,
        target=projection.target,
        synapses=tuple((hook, ring[1]) for hook, ring in rings.items() if ring),
        W=projection.W,
        rule=wiring.rule._spoiled(network.dtype),
        wiring=wiring._replace(rule=None),  # type: ignore[arg-type]
        scheme=scheme_in(network, projection, wiring.rule),
        waits=waits_at_source(projection),
        longest_delay=longest,
        stream=stream,
    )


def _links(
    network: Circuit, projection: Projection, resolution: Resolution, view: View | None
) -> list[Link]:
    longest = longest_in(network, projection, resolution)
    delays, timing = timed_delays(projection, network.dt, longest)
    link = Link(
        source=projection.source,
        target=projection.target,
        synapse=queue_of(network, projection)[1],
        W=projection.W.tocsr() if isinstance(projection.W, LowRank) else projection.W,
        delays=jnp.asarray(delays),
        timing=timing,
        of_delays=delays_of(projection)[2],
        view=view,
    )
    if not projection.interpolate:
        return [link.replace(delays=_rounded(link.delays))]
    taps = Taps(link.delays.astype(network.dtype), 1.0, timing.least, timing.most)
    return [
        link.with_weights(link.weights.astype(network.dtype) * shares).replace(delays=slots)
        for slots, shares in map(taps.at, range(2))
    ]


def _rounded(delays: jax.Array) -> jax.Array:
    message = (
        "a delay that is rounded to steps has no derivative; give its Projection interpolate=True, "
        "or hold it fixed with delay_steps or jax.lax.stop_gradient"
    )
    return without_derivative(message, delays)


def _cells(network: Circuit, resolution: Resolution, population: Population, stream: int) -> Cells:
    dtype, is_listed = network.dtype, resolution.has_listed_streams
    population._check_sizes()
    traits = traits_of(population, network.dt, dtype)
    layers = layers_of(network, population, is_listed)
    silent = [x.joined([y.where for y in x.inputs]) for x in layers if issubclass(x.kind, Silence)]
    pairs = list(zip(layers, parameters_of(layers, is_listed), strict=True))
    noises = [own for layer, own in pairs if issubclass(layer.kind, Noise)]
    pairs = [pair for pair in pairs if not issubclass(pair[0].kind, Noise | Silence)]
    feeds = [Feed(own[0], layer.synapse) for layer, own in pairs]
    signals = [_signal(layer, own, network.dt) for layer, own in pairs]
    if isinstance(population, PoissonSource):
        feeds, signals = [Feed(1.0, INLET)], [_emitted(population, network.dt, dtype)]
    dynamics = Dynamics(
        population.neuron._spoiled(dtype),
        {name: synapse._spoiled(dtype) for name, synapse in population.synapses.items()},
        feeds,
        _fluctuations(population, noises),
        _ends(network, population),
        sum(silent) if silent else None,
        has_fine_steps(network, population) if population.name in resolution.fine else None,
        Clock(network.dt, population.method),
        dtype,
        traits.draws,
    )
    check_sizes(population.name, dynamics, population.size)
    return Cells(
        population.name,
        population.size,
        stream,
        jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), dynamics),
        signals,
        traits.is_graded,
    )


def _emitted(source: PoissonSource, dt: float, dtype: np.dtype) -> Events:
    if source.hold is not None:
        return Events(jnp.asarray(dt / 1000, dtype), 0, source._timed())
    check_sizes("rate", source.rate, source.size)
    return Events(jnp.asarray(source.rate, dtype) * (dt / 1000), 0)


def _signal(layer: Layer, parameters: list[Any], dt: float) -> Events | list[Timed] | None:
    if issubclass(layer.kind, Poisson):
        return Events(parameters[1] * (dt / 1000), layer.stream)
    return layer.inputs if issubclass(layer.kind, Timed) else None


def _fluctuations(population: Population, layers: list[list[Any]]) -> list[Fluctuation]:
    """Layers with a `tau` come first."""
    found = []
    for k, (sigma, *taus) in enumerate(layers):
        tau, name = (taus[0], f"noise_{k}" if k else "noise") if taus else (None, None)
        if name in (*population.synapses, *variables_of(population)):
            raise ValueError(f"{population.name} has a {name!r}, which is the name of its Noise")
        found.append(Fluctuation(sigma, tau, name))
    return found


def _ends(network: Circuit, population: Population) -> list[End]:
    return [
        End(rule._shared()._spoiled(network.dtype), each.name, side, scheme_in(network, each, rule))
        for each in network.projections
        if (rule := each.plasticity)
        for side, group in zip(ENDS, (each.source, each.target), strict=True)
        if group.population == population.name
    ]
