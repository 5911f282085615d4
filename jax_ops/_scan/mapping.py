"""Runs what is on no cycle over all steps at once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._jax import part_of, variables
from jax_ops._scan.loop import Arrays


def joins_rows(*stacks: jax.Array) -> bool:
    """Whether products take steps and samples as one axis.

    To sum over two, XLA's CPU back end first transposes an operand, which can take longer than the
    product. On a mesh the samples may be sharded, and must then keep their own axis.
    """
    return jax.default_backend() == "cpu" and all(jax.typeof(x).sharding.mesh.empty for x in stacks)


def mapped(
    closed: Any, equations: Sequence[Any], fixed: dict[Any, Any], stacks: dict[Any, Any], steps: int
) -> dict[Any, jax.Array]:
    """`stacks`, with the results of the equations."""
    stacks = dict(stacks)
    for equation in equations:
        inputs = variables(equation.invars)
        are_stacks = [x in stacks for x in inputs]
        function = _over_steps(closed, equation, are_stacks, steps)
        results = function(*(stacks[x] if x in stacks else fixed[x] for x in inputs))
        stacks.update(zip(equation.outvars, results, strict=True))
    return stacks


def _over_steps(
    closed: Any, equation: Any, are_stacks: list[bool], steps: int
) -> Callable[..., Arrays]:
    if equation.primitive.name == "dot_general" and sorted(are_stacks) == [False, True]:
        summed, batched = equation.params["dimension_numbers"]
        if len(summed[0]) == 1 and not batched[0]:
            return lambda *operands: [_product(equation, are_stacks.index(True), operands)]
    function = part_of(closed, [equation], variables(equation.invars), equation.outvars)
    return jax.vmap(function, tuple(0 if x else None for x in are_stacks), axis_size=steps)


def _product(equation: Any, place: int, operands: Sequence[jax.Array]) -> jax.Array:
    """Of weights with the stack at that place."""
    summed, weights = equation.params["dimension_numbers"][0], operands[1 - place]
    x = jnp.moveaxis(operands[place], summed[place][0] + 1, -1)
    y = lax.dot_general(
        lax.collapse(x, 0, -1),
        weights,
        (((1,), summed[1 - place]), ((), ())),
        equation.params["precision"],
        equation.params["preferred_element_type"],
    )
    y, own = y.reshape(*x.shape[:-1], *y.shape[1:]), range(1, x.ndim - 1)
    return jnp.moveaxis(y, own, range(y.ndim - len(own), y.ndim)) if place else y
