"""Reads a model's step as a flat list of operations: to check it, and to follow its roundings."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._arrays import is_integer
from jax_ops._jax import Literal, values_in
from jax_ops._sim.model.clock import Clock, Variables
from jax_ops._sim.model.neurons import Drive, Neuron
from jax_ops._sim.model.noise import Draws

_SOURCES = {
    "current": "a current, or a Current or Conductance synapse",
    "conductance": "a Conductance synapse; its input is drive.current - drive.conductance * v",
    "jump": "a Delta synapse",
}


def _flat(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    with jax.disable_jit():
        return jax.make_jaxpr(function, return_shape=True)(*arguments)


def count_draws(neuron: Neuron, clock: Clock, dtype: Any) -> int:
    return _count_draws(jax.tree.structure(neuron), clock, dtype)


@lru_cache(1024)
def _count_draws(tree: Any, clock: Clock, dtype: Any) -> int:
    counts = []

    def update(neuron: Neuron, drive: Drive) -> None:
        arrays = {name: jnp.asarray(x) for name, x in neuron.initial().items()}
        state = {name: x if is_integer(x) else x.astype(dtype) for name, x in arrays.items()}
        draws = Draws([], dtype)
        neuron.update(state, drive, clock._drawing(draws))
        counts.append(draws.count)

    real = jax.ShapeDtypeStruct((), dtype)
    jax.eval_shape(update, tree.unflatten([real] * tree.num_leaves), Drive(real, real, real))
    return counts[0]


def _reached(jaxpr: Any, starts: Iterable[Any]) -> set[Any]:
    reached = set(starts)
    for equation in jaxpr.eqns:
        if _any_among(equation.invars, reached):
            reached.update(equation.outvars)
    return reached


def _any_among(values: Iterable[Any], variables: set[Any]) -> bool:
    return any(not isinstance(x, Literal) and x in variables for x in values)


def check_model(
    neuron: Neuron, state: Variables, clock: Clock, dtype: Any, fed: Iterable[str]
) -> None:
    """Raises if it leaves out a part of its drive that is `fed`, or draws one number for ever."""
    drive = Drive(*[jax.ShapeDtypeStruct((), dtype)] * len(Drive._fields))

    def update(state: Variables, drive: Drive) -> Any:
        return neuron.update(state, drive, clock._drawing(Draws([], dtype)))

    jaxpr = _flat(update, state, drive)[0].jaxpr
    model, parts = type(neuron).__name__, jaxpr.invars[len(state) :]
    changing = _reached(jaxpr, jaxpr.invars)
    for equation in jaxpr.eqns:
        if equation.primitive.name == "random_bits" and not _any_among(equation.invars, changing):
            raise TypeError(
                f"{model}.update calls jax.random with a key that never changes, so it would draw "
                "the same number in every step. Use clock.normal() or clock.uniform()"
            )
    for name in fed:
        if not _any_among(jaxpr.outvars, _reached(jaxpr, [parts[Drive._fields.index(name)]])):
            raise ValueError(f"{model}.update does not use drive.{name}, but has {_SOURCES[name]}")


def with_roundings(
    step: Callable[[Variables], tuple[Variables, Any]], before: Variables, residues: Variables
) -> tuple[Variables, Any, Variables]:
    """`step(before)`, and for each variable that is itself plus increments, what it now lacks.

    That is its residue and the roundings of those additions, which are found as in Kahan's sum.
    """
    closed, results = _flat(step, before)
    jaxpr = closed.jaxpr
    followed = "add", "sub", "select_n", "convert_element_type"
    makers = {each.outvars[0]: each for each in jaxpr.eqns if each.primitive.name in followed}
    inner = [x for each in makers.values() for x in (*each.invars, *each.outvars)]
    values = values_in(closed, [*jaxpr.outvars, *inner], *jax.tree.leaves(before))
    known = dict(zip(map(id, inner), values[len(jaxpr.outvars) :], strict=True))

    def of(variable: Any) -> jax.Array:
        return lax.stop_gradient(known[id(variable)])

    lacks = {}
    for name, start, end in zip(sorted(before), jaxpr.invars, jaxpr.outvars, strict=False):
        if name in residues and end is not start:
            lacks[name] = _lack(end, start, residues[name], makers, of)
    after, rest = jax.tree.unflatten(jax.tree.structure(results), values[: len(jaxpr.outvars)])
    return after, rest, {name: x for name, x in lacks.items() if x is not None}


def _lack(end: Any, start: Any, residue: Any, makers: Any, of: Callable[[Any], Any]) -> Any:
    """None unless `end` comes from `start` by additions and choices."""
    lacks = {start: residue}

    def lack_of(variable: Any) -> Any:
        return None if isinstance(variable, Literal) else lacks.get(variable)

    for result, equation in makers.items():
        name, given = equation.primitive.name, list(map(lack_of, equation.invars))
        if (
            result.aval.dtype != start.aval.dtype
            or result.aval.shape
            or all(x is None for x in given)
        ):
            continue
        if name == "select_n":
            cases = [jnp.zeros_like(residue) if x is None else x for x in given[1:]]
            lacks[result] = lax.select_n(of(equation.invars[0]), *cases)
        elif name == "convert_element_type":
            lacks[result] = given[0]
        elif given[0] is not None or name == "add":
            own = int(given[0] is None)
            base, step = of(equation.invars[own]), of(equation.invars[1 - own])
            lacks[result] = given[own] + ((step if name == "add" else -step) - (of(result) - base))
    return lack_of(end)
