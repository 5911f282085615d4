"""A cycle that stays a `lax.scan`, with the gradients of its weights taken once over all steps.

Within the loop, the weights of a product count as constants. Its result has one more input, of
zeros, whose cotangents are stacked. One large product takes those to the weights.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._jax import Literal, SymbolicZero, literal_value, part_of, variables, zeros_of
from jax_ops._scan.linear import linear
from jax_ops._scan.loop import Arrays, Operands
from jax_ops._scan.splitting import Part
from jax_ops._surrogate import tied

_WEIGHT_PLACES = {"dot_general": (0, 1), "csr_product": (0,)}


@jax.custom_jvp
def _nudged(value: jax.Array, zeros: jax.Array) -> jax.Array:
    """Their sum, for which the zeros are not read."""
    return value


_nudged.defjvp(lambda primals, tangents: (_nudged(*primals), tangents[0] + tangents[1]))


def _weights_of(equation: Any, parameters: Sequence[Any]) -> Any:
    """If they outnumber a step's results, which is what is then saved in their place."""
    places = _WEIGHT_PLACES.get(equation.primitive.name, ())
    found = [x for x in variables([equation.invars[k] for k in places]) if x in parameters]
    return found[0] if found and found[0].aval.size > equation.outvars[0].aval.size else None


def _is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _floats(tree: Any) -> Arrays:
    return [x for x in jax.tree.leaves(tree) if _is_inexact(x)]


def _applied(closed: Any, equation: Any, known: dict[Any, Any]) -> list[Any]:
    inputs = variables(equation.invars)
    return part_of(closed, [equation], inputs, equation.outvars)(*map(known.get, inputs))


def loop(closed: Any, part: Part, operands: Operands, steps: int, unroll: Any) -> Any:
    """The last state and the outputs."""
    scan = partial(lax.scan, length=steps, unroll=unroll)

    def plain(parameters: Arrays, state: Arrays, xs: Arrays) -> Any:
        return scan(partial(part.step, parameters), state, xs)

    has_weights = any(_weights_of(x, part.parameters) is not None for x in part.equations)
    if not has_weights:
        return plain(operands.parameters, operands.state, operands.xs)
    function = jax.custom_jvp(plain)
    function.defjvp(partial(_jvp, closed, part, plain, scan), symbolic_zeros=True)
    return function(operands.parameters, operands.state, operands.xs)


def _jvp(closed: Any, part: Part, plain: Any, scan: Any, primals: Any, tangents: Any) -> Any:
    carried = [x.outvars[0] for x in part.carries]
    names = [*part.parameters, *carried, *part.inputs]
    given, d_given = (
        dict(zip(names, jax.tree.leaves(x), strict=True)) for x in (primals, tangents)
    )
    active = [x for x in names if not isinstance(d_given[x], SymbolicZero)]
    weights = {k: _weights_of(x, part.parameters) for k, x in enumerate(part.equations)}
    weights = {k: x for k, x in weights.items() if x in active}

    def varying(k: int) -> list[Any]:
        return [x for x in variables(part.equations[k].invars) if x not in part.parameters]

    def nudged(values: Arrays, zeros: dict[int, jax.Array]) -> Any:
        own = given | dict(zip(active, values, strict=True))

        def step(state: Arrays, x: tuple[Arrays, dict[int, jax.Array]]) -> Any:
            known = own | dict(zip(carried + part.inputs, state + x[0], strict=True))
            for k, equation in enumerate(part.equations):
                if k in weights:
                    (y,) = _applied(closed, equation, known | {weights[k]: given[weights[k]]})
                    known[equation.outvars[0]] = _nudged(y, x[1][k])
                else:
                    known.update(
                        zip(equation.outvars, _applied(closed, equation, known), strict=True)
                    )
            ends = [each.invars[0] for each in part.carries]
            after = [literal_value(x) if isinstance(x, Literal) else known[x] for x in ends]
            read = {k: [known[x] for x in varying(k)] for k in weights}
            return after, ([known[x] for x in part.outputs], read)

        last, (ys, read) = scan(
            step, [own[x] for x in carried], ([own[x] for x in part.inputs], zeros)
        )
        return _floats((last, ys)), ((last, ys), read)

    def backward(residuals: Arrays, cotangents: Arrays) -> Arrays:
        own = dict(zip(names, residuals, strict=False))
        pull, read = jax.tree.unflatten(saved, residuals[len(names) :])
        d_active, d_products = pull(cotangents)
        found = dict(zip(active, d_active, strict=True))
        for k, x in weights.items():

            def product(values: Arrays, data: jax.Array, k: int = k) -> jax.Array:
                known = own | dict(zip(varying(k), values, strict=True)) | {weights[k]: data}
                return _applied(closed, part.equations[k], known)[0]

            mapped = partial(jax.vmap(product, (0, None)), read[k])
            found[x] += jax.vjp(mapped, own[x])[1](d_products[k])[0]
        return list(found.values())

    def forward(residuals: Arrays, tangents: Arrays) -> Arrays:
        def of_active(values: Arrays) -> Arrays:
            own = dict(zip(names, residuals, strict=False)) | dict(zip(active, values, strict=True))
            return _floats(plain(*jax.tree.unflatten(jax.tree.structure(primals), own.values())))

        return jax.jvp(of_active, [[residuals[names.index(x)] for x in active]], [tangents])[1]

    zeros = {k: zeros_of(part.equations[k].outvars[0].aval) for k in weights}
    zeros = {k: lax.broadcast(x, [scan.keywords["length"]]) for k, x in zeros.items()}
    _, pull, (results, read) = jax.vjp(nudged, [given[x] for x in active], zeros, has_aux=True)
    # Before jax 0.12, the results of a scan's VJP have lost their custom derivatives.
    results = tied(results, plain(*primals))
    leaves, saved = jax.tree.flatten((pull, read))
    residuals, own = [*given.values(), *leaves], [d_given[x] for x in active]
    found = iter(linear(forward, backward, _floats(results), residuals, own))
    return results, jax.tree.map(
        lambda x: next(found) if _is_inexact(x) else SymbolicZero(jax.typeof(x).to_tangent_aval()),
        results,
    )
