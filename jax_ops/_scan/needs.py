"""Finds where a cotangent is only multiplied by zero, as outside a compact surrogate's support."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._jax import Literal, literal_value, values_in, variables


def needs(function: Callable[..., Any], arguments: Any, unknown: Sequence[int]) -> list[Any]:
    """For those places among its scalars, whether a result depends on it, judged by the others."""
    closed, leaves = jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments)
    jaxpr = closed.jaxpr
    dependent = {jaxpr.invars[k] for k in unknown}
    equations = []
    for equation in jaxpr.eqns:
        if not dependent.isdisjoint(variables(equation.invars)):
            dependent.update(equation.outvars)
            equations.append(equation)
    read = variables([x for each in equations for x in each.invars])
    others = [x for x in read if x not in dependent]
    known = dict(zip(others, values_in(closed, others, *leaves), strict=True))

    def value(x: Any) -> Any:
        return literal_value(x) if isinstance(x, Literal) else known.get(x)

    is_needed: dict[Any, Any] = dict.fromkeys(variables(jaxpr.outvars), True)
    for equation in reversed(equations):
        if not (wanted := [is_needed[x] for x in equation.outvars if x in is_needed]):
            continue
        given, name = list(map(value, equation.invars)), equation.primitive.name
        for k, x in enumerate(equation.invars):
            if given[k] is not None:
                continue
            own = reduce(or_, wanted)
            if name == "mul" and given[1 - k] is not None:
                own &= given[1 - k] != 0
            elif name == "select_n" and given[0] is not None:
                own &= jnp.int32(given[0]) == k - 1
            is_needed[x] = is_needed.get(x, False) | own
    return [jnp.asarray(is_needed.get(jaxpr.invars[k], False)) for k in unknown]
