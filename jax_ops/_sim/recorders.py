"""What the engine records for each probe, and how that becomes the probe's result.

Its own recorders know only whether a neuron fired. Sizes are tallied by the neuron's program.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._bits.pack import unpack_bits
from jax_ops._program.words import from_words
from jax_ops._sim.edges import STAMP, brought_up
from jax_ops._sim.lower import Cells, Plan
from jax_ops._sim.model import wide
from jax_ops._sim.model.probes import Counts, Probe, Spikes, Trace, Weights, counted, layout_of
from jax_ops._sim.model.rules import Key
from jax_ops._sim.model.scheme import edge_name
from jax_ops._sim.model.state import State

Tallies = dict[str, Any]


def _tally_of(probe: Probe, plan: Plan) -> str | None:
    if not isinstance(probe, Counts | Spikes) or not plan.cells(probe.group.population).is_graded:
        return None
    if isinstance(probe, Counts):
        return "count" if probe.dtype is None else "total"
    return None if probe.dtype is None else "size"


def tallies_of(cells: Cells, plan: Plan, probes: Sequence[Probe]) -> Tallies:
    """At the start of a run."""
    own = (p for p in probes if not isinstance(p, Weights) and p.group.population == cells.name)
    names = {name for probe in own if (name := _tally_of(probe, plan))}
    names |= {"lack"} if "total" in names else set()
    return {k: jnp.zeros(cells.size, np.int32 if k == "count" else plan.dtype) for k in names}


def tallied(tallies: Tallies, spike: Any) -> Tallies:
    after = {"size": spike}
    if "count" in tallies:
        after["count"] = counted(tallies["count"], spike)
    if "total" in tallies:  # Kahan's sum.
        after["total"] = tallies["total"] + (term := spike + tallies["lack"])
        after["lack"] = jnp.nan_to_num(term - (after["total"] - tallies["total"]))
    return {name: after[name] for name in tallies}


class Recorder(NamedTuple):
    probe: Probe
    # "counts" or "spikes"; or the part of what a population carries, and a name in it; or what an
    # edge keeps.
    subject: Any
    array: jax.ShapeDtypeStruct


def recorders_of(probe: Probe, plan: Plan, state: State, capacity: int) -> list[Recorder]:
    real = jax.ShapeDtypeStruct(layout_of(probe, capacity, state).shape, plan.dtype)
    if isinstance(probe, Weights):
        return [Recorder(probe, key, real) for key in _keys(probe, plan)]
    if isinstance(probe, Trace):
        return [Recorder(probe, ("variables", probe.variable), real)]
    if tally := _tally_of(probe, plan):
        return [Recorder(probe, ("tallies", tally), real)] * isinstance(probe, Spikes)
    bits = layout_of(type(probe)(probe.group), capacity, state)
    return [Recorder(probe, "counts" if isinstance(probe, Counts) else "spikes", bits)]


def _keys(probe: Weights, plan: Plan) -> list[Key]:
    scheme = plan.rule(probe.projection).scheme
    key = next(key for key in scheme.on_edges if edge_name(key) == probe.variable)
    return [key, STAMP] if scheme.is_lazy and key in scheme.decaying else [key]


def finished(
    probe: Probe, plan: Plan, first: State, arrays: list[jax.Array], tallies: dict[str, Tallies]
) -> jax.Array:
    """From the arrays of its recorders, for one trial that started in the state `first`."""
    dtype = layout_of(probe, 0, first).dtype
    if isinstance(probe, Weights) and len(arrays) > 1:
        link, (key, _) = plan.rule(probe.projection), _keys(probe, plan)
        rows = jnp.arange(1, len(arrays[0]) + 1, dtype=np.int32)
        now = rows * probe.every - wide.divided(first._clock, probe.every)[1].astype(np.int32)
        values = {key: arrays[0], STAMP: from_words(arrays[1:], np.dtype(np.int32))}
        return jax.vmap(lambda x, now: brought_up(link.rule, link.scheme, x, now)[key])(values, now)
    if isinstance(probe, Trace | Weights):
        return from_words(arrays, dtype)
    if isinstance(probe, Counts) and (tally := _tally_of(probe, plan)):
        return tallies[probe.group.population][tally][probe.group._index].astype(dtype)
    is_unpacked = (
        isinstance(probe, Spikes) and probe.dtype is not None and not _tally_of(probe, plan)
    )
    return (unpack_bits(arrays[0], probe.group.size) if is_unpacked else arrays[0]).astype(dtype)
