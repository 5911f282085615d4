"""Splits a rule into the parts that run on sources, on targets and on edges."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sim.model.clock import Clock
from jax_ops._sim.model.dependence import dependence, is_zero
from jax_ops._sim.model.neurons import Drive
from jax_ops._sim.model.noise import Draws
from jax_ops._sim.model.population import check_distinct
from jax_ops._sim.model.rules import (
    HOOKS,
    WEIGHT,
    Call,
    Decaying,
    Key,
    Rule,
    Values,
    declared,
)

ENDS = "pre", "post"
SPIKE = "spike"
# The side of the random words that a hook draws, whose names are their numbers.
RANDOM = "random"

_TOTAL = "drive", "total"


class Visit(NamedTuple):
    """What a hook does on an edge."""

    reads: tuple[Key, ...]
    writes: tuple[Key, ...]
    delivers: bool


@dataclass(frozen=True)
class Scheme:
    clock: Clock
    dtype: np.dtype
    # The rule's variables, those of them that decay, and those that each edge keeps, `w` first.
    own: tuple[Key, ...]
    decaying: tuple[Key, ...]
    on_edges: tuple[Key, ...]
    # The variables of the neurons at both ends, and the ends whose spikes may be other than 1.
    others: tuple[Key, ...]
    graded: tuple[str, ...]
    # Each hook that has work on edges.
    visits: tuple[tuple[str, Visit], ...] = ()
    # Whether variables on edges decay only when a spike reaches them.
    is_lazy: bool = False
    # For each end, the channels that edges read.
    channels: tuple[tuple[str, ...], ...] = ((), ())
    is_frozen: bool = False
    # How many random numbers each hook takes.
    draws: tuple[int, ...] = (0, 0, 0)
    # The variables that may creep toward another value than 0, by steps that float32 would lose.
    creeping: tuple[Key, ...] = ()

    @property
    def decaying_on_edges(self) -> list[Key]:
        return [key for key in self.decaying if key in self.on_edges]

    def delivers(self, hook: str) -> bool:
        return any(name == hook and visit.delivers for name, visit in self.visits)

    def on(self, side: str) -> list[Key]:
        """The rule's variables that neurons keep."""
        return [key for key in self.own if key[0] == side and key not in self.on_edges]

    def shown(self, side: str) -> tuple[str, ...]:
        return self.channels[ENDS.index(side)]

    def channel(self, hook: str, key: Key) -> str:
        """What a hook reads of a neuron: its spike, a variable at the end of the step ("late"), or
        one before the neuron's own spike has changed it ("early")."""
        side, name = key
        is_early = key in self.own and hook in ("on_pre", f"on_{side}")
        return SPIKE if name == SPIKE else f"{'early' if is_early else 'late'}/{name}"

    def keys(self, hook: str) -> list[Key]:
        spikes = [] if hook == "on_step" else [(side, SPIKE) for side in ENDS]
        words = [(RANDOM, str(k)) for k in range(self.draws[HOOKS.index(hook)])]
        return [WEIGHT, *self.own, *self.others, *spikes, *words]

    def call(
        self, rule: Rule, hook: str, values: Values, draws: list[Draws] | None = None
    ) -> tuple[Values, Any]:
        """What the hook assigns and returns. Values that no result needs may be left out."""
        given: Values = dict.fromkeys(self.keys(hook), jnp.zeros((), self.dtype))
        given |= {key: x for key, x in values.items() if key in given}
        if (side := hook.removeprefix("on_")) in ENDS and side not in self.graded:
            given[side, SPIKE] = 1  # An int, so that a power of it costs nothing.
        free = [key for key in (WEIGHT, *self.own) if side == "step" or key[0] in ("edge", side)]
        words = Draws(
            [x.astype(np.uint32) for key, x in given.items() if key[0] == RANDOM], self.dtype
        )
        if draws is not None:
            draws.append(words)
        call = Call(rule, hook, given, self.clock._drawing(words), free, self.is_frozen)
        result, user = getattr(rule, hook)(*call.sides), call.user
        changes = {
            key: _number(f"{user} assigns", ".".join(key), x, self.dtype)
            for key, x in call.changes.items()
        }
        if result is None:
            return changes, None
        if hook == "on_post":
            raise TypeError(f"{user} must return nothing; it assigns to its arguments")
        return changes, _number(f"{user} returns", "its result", result, self.dtype)

    def drive(self, rule: Rule, total: Any, values: Values) -> Drive:
        post = Call(rule, "drive", values, self.clock).sides[-1]
        if not isinstance(drive := rule.drive(total, post), Drive) or any(map(np.ndim, drive)):
            raise TypeError(f"{type(rule).__name__}.drive must return a Drive of numbers")
        return drive

    def frozen(self) -> "Scheme":
        """It leaves weights alone, and keeps the same state."""
        visits = []
        for hook, (reads, writes, delivers) in self.visits:
            if (writes := tuple(key for key in writes if key != WEIGHT)) or delivers:
                visits.append((hook, Visit(tuple(sorted({WEIGHT, *reads})), writes, delivers)))
        return replace(self, visits=tuple(visits), is_frozen=True)


def _number(user: str, name: str, value: Any, dtype: np.dtype) -> jax.Array:
    if not isinstance(value, int | float | np.generic | np.ndarray | jax.Array) or np.ndim(value):
        raise TypeError(f"{user} {value!r}, but {name} must be one number")
    return jnp.asarray(value, dtype)


def state_name(projection: str, key: Key) -> str:
    """Of a rule's variable among those of its population."""
    return "_".join([projection, *key]).removesuffix("_trace")


def edge_name(key: Key) -> str:
    """Of one that edges keep."""
    return key[1] if key[0] == "edge" else "_".join(key)


def scheme_of(
    rule: Rule, others: Iterable[Key], graded: Iterable[str], clock: Clock, dtype: np.dtype
) -> Scheme:
    leaves, tree = jax.tree.flatten(rule._bare())
    by_entry = frozenset(k for k, leaf in enumerate(leaves) if np.ndim(leaf))
    return _scheme(tree, by_entry, tuple(others), tuple(graded), clock, dtype)


@lru_cache(1024)
def _scheme(
    tree: Any,
    by_entry: frozenset[int],
    others: tuple[Key, ...],
    graded: tuple[str, ...],
    clock: Clock,
    dtype: np.dtype,
) -> Scheme:
    user = tree.node_data()[0].__name__

    def sources(function: Any, keys: Iterable[Key]) -> Any:
        """Parameters are labelled by their numbers."""
        numbers = range(tree.num_leaves)

        def of_values(values: Any) -> Any:
            return function(tree.unflatten([values.pop(k) for k in numbers]), values=values)

        return dependence(of_values, [*numbers, *keys], dtype)

    resting: list[Key] = []

    def start(rule: Rule, values: Values) -> Values:
        number = partial(_number, f"{user}.initial assigns", dtype=dtype)
        values = declared(rule, clock, values[WEIGHT])
        resting.extend(
            key for key, x in values.items() if isinstance(x, Decaying) and not is_zero(x.rest)
        )
        return {
            key: Decaying(*(number(".".join(key), part) for part in x))
            if isinstance(x, Decaying)
            else number(".".join(key), x)
            for key, x in values.items()
        }

    starts = sources(start, [WEIGHT])
    own, decaying = tuple(starts), tuple(k for k, x in starts.items() if isinstance(x, Decaying))
    if any(WEIGHT in part for key in decaying for part in starts[key]):
        raise TypeError(f"in {user}.initial, a Decaying cannot depend on edge.w")
    scheme = Scheme(clock, dtype, own, decaying, (), tuple(set(others) - set(own)), graded)
    draws: list[Draws] = []
    found = {x: sources(partial(scheme.call, hook=x, draws=draws), scheme.keys(x)) for x in HOOKS}
    if any(each.count for each in draws):
        scheme = replace(scheme, draws=tuple(each.count for each in draws))
        found = {x: sources(partial(scheme.call, hook=x), scheme.keys(x)) for x in HOOKS}

    assigned = {hook: changes for hook, (changes, _) in found.items()}
    assigned["initial"] = {k: frozenset().union(*jax.tree.leaves(x)) for k, x in starts.items()}
    apart = {"edge", *_ends_that_differ_by_entry(user, assigned, by_entry)}
    on_edges = WEIGHT, *(key for key in own if key[0] in apart)
    check_distinct(f"variables on the edges of {user}", list(map(edge_name, on_edges)))
    scheme = replace(
        scheme,
        on_edges=on_edges,
        others=tuple(sorted(scheme.others)),
        creeping=tuple(sorted({*resting, *assigned["on_step"]})),
    )

    if found["on_step"][1] is not None:
        keys = [_TOTAL, *scheme.keys("on_step")]
        parts = sources(lambda rule, values: scheme.drive(rule, values[_TOTAL], values), keys)
        if frozenset().union(*parts) & {*by_entry, *on_edges}:
            raise TypeError(f"{user}.drive runs once for a target, but uses what differs by entry")
        if tree.node_data()[0].on_pre is Rule.on_pre:
            found["on_pre"] = {}, None
    elif found["on_pre"][1] is None:
        raise TypeError(f"{user}.on_pre must return what is delivered, such as edge.w or 0.0")
    return _with_visits(scheme, found)


def _ends_that_differ_by_entry(
    user: str, assigned: dict[str, Values], by_entry: frozenset[int]
) -> set[str]:
    """Each edge keeps its own copy of the variables of those."""
    ends = set()
    for method, changes in assigned.items():
        for (side, name), sources in changes.items():
            foreign = [key for key in sources if isinstance(key, tuple) and key[0] != side]
            if side in ENDS and foreign:
                cause = "a random number" if min(foreign)[0] == RANDOM else ".".join(min(foreign))
                raise TypeError(
                    f"in {user}.{method}, {side}.{name} depends on {cause}, but "
                    "all edges of a neuron share it. Make it a variable of edge"
                )
            ends |= {side} if sources & by_entry else set()
    return ends


def _with_visits(scheme: Scheme, found: dict[str, tuple[Values, Any]]) -> Scheme:
    decaying, visits = set(scheme.decaying_on_edges), {}
    for hook, (changes, result) in found.items():
        writes = {key for key in changes if key in scheme.on_edges}
        sources = frozenset().union(result or (), *(changes[key] for key in writes))
        reads = {key for key in sources if isinstance(key, tuple)}
        if result is not None and hook == "on_pre" and "pre" in scheme.graded:
            reads.add(("pre", SPIKE))
        if writes or result is not None:
            visits[hook] = reads, writes, result is not None
    is_lazy = bool(decaying) and "on_step" not in visits
    for hook, (reads, writes, _) in visits.items():
        if hook == "on_step" or (is_lazy and (reads | writes) & decaying):
            reads |= decaying
            writes |= decaying

    def channels(side: str) -> tuple[str, ...]:
        read = ((hook, key) for hook, (reads, _, _) in visits.items() for key in reads)
        own = {scheme.channel(*x) for x in read if x[1][0] == side and x[1] not in scheme.on_edges}
        return tuple(sorted(own))

    return replace(
        scheme,
        visits=tuple(
            (hook, Visit(tuple(sorted(reads)), tuple(sorted(writes)), delivers))
            for hook, (reads, writes, delivers) in visits.items()
        ),
        is_lazy=is_lazy,
        channels=tuple(map(channels, ENDS)),
    )
