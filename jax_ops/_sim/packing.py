"""Lays a network out as the handler takes it, which `src/ops/sim/plan.rs` describes."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._sim.dynamics import (
    Dynamics,
    dynamics_of,
    inputs_of,
    mean_events,
    stream_of,
    trace_names,
)
from jax_ops._sim.inputs import Poisson, Timed, poisson_terms
from jax_ops._sim.population import Group, Population, synapse_named
from jax_ops._sim.probes import Counts, Probe, Trace
from jax_ops._sim.program import Builder, Fixed, Value
from jax_ops._sim.projection import Projection
from jax_ops._sim.state import Arrays, State

if TYPE_CHECKING:
    from jax_ops._sim.network import Network

# Arrays over a population are padded to a multiple of this.
TILE = 256


@jax.tree_util.register_static
@dataclass(frozen=True)
class Plan:
    text: str


class Packed(NamedTuple):
    """The small arrays of one network, joined by kind."""

    plan: Plan
    integers: jax.Array
    scalars: jax.Array
    rows: jax.Array
    variables: jax.Array
    pending: jax.Array
    remainder: jax.Array


def _padded_size(size: int) -> int:
    return -(-size // TILE) * TILE


def _joined(arrays: list[jax.Array], dtype: np.dtype) -> jax.Array:
    def padded(x: jax.Array) -> jax.Array:
        spare = _padded_size(x.shape[-1]) - x.shape[-1]
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]).ravel()

    return jnp.concatenate([jnp.zeros(0, dtype), *map(padded, arrays)])


def in_order(network: "Network", arrays: Arrays) -> list[jax.Array]:
    return [x for each in network.populations for x in jax.tree.leaves(arrays[each.name])]


def split(network: "Network", joined: jax.Array, like: Arrays) -> Arrays:
    """Undoes `_joined`. All arrays have the members as their first axis."""
    arrays, start = {each.name: dict[str, Any]() for each in network.populations}, 0
    for population in network.populations:
        for name, array in sorted(like[population.name].items()):
            shape = (*array.shape[1:-1], _padded_size(population.size))
            piece = joined[:, start : (start := start + int(np.prod(shape)))]
            arrays[population.name][name] = piece.reshape(-1, *shape)[..., : population.size]
    return arrays


def timed_inputs(network: "Network") -> list[Timed]:
    inputs = [given for each in network.populations for given in inputs_of(network, each)]
    return [given for given in inputs if isinstance(given, Timed)]


def _population(network: "Network", index: int, state: State) -> tuple[Any, list[Any], list[Any]]:
    """Its part of the plan, its scalars and its rows."""
    population = network.populations[index]
    builder = Builder(type(population.neuron).__name__, network.dtype)
    names, rings = sorted(state.variables[population.name]), state.pending[population.name]

    def fixed(array: jax.Array) -> Fixed:
        return Fixed(array, is_row=array.ndim > 0)

    signals, timed = list[Value | None](), list[Any]()
    for feed, given in enumerate(inputs_of(network, population)):
        if isinstance(given, Poisson):
            terms = poisson_terms(mean_events(given, network, population.size))
            signals.append(builder.emit("poisson", feed, *map(fixed, terms)))
        elif isinstance(given, Timed):
            signals.append(builder.emit("sample", len(timed)))
            is_shared = given.values.ndim == 1
            timed.append({**_range(given.target), "is_shared": is_shared, "hold": given.hold})
        else:
            signals.append(None)
    after, fired, changes = builder.call(
        Dynamics.advance,
        jax.tree.map(fixed, dynamics_of(network, population)),
        {name: builder.emit("variable", k) for k, name in enumerate(names)},
        {name: builder.emit("arrivals", k) for k, name in enumerate(sorted(rings))},
        signals,
    )
    results = {"updates": jax.tree.leaves(after), "spike": fired}
    results["changes"] = jax.tree.leaves(changes)
    instructions, numbers, scalars, rows = builder.finish(results)
    described = {
        "size": population.size,
        "stream": stream_of(index, 0),
        "scalars": len(scalars),
        "rows": len(rows),
        "slots": [len(ring) for ring in jax.tree.leaves(rings)],
        "timed": timed,
        "program": {"instructions": instructions, **numbers},
    }
    return described, scalars, rows


def _range(group: Group) -> dict[str, int]:
    return {"first": group.start, "count": group.size}


def _group(network: "Network", group: Group) -> dict[str, int]:
    names = [population.name for population in network.populations]
    return {"population": names.index(group.population), **_range(group)}


def _traces(network: "Network", population: Population) -> list[str]:
    plastic = [projection for projection in network.projections if projection.plasticity]
    ends = [zip((p.source, p.target), trace_names(p), strict=True) for p in plastic]
    return sorted(
        name for end in ends for group, name in end if group.population == population.name
    )


def _projection(network: "Network", projection: Projection, state: State) -> dict[str, Any]:
    source, target = map(network.population_of, (projection.source, projection.target))
    ends = zip((source, target), trace_names(projection), strict=True)
    return {
        "source": _group(network, projection.source),
        "target": _group(network, projection.target),
        "ring": sorted(state.pending[target.name]).index(synapse_named(target, projection.synapse)),
        "changes": projection.plasticity and [_traces(network, p).index(name) for p, name in ends],
    }


def _probe(network: "Network", probe: Probe, state: State) -> dict[str, Any]:
    kind: Any = "counts" if isinstance(probe, Counts) else "spikes"
    if isinstance(probe, Trace):
        variable = sorted(state.variables[probe.group.population]).index(probe.variable)
        kind = {"trace": {"variable": variable, "every": probe.every}}
    return {"group": _group(network, probe.group), "kind": kind}


def pack(
    network: "Network", state: State, steps: jax.Array, elapsed: jax.Array, probes: Any
) -> Packed:
    populations = [_population(network, i, state) for i in range(len(network.populations))]
    plan = {
        "populations": [described for described, _, _ in populations],
        "projections": [_projection(network, each, state) for each in network.projections],
        "probes": [_probe(network, probe, state) for probe in probes],
    }
    seed = lax.bitcast_convert_type(state.seed, np.int32)
    starts = [timed.start for timed in timed_inputs(network)]
    return Packed(
        Plan(json.dumps(plan, separators=(",", ":"))),
        jnp.stack([steps, elapsed, state.step, seed[0], seed[1], *starts]).astype(np.int32),
        jnp.array([x for _, scalars, _ in populations for x in scalars], network.dtype),
        _joined([x for _, _, rows in populations for x in rows], network.dtype),
        *(
            _joined(in_order(network, arrays), network.dtype)
            for arrays in (state.variables, state.pending, state.remainder)
        ),
    )
