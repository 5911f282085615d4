"""Reads a model's step as a flat list of operations: to check it, and to follow its roundings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._jax import Literal, values_in
from jax_ops._sim.model.clock import Clock, Variables
from jax_ops._sim.model.dependence import flat, is_zero, sources_in
from jax_ops._sim.model.neurons import Drive, Neuron, joined
from jax_ops._sim.model.noise import Draws
from jax_ops._sim.model.synapses import Synapse

_SOURCES = {
    "current": "a current, or a Current or Conductance synapse",
    "conductance": "a Conductance synapse; its input is drive.current - drive.conductance * v",
    "jump": "a Delta synapse",
}


def check_model(
    neuron: Neuron, state: Variables, parts: dict[str | None, Drive], clock: Clock, dtype: Any
) -> None:
    """Raises if it leaves out a part of its drive that is fed, or draws one number for ever."""
    fed = [
        (name, field)
        for name, part in parts.items()
        for field, x in part._asdict().items()
        if not is_zero(x)
    ]

    def update(state: Variables, values: list[Any]) -> Any:
        given = dict(zip(fed, values, strict=True))
        own = {name: Drive(*(given.get((name, x), 0.0) for x in Drive._fields)) for name in parts}
        return neuron.update(state, joined(own), clock._drawing(Draws([], dtype)))

    model = type(neuron).__name__
    used = _used(model, update, state, fed, dtype)
    for name, field in fed:
        if (name, field) not in used:
            source = _SOURCES[field] + ("" if name is None else f" ({name!r})")
            raise ValueError(f"{model}.update does not use drive.{field}, but has {source}")


def check_synapse(
    synapse: Synapse, state: Variables, neuron: Variables, clock: Clock, dtype: Any
) -> None:
    """The same for one that something feeds."""

    def update(variables: Any, values: list[Any]) -> Any:
        return synapse.update(variables[0], values[0], variables[1], clock)

    model = type(synapse).__name__
    if "arrived" not in _used(model, update, (state, neuron), ["arrived"], dtype):
        raise ValueError(f"{model}.update does not use what has arrived")


def _used(model: str, update: Any, state: Any, labels: list[Any], dtype: Any) -> frozenset[Any]:
    """Of the numbers that `update` takes after the state, those that reach its results."""
    jaxpr = flat(update, state, [jax.ShapeDtypeStruct((), dtype)] * len(labels))[0].jaxpr
    sources = sources_in(jaxpr, [*range(len(jaxpr.invars) - len(labels)), *labels])
    for equation in jaxpr.eqns:
        if equation.primitive.name == "random_bits" and not any(map(sources, equation.invars)):
            raise TypeError(
                f"{model}.update calls jax.random with a key that never changes, so it would draw "
                "the same number in every step. Use clock.normal() or clock.uniform()"
            )
    return frozenset().union(*map(sources, jaxpr.outvars))


def with_roundings(
    step: Callable[[Variables], tuple[Variables, Any]], before: Variables, residues: Variables
) -> tuple[Variables, Any, Variables]:
    """`step(before)`, and for each variable that is itself plus increments, what it now lacks.

    That is its residue and the roundings of those additions, which are found as in Kahan's sum.
    """
    closed, results = flat(step, before)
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
