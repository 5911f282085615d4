"""Indexes that follow from a network's structure. Where that is known, the host builds them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import is_concrete, is_traced, is_within
from jax_ops._jax import eagerly
from jax_ops._require import require
from jax_ops._sim.model.circuit import Circuit, max_delay_steps, queue_of
from jax_ops._sim.model.population import Group
from jax_ops._sim.model.projection import (
    Projection,
    bare_rule,
    delays_of,
    structure_of,
    timed_delays,
    waits_at_source,
)
from jax_ops._sim.model.rules import Rule
from jax_ops._sim.model.sources import LAST_STEP, SpikeSource, Times
from jax_ops._sim.resolution import Resolution
from jax_ops._sparse.matrix import CSR
from jax_ops._sparse.structure import coordinates
from jax_ops._surrogate import without_derivative
from jax_ops._synapse.delay import Timing


class View(NamedTuple):
    """Entries, grouped by the neuron at one end. Neurons count from the start of their groups."""

    indptr: Any
    # The neurons at the other end.
    others: Any
    # Their places in `W.data`. None if that is the order.
    positions: Any = None
    # As `kernel_delays`. Only a rule's views have them.
    delays: Any = None


class Wiring(NamedTuple):
    """Of a projection with a rule."""

    rule: Rule
    # With a group for each source and each delay, if spikes wait for delays that differ.
    by_source: View
    by_target: View
    # Of each entry, in the order of `W.data`. Padding has a source past the last.
    sources: Any
    targets: Any
    delays: Any


class Schedule(NamedTuple):
    """Of a `SpikeSource`, in the order of the steps."""

    steps: Any
    ids: Any


class Indexes(NamedTuple):
    # For each projection. A fixed one has a view only if its neurons are chosen by index.
    wirings: list[Wiring | View | None]
    schedules: dict[str, Schedule]


def indexes_of(network: Circuit, resolution: Resolution) -> Indexes:
    wirings, schedules = list[Wiring | View | None](), {}
    for each in network.projections:
        if (W := structure_of(each)) is None:
            wirings.append(None)
            continue
        with _if_known(W.indices, W.indptr, each.delay, each.delay_steps):
            wiring = _wiring(network, each, W, resolution)
        if isinstance(wiring, Wiring) and each.plasticity:
            wiring = wiring._replace(rule=bare_rule(each, each.plasticity))
        wirings.append(wiring)
    for source in network.populations:
        if isinstance(source, SpikeSource):
            with _if_known(source.times, source.ids):
                schedules[source.name] = _schedule(source, network.dt)
    return Indexes(wirings, schedules)


def _if_known(*trees: Any) -> AbstractContextManager[None]:
    """Computes at once, also inside a transformation, unless that has traced these."""
    return nullcontext() if any(map(is_traced, jax.tree.leaves(trees))) else eagerly()


def longest_in(network: Circuit, projection: Projection, resolution: Resolution) -> int:
    """The longest delay that is valid, in steps."""
    return max_delay_steps(network) or dict(resolution.slots)[queue_of(network, projection)] - 1


def kernel_delays(delays: Any, timing: Timing) -> jax.Array:
    """As uint8 or uint16 steps, where 0 is not valid."""
    steps, most = timing.in_steps(jnp.asarray(delays)), timing.most
    return jnp.where(is_within(steps, 1, most), steps.astype(np.min_scalar_type(most)), 0)


def _library(*arrays: Any) -> tuple[Any, list[Any]]:
    """NumPy if it can take them, since it compiles nothing."""
    return (
        (np, list(map(np.asarray, arrays))) if all(map(is_concrete, arrays)) else (jnp, [*arrays])
    )


def _grouped(keys: Any, count: int) -> tuple[Any, Any]:
    """Where each key starts, and the positions in that order. The key `count` is left out."""
    if not isinstance(keys, np.ndarray):
        keys, positions = lax.sort((keys, jnp.arange(len(keys), dtype=np.int32)))
        return jnp.searchsorted(keys, jnp.arange(count + 1, dtype=np.int32)), positions
    from scipy.sparse import csc_array

    starts = np.arange(len(keys) + 1, dtype=np.int32)
    table = csc_array((np.ones(len(keys), bool), keys, starts), (count + 1, len(keys))).tocsr()
    return table.indptr[:-1], None if np.all(keys[:-1] <= keys[1:]) else table.indices


def _view(keys: Any, count: int, others: Any, delays: Any = None) -> View:
    indptr, positions = _grouped(keys, count)
    return View(indptr, _in_order(others, positions), positions, _in_order(delays, positions))


def _in_order(values: Any, positions: Any) -> Any:
    if positions is None or not np.ndim(values):
        return values
    xp, (values, positions) = _library(values, positions)
    return xp.take(values, positions, mode="clip")


def _ends(W: CSR, source: Group, target: Group) -> list[Any]:
    xp, (indices, indptr) = _library(W.indices, W.indptr)
    rows: Any
    columns: Any
    if xp is jnp:
        rows, columns = coordinates(indices, indptr, W.shape)
    else:
        lengths = np.diff(np.maximum.accumulate(indptr.clip(0, W.nnz)), prepend=0, append=W.nnz)
        rows = np.repeat(np.arange(-1, W.shape[0] + 1, dtype=np.int32), lengths)
        is_inside = (rows >= 0) & (rows < W.shape[0]) & (indices >= 0) & (indices < W.shape[1])
        rows, columns = (
            np.where(is_inside, rows, W.shape[0]),
            np.where(is_inside, indices, W.shape[1]),
        )
    return [
        (
            xp.asarray(np.append(end.ids, np.int32(end.stop)) - end.start)[x] if end._chosen else x
        ).astype(np.int32)
        for end, x in ((source, rows), (target, columns))
    ]


def _wiring(
    network: Circuit, projection: Projection, W: CSR, resolution: Resolution
) -> Wiring | View | None:
    rule, source, target = projection.plasticity, projection.source, projection.target
    is_chosen = source._chosen or target._chosen
    if not (rule or is_chosen):
        return None
    sources, targets = _ends(W, source, target)
    if not rule:
        return _on_device(_view(sources, source._span, targets))

    longest, (name, _, given) = longest_in(network, projection, resolution), delays_of(projection)
    delays = kernel_delays(*timed_delays(projection, network.dt, longest))
    if given and (is_matched := W._shares_structure(name, given)) is not True:
        delays = jnp.where(is_matched, delays, 0)
    if waits_at_source(projection) and delays.ndim and longest > 1:
        xp, (rows, steps) = _library(sources, delays)
        ages = xp.where(rows < source._span, xp.maximum(steps.astype(np.int32), 1) - 1, 0)
        by_source = _view(rows * longest + ages, source._span * longest, targets, delays)
    elif is_chosen:
        by_source = _view(sources, source._span, targets, delays)
    else:
        by_source = View(W.indptr.astype(np.int32), W.indices, None, delays)
    if is_chosen:
        by_target = _view(targets, target._span, sources, delays)
    else:
        view: Any = W._with_view()._index
        positions, targets = view.view_positions, W.indices
        by_target = View(
            view.view_indptr, view.view_indices, positions, _in_order(delays, positions)
        )
    arrays = _on_device((by_source, by_target, sources, targets, delays))
    return Wiring(rule, *arrays)


def _on_device(tree: Any) -> Any:
    def one(x: Any) -> jax.Array:
        x = x.astype(np.int32) if x.dtype == np.int64 else x
        return jax.device_put(x) if isinstance(x, np.ndarray | np.generic) else x

    return jax.tree.map(one, tree)


def _schedule(source: SpikeSource, dt: float) -> Schedule:
    refusal = (
        "the times of a SpikeSource are rounded to steps, and have no derivative; pass them "
        "through jax.lax.stop_gradient, or learn a delay with interpolate=True"
    )
    times = Times(source.times.whole, without_derivative(refusal, source.times.fraction))
    steps, is_valid = times.in_steps(dt)
    is_padding = ~is_within(source.ids, 0, source.size - 1)
    message = f"the times of {source.name} must be from 0 to {LAST_STEP} steps"
    steps = require((is_valid | is_padding).all(), message, jnp.where(is_padding, -1, steps))
    xp, (steps, ids) = _library(steps, source.ids)
    order = xp.argsort(steps)
    return _on_device(Schedule(steps[order], ids[order]))
