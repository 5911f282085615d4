"""Finds what the results of a user's function depend on, without running it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_ops._jax import Literal, body_of

# Of operands that are 0 or 1, these give 0 or 1.
_KEEPING = "convert_element_type", "mul", "min", "max", "stop_gradient", "broadcast_in_dim", "copy"


def flat(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Its jaxpr, with no calls of jitted functions, and the shapes of its results."""
    with jax.disable_jit():
        return jax.make_jaxpr(function, return_shape=True)(*arguments)


def sources_in(jaxpr: Any, labels: Sequence[Any]) -> Callable[[Any], frozenset[Any]]:
    """From any of its variables to the labels of the inputs that it is computed from."""
    found = {x: frozenset([label]) for x, label in zip(jaxpr.invars, labels, strict=True)}

    def of(variable: Any) -> frozenset[Any]:
        return frozenset() if isinstance(variable, Literal) else found.get(variable, frozenset())

    for equation in jaxpr.eqns:
        found.update(dict.fromkeys(equation.outvars, frozenset().union(*map(of, equation.invars))))
    return of


def dependence(function: Callable[[Any], Any], labels: Sequence[Any], dtype: Any) -> Any:
    """`function` takes a dict of a number for each label. Returns its results as sets of labels."""
    numbers = [jax.ShapeDtypeStruct((), dtype)] * len(labels)
    closed, shapes = flat(lambda *x: function(dict(zip(labels, x, strict=True))), *numbers)
    sources = map(sources_in(closed.jaxpr, labels), closed.jaxpr.outvars)
    return jax.tree.unflatten(jax.tree.structure(shapes), sources)


def binary_results(closed: Any, given: Sequence[bool] = ()) -> list[bool]:
    """Which results of a jaxpr are sure to be 0 or 1, if those of its inputs are."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, given, strict=False))

    def of(x: Any) -> bool:
        if isinstance(x, Literal):
            return bool(np.isin(x.val, (0, 1)).all())
        return x.aval.dtype == bool or known.get(x, False)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(of, equation.invars))
        if (body := body_of(equation)) is not None:
            known.update(zip(equation.outvars, binary_results(body, operands), strict=True))
        elif name in _KEEPING or name == "select_n":
            known[equation.outvars[0]] = all(operands[name == "select_n" :])
    return list(map(of, jaxpr.outvars))


def is_zero(value: Any) -> bool:
    """Whether it is written as such, and so depends on nothing."""
    return isinstance(value, int | float) and value == 0
