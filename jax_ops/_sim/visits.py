"""A rule's work on edges in `step`.

Values come from the edges that spikes reach. Derivatives come from all, since each has a slope.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._arrays import nan_unless
from jax_ops._rules import vary_together
from jax_ops._sim.edges import visited, visited_if
from jax_ops._sim.lower import RuleLink
from jax_ops._sim.model.rules import Key, Values
from jax_ops._sim.model.scheme import SPIKE
from jax_ops._sim.wiring import View
from jax_ops._synapse.delay import Timing, deliver

# The edges that are visited at a time.
_CHUNK = 1024


class Scene(NamedTuple):
    """What edges see of the end of a step."""

    step: jax.Array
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


def _visit_all(hook: str, link: RuleLink, scene: Scene, edges: Values) -> tuple[Values, Any, Any]:
    """The edges' new values, each one's term, and the sources whose terms may not be 0."""
    scheme, values = link.scheme, _read(link, hook, scene, edges, None)
    is_inside, is_valid = link.wiring.sources < link.source._span, link.wiring.delays > 0
    if hook == "on_step":
        changes, terms = _mapped(
            lambda r, x: visited(r, scheme, hook, x), link.W.nnz, link.rule, values
        )
        changes = {key: jnp.where(is_inside, x, edges[key]) for key, x in changes.items()}
    else:
        spikes = jnp.where(is_inside, _seen(link, scene, hook[3:], SPIKE, None), 0)
        one = lambda s, rule, x: visited_if(s, rule, scheme, hook, x)  # noqa: E731
        changes, terms = _mapped(one, link.W.nnz, spikes, link.rule, values)
        is_valid |= spikes == 0
    everyone = jnp.ones(link.source.size, bool)
    return edges | changes, None if terms is None else nan_unless(is_valid, terms), everyone


def _visit_some(hook: str, link: RuleLink, scene: Scene, edges: Values) -> tuple[Values, Any, Any]:
    """The same, in proportion to the spikes."""
    view, fired, senders = _reached(hook, link, scene)
    ends = jnp.cumsum(jnp.where(fired, jnp.diff(view.indptr), 0), dtype=np.int32)
    visit, count = dict(link.scheme.visits)[hook], link.W.nnz

    def visit_next(carry: Any) -> Any:
        first, written, terms = carry
        numbers = first + jnp.arange(_CHUNK, dtype=np.int32)
        groups = jnp.searchsorted(ends, numbers, side="right")
        places = _at(view.indptr, groups + 1) - (_at(ends, groups) - numbers)
        entries = places if view.positions is None else _at(view.positions, places)
        is_inside = (numbers < ends[-1]) & (_at(link.wiring.sources, entries) < link.source._span)
        rule = jax.tree.map(lambda x: _at(x, entries), link.rule)
        values = _read(link, hook, scene, edges | written, entries)
        changes, term = _mapped(lambda r, x: visited(r, link.scheme, hook, x), _CHUNK, rule, values)
        to = jnp.where(is_inside, entries, count)
        if visit.delivers:
            terms = terms.at[to].set(
                nan_unless(_at(link.wiring.delays, entries) > 0, term), mode="drop"
            )
        return (
            first + _CHUNK,
            {k: written[k].at[to].set(x, mode="drop") for k, x in changes.items()},
            terms,
        )

    written = {key: edges[key] for key in visit.writes}
    start = np.int32(0), written, jnp.zeros(count, link.scheme.dtype) if visit.delivers else None
    leaves, tree = jax.tree.flatten(start)
    # Under `shard_map`, the carry must vary from the start as it does later.
    others = jax.tree.leaves((link, scene, edges))
    start = jax.tree.unflatten(
        tree, vary_together([*map(jnp.asarray, leaves), *others])[: len(leaves)]
    )
    _, written, terms = lax.while_loop(lambda carry: carry[0] < ends[-1], visit_next, start)
    return edges | written, terms, senders


def _reached(hook: str, link: RuleLink, scene: Scene) -> tuple[View, jax.Array, jax.Array]:
    """A view, which of its groups are reached, and the sources of those."""
    source, wiring, everyone = link.source, link.wiring, jnp.ones(link.source.size, bool)
    if hook == "on_post":
        return (
            wiring.by_target,
            scene.post[SPIKE][link.target.start : link.target.stop] != 0,
            everyone,
        )
    if link.delay_groups > 1:
        slots = _slot(link, scene, jnp.arange(1, link.delay_groups + 1))
        fired = scene.pre[SPIKE][slots, source.start : source.stop] != 0
        return wiring.by_source, fired.T.ravel(), everyone
    delay = jnp.ones((), np.int32) if wiring.delays.ndim else wiring.delays
    fired = scene.pre[SPIKE][_slot(link, scene, delay)] != 0
    return wiring.by_source, fired[source.start : source.stop], fired[source._index]


def visit(
    hook: str, link: RuleLink, scene: Scene, edges: Values, ring: jax.Array | None
) -> tuple[Values, jax.Array | None]:
    """The edges' new values, and the ring of the link's targets with what they deliver."""
    if hook not in dict(link.scheme.visits) or not link.W.nnz:
        return edges, ring

    def by(method: Any, link: RuleLink, scene: Scene, edges: Values, ring: Any) -> Any:
        edges, terms, senders = method(hook, link, scene, edges)
        if ring is None or terms is None:
            return edges, ring
        is_at_once = link.waits or hook == "on_step"
        delays = jnp.ones((), np.uint8) if is_at_once else jnp.maximum(link.wiring.delays, 1)
        W, timing = link.W.with_data(terms), Timing(1, len(ring) - 1)
        return edges, deliver(ring, scene.step, senders, W, delays, None, timing)

    if hook == "on_step":
        return by(_visit_all, link, scene, edges, ring)
    function = jax.custom_jvp(partial(by, _visit_some))
    function.defjvp(partial(jax.jvp, partial(by, _visit_all)))
    return function(link, scene, edges, ring)
