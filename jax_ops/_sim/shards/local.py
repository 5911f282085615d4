"""One device's plan: that of its own projections, with its range of each population."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sim.dynamics import Feed
from jax_ops._sim.lower import Cells, Events, Link, Plan
from jax_ops._sim.model.inputs import Timed
from jax_ops._sim.model.population import Group
from jax_ops._sim.shards.ranges import Ranges
from jax_ops._sim.wiring import Schedule


def own_plan(plan: Plan, ranges: Ranges, positions: dict[str, jax.Array]) -> Plan:
    """Sources keep their numbers, and targets count from the device's first."""
    return plan._changed(
        populations=[_own_cells(cells, ranges) for cells in plan.populations],
        links=[_own_link(x, plan.cells(x.target.population).size, ranges) for x in plan.links],
        rules=[link._changed(numbers=positions[link.name]) for link in plan.rules],
    )


def _columns(group: Group, size: int, ranges: Ranges) -> jax.Array:
    """For each of the device's neurons, its place in the group, or the group's size."""
    ids = ranges.ids(size)
    if not group._chosen:
        return jnp.where((ids >= group.start) & (ids < group.stop), ids - group.start, group.size)
    places = (
        jnp.full(size, group.size, np.int32)
        .at[group.ids]
        .set(np.arange(group.size, dtype=np.int32))
    )
    return places.at[ids].get(mode="clip")


def _own_link(link: Link, size: int, ranges: Ranges) -> Link:
    if link.outdegree is None:
        return link
    target = Group(link.target.population, 0, ranges.width(size))
    return link._changed(target=target, columns=_columns(link.target, size, ranges))


def _own_cells(cells: Cells, ranges: Ranges) -> Cells:
    size, width = cells.size, ranges.width(cells.size)
    dynamics = jax.tree.map(lambda x: ranges.own(x, size), cells.dynamics)

    def own_timed(timed: Timed) -> Timed:
        values, columns = timed.values, _columns(timed.target, size, ranges)
        values = values.at[:, columns].get(mode="clip") if values.ndim > 1 else values
        return timed._changed(target=Group(cells.name, 0, width), values=values)

    fed = list[tuple[Feed, Any]]()
    for feed, signal in zip(dynamics.feeds, cells.signals, strict=True):
        if isinstance(signal, Events):
            rates = signal.rates and own_timed(signal.rates)
            fed.append((feed, signal._changed(mean=ranges.own(signal.mean, size), rates=rates)))
        elif signal is None:
            fed.append((feed, None))
        else:
            # Every device runs the same code, so each input is a feed on all of its neurons.
            for timed in signal:
                is_fed = _columns(timed.target, size, ranges) < timed.target.size
                fed.append(
                    (feed._changed(gain=jnp.where(is_fed, feed.gain, 0)), [own_timed(timed)])
                )

    schedule = cells.schedule
    if schedule:
        ids = schedule.ids - ranges.place() * width
        schedule = Schedule(schedule.steps, jnp.where(ids < 0, width, ids))
    return cells._changed(
        size=width,
        place=ranges.place(),
        dynamics=dynamics._changed(feeds=[feed for feed, _ in fed]),
        signals=[signal for _, signal in fed],
        schedule=schedule,
    )
