"""Compiles the functions of a plan into the programs of `src/ops/sim/plan.rs`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._program.compiler import Compiler
from jax_ops._program.program import TooLong, Uncompilable, Value
from jax_ops._program.random import compiled_poisson
from jax_ops._program.trace import Fixed
from jax_ops._program.words import from_words, to_words
from jax_ops._sim.dynamics import Dynamics
from jax_ops._sim.edges import NOW, STAMP, brought_up, drawn, visited
from jax_ops._sim.lower import Cells, Events, RuleLink
from jax_ops._sim.model.node import Node, static
from jax_ops._sim.model.rules import Key
from jax_ops._sim.model.scheme import RANDOM
from jax_ops._sim.model.state import State
from jax_ops._sim.recorders import tallied

# The number of an end among its population's and one of its channels, or None for the spike's size.
Channel = tuple[int, str] | None


@jax.tree_util.register_static
@dataclass(frozen=True)
class Described:
    text: str


class Routine(NamedTuple):
    """A program, with its scalars joined."""

    described: dict[str, Any]
    scalars: jax.Array
    rows: list[jax.Array]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Uncompilable as error:
        kind = ValueError if isinstance(error, TooLong) else NotImplementedError
        raise kind(f"run {error}; scan over the network's step instead") from None


def _fixed(array: jax.Array) -> Fixed:
    return Fixed(array, is_row=array.ndim > 0)


class _Drawn(Node):
    """Of Poisson events, what a program needs."""

    mean: Any
    stream: int = static()
    has_rates: bool = static()


class _Outline(Node):
    """All that decides a population's program, so that those alike are traced once."""

    dynamics: Dynamics
    # For each feed, and then whether each has timed inputs.
    events: list[_Drawn | None]
    are_timed: tuple[bool, ...] = static()
    # The tree of its state, and the types of the leaves.
    carried: tuple[Any, tuple[np.dtype, ...]] = static()
    rings: tuple[str, ...] = static()
    channels: tuple[Channel, ...] = static()
    draw_streams: range = static()


def compiler_of_cells(platform: str) -> Callable[..., Routine]:
    """For one network. A cache that outlived it would miss changes to what a model closes over."""
    return partial(_program_of_cells, jax.jit(partial(_compiled, platform)))


def _program_of_cells(
    compiled: Callable[[_Outline], Any],
    cells: Cells,
    carried: Any,
    rings: list[str],
    channels: list[Channel],
) -> Routine:
    """`carried` are its variables, their residues and its tallies."""
    arrays, tree = jax.tree.flatten(carried)
    outline = _Outline(
        cells.dynamics,
        [
            _Drawn(x.mean, x.stream, bool(x.rates)) if isinstance(x, Events) else None
            for x in cells.signals
        ],
        tuple(map(bool, cells.signals)),
        (tree, tuple(x.dtype for x in arrays)),
        tuple(rings),
        tuple(channels),
        cells.draw_streams,
    )
    described, scalars, rows = compiled(outline)
    return Routine(json.loads(described.text), scalars, rows)


def _compiled(platform: str, outline: _Outline) -> tuple[Described, jax.Array, list[jax.Array]]:
    dynamics, (tree, types) = outline.dynamics, outline.carried
    models = dynamics.neuron, *(end.rule for end in dynamics.ends if end.names)
    user = " or ".join(dict.fromkeys(type(model).__name__ for model in models))
    compiler = Compiler(platform, user, word=(real := dynamics.dtype))

    def read(events: _Drawn | None, is_timed: bool) -> Value | None:
        if events is None:
            return compiler.input(real) if is_timed else None
        mean: Value | Fixed = _fixed(events.mean)
        if events.has_rates:
            mean = compiler.call(lambda mean, rate: mean * rate, mean, compiler.input(real))
        return compiled_poisson(compiler, compiler.random(events.stream), mean)

    def advance(dynamics: Dynamics, words: list[Any], *inputs: Any) -> tuple[list[Any], list[Any]]:
        before = (from_words([word], dtype) for word, dtype in zip(words, types, strict=True))
        variables, residues, tallies = jax.tree.unflatten(tree, before)
        variables, residues, fired, shown = dynamics.advance(variables, residues, *inputs)
        after = jax.tree.leaves((variables, residues, tallied(tallies, fired)))
        outputs = [fired if x is None else shown[x[0]][x[1]] for x in (None, *outline.channels)]
        return [to_words(x, real)[0] for x in after], outputs

    words = [compiler.state(real) for _ in types]
    arrivals = {name: compiler.input(real) for name in outline.rings}
    signals = list(map(read, outline.events, outline.are_timed))
    draws = list(map(compiler.random, outline.draw_streams))
    given = jax.tree.map(_fixed, dynamics), words, arrivals, signals, draws
    with _explained():
        described, scalars, rows = compiler.finish(*compiler.call(advance, *given))
    return Described(json.dumps(described)), jnp.array(scalars, real), rows


def program_of_hook(
    platform: str, link: RuleLink, hook: str, state: State
) -> tuple[Routine, list[Key], list[Key]]:
    """Also what it reads and writes. A last output is what it delivers."""
    scheme, visit = link.scheme, dict(link.scheme.visits)[hook]
    is_lazy = scheme.is_lazy and scheme.decaying_on_edges[0] in visit.writes
    draws = [key for key in visit.reads if key[0] == RANDOM]
    clocks = [NOW, STAMP] if is_lazy else [NOW] * bool(draws)
    reads, writes = (
        [x for x in visit.reads if x not in draws] + clocks,
        [*visit.writes, *[STAMP] * is_lazy],
    )
    compiler = Compiler(platform, f"{type(link.rule).__name__}.{hook}", word=scheme.dtype)

    def run(fixed: Any, words: list[Any]) -> list[Any]:
        (rule, seed, clock, entry), values = fixed, dict(zip(reads, words, strict=True))
        values |= {key: from_words([values[key]], np.dtype(np.int32)) for key in clocks}
        values |= {k: drawn(seed, clock, values[NOW], link.stream, hook, k, entry) for k in draws}
        if is_lazy:
            values = brought_up(rule, scheme, values, values[NOW])
        changes, term = visited(rule, scheme, hook, values)
        results = [(values | changes)[key] for key in writes] + [term] * (
            hook in dict(link.synapses)
        )
        return [to_words(x, scheme.dtype)[0] for x in results]

    fixed = link.rule, list(state.seed), list(state._clock), jnp.arange(link.W.nnz, dtype=np.int32)
    words = [compiler.input(scheme.dtype) for _ in reads]
    with _explained():
        outputs = compiler.call(run, jax.tree.map(_fixed, fixed), words)
        described, scalars, rows = compiler.finish([], outputs)
    return Routine(described, jnp.array(scalars, scheme.dtype), rows), reads, writes
