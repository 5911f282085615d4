"""A rule's work on edges in `step`.

Values come from the edges that spikes reach. Derivatives come from all, since each has a slope.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import nan_unless
from jax_ops._sim.edges import drawn, visited, visited_if
from jax_ops._sim.folds import fold_over_groups
from jax_ops._sim.lower import RuleLink
from jax_ops._sim.model.rules import WEIGHT, Key, Values
from jax_ops._sim.model.scheme import RANDOM, SPIKE
from jax_ops._sim.wiring import View
from jax_ops._sparse.structure import if_sound
from jax_ops._synapse.delay import Timing, deliver


class Scene(NamedTuple):
    """What edges see of the end of a step."""

    step: jax.Array
    # Of the state at the start of the step that is being taken.
    seed: jax.Array
    clock: jax.Array
    # By channel. Those of sources have a slot for each of the last steps.
    pre: dict[str, jax.Array]
    post: dict[str, jax.Array]


def _at(array: jax.Array, index: Any) -> jax.Array:
    return array if index is None or not array.ndim else array.at[index].get(mode="clip")


def _seen(link: RuleLink, scene: Scene, side: str, channel: str, entries: Any) -> jax.Array:
    if side == "post":
        return _at(scene.post[channel], link.target.start + _at(link.wiring.targets, entries))
    history, delays = scene.pre[channel], _at(link.wiring.delays, entries)
    sources = link.source.start + _at(link.wiring.sources, entries)
    return _at(history, (_slot(link, scene, delays), sources))


def _slot(link: RuleLink, scene: Scene, delays: jax.Array) -> jax.Array:
    ages = jnp.maximum(delays.astype(np.int32), 1) - 1 if link.waits else 0
    return (scene.step - ages) % len(scene.pre[SPIKE])


def _read(link: RuleLink, hook: str, scene: Scene, edges: Values, entries: Any) -> Values:
    """Also what the hook writes."""

    def one(key: Key) -> jax.Array:
        if key[0] == RANDOM:
            numbers = jnp.arange(link.W.nnz, dtype=np.int32) if entries is None else entries
            numbers = numbers if link.numbers is None else _at(link.numbers, numbers)
            now = jnp.int32(hook != "on_step")
            return drawn(scene.seed, scene.clock, now, link.stream, hook, key, numbers)
        if key in edges:
            return _at(edges[key], entries)
        values = _seen(link, scene, key[0], link.scheme.channel(hook, key), entries)
        return (
            nan_unless(_at(link.wiring.delays, entries) > 0, values) if key[0] == "pre" else values
        )

    visit = dict(link.scheme.visits)[hook]
    return {key: one(key) for key in (*visit.reads, *visit.writes)}


def _mapped(function: Any, count: int, *arguments: Any) -> Any:
    axes = jax.tree.map(lambda x: 0 if jnp.ndim(x) else None, arguments)
    arguments = (jnp.zeros(count), *arguments)
    return jax.vmap(lambda _, *x: function(*x), (0, *axes))(*arguments)


def _delays(hook: str, link: RuleLink, entries: Any) -> jax.Array:
    """Of what a hook delivers."""
    if link.waits or hook == "on_step":
        return jnp.ones((), np.uint8)
    return jnp.maximum(_at(link.wiring.delays, entries), 1)


def _visit_all(
    hook: str, link: RuleLink, scene: Scene, edges: Values, ring: Any
) -> tuple[Values, Any]:
    scheme, count, values = link.scheme, link.W.nnz, _read(link, hook, scene, edges, None)
    is_inside, is_valid = link.wiring.sources < link.source._span, link.wiring.delays > 0
    if hook == "on_step":
        changes, terms = _mapped(lambda r, x: visited(r, scheme, hook, x), count, link.rule, values)
        changes = {key: jnp.where(is_inside, x, edges[key]) for key, x in changes.items()}
    else:
        spikes = jnp.where(is_inside, _seen(link, scene, hook.removeprefix("on_"), SPIKE, None), 0)
        changes, terms = _mapped(
            lambda s, r, x: visited_if(s, r, scheme, hook, x), count, spikes, link.rule, values
        )
        is_valid |= spikes == 0
    if ring is not None:
        W, everyone = (
            link.W.with_data(nan_unless(is_valid, terms)),
            jnp.ones(link.source.size, bool),
        )
        ring = deliver(
            ring, scene.step, everyone, W, _delays(hook, link, None), None, Timing(1, len(ring) - 1)
        )
    return edges | changes, ring


def _visit_some(
    hook: str, link: RuleLink, scene: Scene, edges: Values, ring: Any
) -> tuple[Values, Any]:
    """The same, in proportion to the spikes."""
    wiring, (view, spikes, group_of) = link.wiring, _reached(hook, link, scene)

    def visit_places(carry: Any, places: jax.Array, is_used: jax.Array) -> Any:
        written, ring = carry
        entries = places if view.positions is None else _at(view.positions, places)
        rule = jax.tree.map(lambda x: _at(x, entries), link.rule)
        values = _read(link, hook, scene, edges | written, entries)
        changes, terms = _mapped(
            lambda r, x: visited(r, link.scheme, hook, x), len(places), rule, values
        )
        is_used &= _at(wiring.sources, entries) < link.source._span
        if ring is not None:
            slots = (scene.step + _delays(hook, link, entries).astype(np.int32)) % len(ring)
            columns = jnp.where(is_used, _at(link.W.indices, entries), link.target.size)
            ring = ring.at[slots, columns].add(
                nan_unless(_at(wiring.delays, entries) > 0, terms), mode="drop"
            )
        to = jnp.where(is_used, entries, link.W.nnz)
        return {key: written[key].at[to].set(x, mode="drop") for key, x in changes.items()}, ring

    written = {key: edges[key] for key in dict(link.scheme.visits)[hook].writes}
    written, ring = fold_over_groups(
        view.indptr,
        spikes != 0,
        group_of,
        visit_places,
        (written, ring),
        (link, scene, edges, ring),
    )
    return edges | written, ring


def _reached(hook: str, link: RuleLink, scene: Scene) -> tuple[View, jax.Array, Any]:
    """A view, some spikes, and a function from the place of one to its group, or to -1."""
    source, wiring, history = link.source, link.wiring, scene.pre[SPIKE]
    if hook == "on_post":
        return (
            wiring.by_target,
            scene.post[SPIKE][link.target.start : link.target.stop],
            lambda k: k,
        )
    if link.delay_groups == 1:
        slot = _slot(link, scene, jnp.ones((), np.int32) if wiring.delays.ndim else wiring.delays)
        return wiring.by_source, history[slot, source.start : source.stop], lambda k: k

    def group_of(places: jax.Array) -> jax.Array:
        slots, rows = jnp.divmod(places, source._span)
        ages = (scene.step - slots) % len(history)
        return jnp.where(ages < link.delay_groups, rows * link.delay_groups + ages, -1)

    return wiring.by_source, history[:, source.start : source.stop].ravel(), group_of


def visit(hook: str, link: RuleLink, scene: Scene, edges: Values, ring: Any) -> tuple[Values, Any]:
    """The edges' new values, and the ring of the link's targets, if any, with what they deliver."""
    if hook not in dict(link.scheme.visits) or not link.W.nnz:
        return edges, ring
    # Only the primitive that delivers knows how to sum in one order on a GPU.
    if hook == "on_step" or (ring is not None and link.W._index and link.W._index.deterministic):
        return _visit_all(hook, link, scene, edges, ring)
    function = jax.custom_jvp(partial(_visit_some, hook))
    function.defjvp(partial(jax.jvp, partial(_visit_all, hook)))
    edges, ring = function(link, scene, edges, ring)
    if ring is not None:
        return edges, if_sound(link.W.indptr, link.W.nnz, ring)
    if not link.synapses:  # Only the weights can show a bad matrix.
        edges |= {WEIGHT: if_sound(link.W.indptr, link.W.nnz, edges[WEIGHT])}
    return edges, None
