"""A network's step in public primitives, and a whole run as a loop of it."""

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._bits.pack import pack_bits
from jax_ops._sim.dynamics import (
    Dynamics,
    Feed,
    dynamics_of,
    inputs_of,
    mean_events,
    stream_of,
    trace_names,
)
from jax_ops._sim.inputs import Poisson, Timed, poisson_counts, sample
from jax_ops._sim.population import Group, synapse_named
from jax_ops._sim.probes import Counts, Probe, Trace, layout_of, stride_of
from jax_ops._sim.state import State
from jax_ops._synapse.delay import deliver_delayed
from jax_ops._synapse.ring import take_arrivals
from jax_ops._synapse.update import update_on_post, update_on_pre

if TYPE_CHECKING:
    from jax_ops._sim.network import Network

Fired = dict[str, jax.Array]


def _of(group: Group, values: jax.Array) -> jax.Array:
    return values[..., group.start : group.stop]


def _signals(network: "Network", index: int, state: State) -> list[jax.Array | None]:
    population, signals = network.populations[index], list[Any]()
    for feed, given in enumerate(inputs_of(network, population)):
        if isinstance(given, Poisson):
            mean, stream = mean_events(given, network, population.size), stream_of(index, feed)
            signals.append(poisson_counts(mean, state.seed, stream, state.step, population.size))
        elif isinstance(given, Timed):
            signals.append(sample(given, state.step, population.size, network.dtype))
        else:
            signals.append(None)
    return signals


@partial(jax.jit, inline=True)
def step(network: "Network", state: State, currents: dict[str, Any]) -> tuple[State, Fired]:
    variables, fired, changes = {}, {}, {}
    pending = {name: dict(rings) for name, rings in state.pending.items()}
    for index, population in enumerate(network.populations):
        name, arrivals = population.name, {}
        for synapse, ring in state.pending[name].items():
            arrivals[synapse], pending[name][synapse] = take_arrivals(ring, state.step)
        dynamics, signals = dynamics_of(network, population), _signals(network, index, state)
        if name in currents:
            extra = Feed(jnp.asarray(currents[name], network.dtype), None)
            dynamics, signals = dynamics.replace(feeds=[*dynamics.feeds, extra]), [*signals, None]
        axes = jax.tree.map(lambda leaf: 0 if leaf.ndim else None, dynamics)
        advance = jax.vmap(Dynamics.advance, (axes, 0, 0, 0), axis_size=population.size)
        results = advance(dynamics, state.variables[name], arrivals, signals)
        results = jax.tree.map(lambda x: x.astype(network.dtype), results)
        variables[name], fired[name], changes[name] = results

    weights = {}
    for projection, delays in zip(network.projections, network.delays, strict=True):
        source, target, rule = projection.source, projection.target, projection.plasticity
        data = state.weights[projection.name] if rule else projection.W.data.astype(network.dtype)
        W, spikes = projection.W.with_data(data), _of(source, fired[source.population])
        rings = pending[target.population]
        synapse = synapse_named(network.population_of(target), projection.synapse)
        ring = deliver_delayed(_of(target, rings[synapse]), state.step, spikes, W, delays)
        rings[synapse] = rings[synapse].at[:, target.start : target.stop].set(ring)
        if rule:
            (pre, post), bounds = trace_names(projection), (rule.low, rule.high)
            W = update_on_pre(W, spikes, _of(target, changes[target.population][post]), bounds)
            on_post = _of(source, changes[source.population][pre])
            W = update_on_post(W, _of(target, fired[target.population]), on_post, bounds)
            weights[projection.name] = W.data
    changed = {"variables": variables, "weights": weights, "pending": pending}
    return state.replace(step=state.step + 1, **changed), fired


def run_in_steps(
    network: "Network",
    state: State,
    steps: jax.Array,
    elapsed: jax.Array,
    probes: tuple[Probe, ...],
    room: int,
) -> tuple[State, list[jax.Array]]:
    """What the engine computes, for platforms that it has no kernel for."""

    def noted(probe: Probe, array: jax.Array, t: Any, state: State, fired: Fired) -> jax.Array:
        group, every = probe.group, stride_of(probe)
        spikes = _of(group, fired[group.population]) != 0
        if isinstance(probe, Counts) or not len(array):
            return array + spikes if isinstance(probe, Counts) else array
        if isinstance(probe, Trace):
            row = _of(group, state.variables[group.population][probe.variable])
        else:
            row = pack_bits(spikes)
        passed = elapsed % every + t + 1
        place = jnp.where(passed % every == 0, passed // every - 1, len(array))
        return array.at[place].set(row, mode="drop")

    def advance(t: Any, carry: tuple[State, list[jax.Array]]) -> tuple[State, list[jax.Array]]:
        state, fired = step(network, carry[0], {})
        return state, [noted(*pair, t, state, fired) for pair in zip(probes, carry[1], strict=True)]

    empty = [jnp.zeros_like(layout_of(probe, room, network.dtype)) for probe in probes]
    return lax.fori_loop(np.int32(0), steps, advance, (state, empty))
