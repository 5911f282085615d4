"""What a rule does on one edge. `step` and `run` share it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._program.random import threefry_word
from jax_ops._sim.ends import first_value, gated, relaxed, size_of
from jax_ops._sim.model.noise import MAX_DRAWS
from jax_ops._sim.model.rules import HOOKS, WEIGHT, Key, Rule, Values, declared
from jax_ops._sim.model.scheme import SPIKE, Scheme, edge_name
from jax_ops._sim.model.state import State

# As int32: the steps of a run so far, and their number when an edge's lazy variables last decayed.
NOW, STAMP = ("clock", "now"), ("clock", "stamp")
# In a state, the steps since then.
_IDLE = "idle steps"
# A longer rest counts as this, so that a difference of 32 bits holds it after any run.
_LONGEST_REST = 2**30


def visited(rule: Rule, scheme: Scheme, hook: str, values: Values) -> tuple[Values, Any]:
    """From the reads of a hook's visit to its writes, and what it delivers."""
    visit = dict(scheme.visits)[hook]
    changes, result = scheme.call(rule, hook, values)
    values = values | changes
    if hook == "on_step":
        values = decayed(rule, scheme, values)
    elif visit.delivers and "pre" in scheme.graded:
        result *= values["pre", SPIKE]
    return {key: values[key] for key in visit.writes}, result if visit.delivers else None


def visited_if(
    spike: Any, rule: Rule, scheme: Scheme, hook: str, values: Values
) -> tuple[Values, Any]:
    """The same for derivatives, on an edge that may have no spike."""
    side = hook.removeprefix("on_")
    changes, result = visited(rule, scheme, hook, values | {(side, SPIKE): size_of(spike)})
    is_graded = side in scheme.graded
    changes = {key: gated(spike, is_graded, new, values[key]) for key, new in changes.items()}
    return changes, None if result is None else gated(spike, is_graded, result, 0)


def decayed(rule: Rule, scheme: Scheme, values: Values) -> Values:
    """For one step."""
    starts = declared(rule, scheme.clock)
    return values | {k: relaxed(values[k], starts[k], scheme) for k in scheme.decaying_on_edges}


def brought_up(rule: Rule, scheme: Scheme, values: Values, now: Any) -> Values:
    """With those of its variables that are lazy decayed from their stamp to now."""
    starts, after = declared(rule, scheme.clock), values | {STAMP: now}
    steps = _idle(now, values[STAMP])
    for key in set(scheme.decaying_on_edges) & set(values):
        rest, exponent, x = (
            starts[key].rest,
            starts[key]._exponent(scheme.clock.dt, scheme.dtype),
            values[key],
        )
        left = jnp.exp(steps.astype(scheme.dtype) * exponent)
        after[key] = jnp.where(steps == 0, x, rest + (x - rest) * left)
    return after


def _idle(now: Any, stamp: Any) -> jax.Array:
    steps = now - stamp
    return jnp.where(steps < 0, _LONGEST_REST, jnp.minimum(steps, _LONGEST_REST))


def drawn(
    seed: Any, clock: Any, now: Any, stream: int, hook: str, key: Key, entry: Any
) -> jax.Array:
    """The word that a hook reads as `key`, `now` steps after `clock`, in a rule's own stream."""
    low = clock[0] + now.astype(np.uint32)
    high = clock[1] + (low < clock[0]).astype(np.uint32)
    stream += HOOKS.index(hook) * MAX_DRAWS + int(key[1])
    return threefry_word(
        (seed[0] + high, seed[1] + np.uint32(stream)), entry.astype(np.uint32), low
    )


def first_values(rule: Rule, scheme: Scheme, weights: jax.Array) -> Values:
    starts = declared(rule, scheme.clock, weights) | {WEIGHT: weights}
    values = {key: jnp.asarray(first_value(starts[key]), scheme.dtype) for key in scheme.on_edges}
    return {key: jnp.broadcast_to(x, weights.shape) for key, x in values.items()}


def loaded(state: State, name: str, scheme: Scheme) -> Values:
    """What a projection has on its edges now."""
    others = {key: state.edges[name][edge_name(key)] for key in scheme.on_edges[1:]}
    return {WEIGHT: state.weights[name], **others}


def stored(state: State, name: str, scheme: Scheme, values: Values) -> State:
    edges = {edge_name(key): values[key] for key in scheme.on_edges[1:]}
    return state._changed(
        weights=state.weights | {name: values[WEIGHT]},
        edges=state.edges | ({name: edges} if edges else {}),
    )


def kept_by_engine(scheme: Scheme) -> list[Key]:
    return [*scheme.on_edges, *[STAMP] * scheme.is_lazy]


def lazily_loaded(state: State, name: str, rule: Rule, scheme: Scheme) -> Values:
    """As the engine left them, so that a split run has the same bits, unless they have changed."""
    values = loaded(state, name, scheme)
    if not scheme.is_lazy:
        return values
    left, keys = state.lazy[name], scheme.decaying_on_edges
    old = {key: left[edge_name(key)] for key in keys} | {STAMP: -left[_IDLE]}
    expected, starts = brought_up(rule, scheme, old, 0), declared(rule, scheme.clock)
    # XLA may round a decay in another way each time that it compiles it.
    slack = 256 * np.finfo(scheme.dtype).eps
    is_own = jnp.array(
        [
            abs(expected[k] - values[k]) <= slack * (abs(values[k]) + abs(starts[k].rest))
            for k in keys
        ]
    ).all(0)
    return values | {key: jnp.where(is_own, x, values.get(key, 0)) for key, x in old.items()}


def lazily_stored(
    state: State, name: str, rule: Rule, scheme: Scheme, values: Values, steps: Any
) -> State:
    """Undoes `lazily_loaded`, so many steps later."""
    if not scheme.is_lazy:
        return stored(state, name, scheme, values)
    values = values | {STAMP: values.get(STAMP, jnp.zeros(values[WEIGHT].shape, np.int32))}
    left = {edge_name(key): lax.stop_gradient(values[key]) for key in scheme.decaying_on_edges}
    state = state._changed(lazy=state.lazy | {name: left | {_IDLE: _idle(steps, values[STAMP])}})
    return stored(state, name, scheme, brought_up(rule, scheme, values, steps))
