"""A layer's weight gradient needs the spikes of the layer before, which are kept as bits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._bits.pack import pack_bits, unpack_bits
from jax_ops._jax import Literal, SymbolicZero, body_of
from jax_ops._scan.linear import linear, with_derivatives_of
from jax_ops._scan.loop import Arrays

# Less memory than this is not worth two more passes over the spikes.
LEAST_BYTES = 1 << 25
_KEEP_VALUES = "reshape", "transpose", "squeeze", "stop_gradient", "convert_element_type"


def binary_variables(jaxpr: Any, given: Sequence[bool] = ()) -> set[Any]:
    """Those that hold only 0 and 1, if the `given` inputs do."""
    found = {x for x, is_binary in zip(jaxpr.invars, given, strict=False) if is_binary}

    def is_found(x: Any) -> bool:
        return not isinstance(x, Literal) and (x in found or getattr(x.aval, "dtype", 0) == "bool")

    for equation in jaxpr.eqns:
        operands = list(map(is_found, equation.invars))
        if (body := body_of(equation)) is not None:
            inner = binary_variables(body := getattr(body, "jaxpr", body), operands)
            pairs = zip(equation.outvars, body.outvars, strict=True)
            found.update(x for x, y in pairs if not isinstance(y, Literal) and y in inner)
        elif equation.primitive.name in _KEEP_VALUES and all(operands):
            found.update(equation.outvars)
    return found


def is_layer(equation: Any, binary: set[Any], fixed: set[Any]) -> bool:
    """Whether it multiplies float spikes by float weights that are the same in all steps."""
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return False
    if any(isinstance(x, Literal) or not x.aval.ndim for x in equation.invars):
        return False
    spikes, weights = sorted(equation.invars, key=fixed.__contains__)
    are_floats = all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in equation.invars)
    return are_floats and spikes in binary - fixed and weights in fixed


def keeping_bits(layer: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The same function of weights and spikes. XLA frees what only higher orders would read."""

    def pulled(is_packed: bool, residuals: Arrays, cotangents: Arrays) -> Arrays:
        (weights, spikes, words), (d,) = residuals, cotangents
        if is_packed:
            # Not before they are needed.
            words, d = lax.optimization_barrier((words, d))
            spikes = unpack_bits(words, spikes.shape[-1]).astype(spikes.dtype)
        return list(jax.vjp(lambda weights: layer(weights, spikes), weights)[1](d))

    def pushed(residuals: Arrays, tangents: Arrays) -> Arrays:
        return [layer(tangents[0], residuals[1])]

    def jvp(primals: Any, tangents: Any) -> Any:
        (weights, spikes), (d_weights, d_spikes), y = primals, tangents, layer(*primals)
        terms = [] if isinstance(d_spikes, SymbolicZero) else [layer(weights, d_spikes)]
        if not isinstance(d_weights, SymbolicZero):
            # Nor later than this.
            y, words = lax.optimization_barrier((y, pack_bits(lax.stop_gradient(spikes))))
            backward = with_derivatives_of(partial(pulled, False), partial(pulled, True))
            terms += linear(pushed, backward, [y], [weights, spikes, words], [d_weights])
        return y, sum(terms[1:], terms[0])

    function = jax.custom_jvp(layer)
    function.defjvp(jvp, symbolic_zeros=True)
    return function
