"""Moves a sparse product of the last step's spikes to the end of the step that fired them.

The backward step then has the product beside the surrogate's slope, and skips it where that is 0.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax_ops._jax import Literal, equations_in, part_of, scan_counts, variables
from jax_ops._scan.rings import is_transfer
from jax_ops._scan.splitting import Split

# A slope that is made without these is nowhere exactly zero.
_CUTTING = {"max", "clamp", "select_n", "lt", "le", "gt", "ge"}


def _has_compact_slope(spikes: Any, makers: dict[Any, Any]) -> bool:
    maker = None if isinstance(spikes, Literal) else makers.get(spikes)
    if maker is None or maker.primitive.name != "custom_jvp_call" or len(maker.invars) != 3:
        return False
    _, distance, slope = maker.invars
    waiting, seen = variables([slope]), set(variables([distance]))
    while waiting:
        if (x := waiting.pop()) not in seen and x in makers:
            if any(each.primitive.name in _CUTTING for each in equations_in(makers[x])):
                return True
            seen.add(x)
            waiting += variables(makers[x].invars)
    return False


def late_products(parts: Split) -> list[Any]:
    makers = {x: equation for equation in parts.closed.jaxpr.eqns for x in equation.outvars}
    afters = {carry.outvars[0]: carry.invars[0] for carry in parts.carries}
    return [
        x
        for part in parts.parts
        for x in (part.equations if part.fused else ())
        if x.primitive.name == "csr_product"
        and is_transfer(x, parts.fixed)
        and _has_compact_slope(afters.get(x.invars[1]), makers)
    ]


def run_rotated(scan: Callable[..., Any], equation: Any, parts: Split, operands: list[Any]) -> Any:
    """The results of a scan's equation, from `scan(step, init, xs)`."""
    closed, late, (constants, carried, _) = (
        parts.closed,
        late_products(parts),
        scan_counts(equation),
    )
    jaxpr, results = closed.jaxpr, [x.outvars[0] for x in late]
    inputs, fixed = [*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands[:constants]]
    others = [x for x in jaxpr.eqns if all(x is not product for product in late)]
    rest = part_of(closed, others, inputs + results, jaxpr.outvars)
    multiply = part_of(
        closed,
        parts.invariant + list(map(_from_zero, late)),
        inputs[: len(fixed) + carried],
        results,
    )

    def with_products(carry: Sequence[Any]) -> Any:
        return list(carry), multiply(*fixed, *carry)

    def step(state: Any, x: Any) -> Any:
        found = rest(*fixed, *state[0], *x, *state[1])
        return with_products(found[:carried]), found[carried:]

    first = with_products(operands[constants : constants + carried])
    (last, _), ys = scan(step, first, operands[constants + carried :])
    return [*last, *ys]


def _from_zero(product: Any) -> Any:
    """A fused product's sums, if it has any, are zeros."""
    structure = product.invars[-product.params["tree"].num_leaves :]
    return product.replace(invars=[*product.invars[:2], *structure])
