"""A part of a step that is elementwise but for dense products, as one kernel in each direction."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._jax import SymbolicZero
from jax_ops._native import layout
from jax_ops._program.adjoint import adjoint
from jax_ops._scan.linear import linear, with_derivatives_of
from jax_ops._scan.loop import Arrays, Operands, Results, Step, Wiring, cut, looped
from jax_ops._scan.recurrence import recurrence
from jax_ops._scan.scalar import NotElementwise, ScalarForm, scalar_form
from jax_ops._sharding.explicit import explicit_sharding

# For the steps between checkpoints, a GPU's thread holds all inputs, and the code is unrolled.
_HELD_VALUES, _UNROLLED_INSTRUCTIONS = 32, 512


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _chosen(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [x for x, flag in zip(values, flags, strict=True) if flag]


def _merged(values: Sequence[Any], flags: Sequence[bool], chosen: Sequence[Any]) -> list[Any]:
    """With `chosen` in the places that are flagged."""
    others = iter(chosen)
    return [next(others) if flag else x for x, flag in zip(values, flags, strict=True)]


def _summed(terms: jax.Array, over: frozenset[int], like: jax.Array, rank: int) -> jax.Array:
    """Its last `rank` axes are the elements'. It is the same along those that `like` lacks."""
    first = terms.ndim - rank
    total = terms.sum([first + axis for axis in over], keepdims=True)
    own = (1,) * (terms.ndim - like.ndim) + like.shape[first:]
    total = lax.slice(total, [0] * terms.ndim, (*terms.shape[:first], *own))
    return total.reshape(like.shape)


class _Pass(NamedTuple):
    """A loop in one direction, which can run as a kernel or in plain JAX."""

    step: Step
    scalar: ScalarForm
    wiring: Wiring

    def plain(self, steps: int, operands: Operands) -> Results:
        return looped(self.step, self.wiring, operands, steps)

    def fused(self, steps: int, operands: Operands) -> Results:
        return recurrence(self.scalar.step, self.wiring, operands, operands.state[0].shape, steps)


class Cycle:
    """Raises `NotElementwise` unless the step is. Its state and its outputs have one shape.

    Args:
        step: Its last inputs are the results of products, and its last outputs their operands.
        avals: Those of one step.
    """

    def __init__(self, step: Step, avals: Operands, is_exact: bool) -> None:
        parameters, matrices, state, xs, _ = self.avals = avals
        if len(matrices) > layout("dense_scan", "MOST_PRODUCTS"):
            raise NotElementwise("so many products")
        self._step, self._is_exact = step, is_exact
        self._products = [state[0].update(dtype=x.dtype, weak_type=False) for x in matrices]
        self._given = parameters, state, xs + self._products
        scalar = scalar_form(step, self._given, len(matrices), 0)
        self._ys = cut(scalar.results[1], len(scalar.step.outputs))[0]
        held = len(state + xs + matrices + self._ys)
        most = layout("scan", "MOST_PERIOD"), _UNROLLED_INSTRUCTIONS // (1 + scalar.instructions)
        period = max(min(*most, _HELD_VALUES // held), 1)
        self._forward = _Pass(step, scalar, Wiring(0, len(matrices), period, is_exact=is_exact))
        self.backward = cache(self._backward)

    def __call__(self, operands: Operands, steps: int) -> tuple[Arrays, Arrays]:
        """The last state and the outputs."""
        function = jax.custom_jvp(lambda *x: self._forward.fused(steps, self._parts(x)).flat())
        function.defjvp(partial(self._jvp, steps), symbolic_zeros=True)
        last, ys = cut(function(*operands.flat()), len(operands.state))
        return last, ys

    def _parts(self, flat: Sequence[Any]) -> Operands:
        return Operands(*cut(flat, *map(len, self.avals[:-1])))

    def _saving(self) -> _Pass:
        """It gives checkpoints, and the results of the products after its outputs."""

        def saving(step: Step, parameters: Arrays, state: Arrays, x: Arrays) -> Any:
            after, results, terms = step(parameters, state, x)
            ys, operands = cut(results, len(self._ys))
            return after, ys + x[len(self.avals.xs) :] + operands, terms

        step, scalar, wiring = self._forward
        outputs = (*scalar.step.outputs, *(x.dtype for x in self._products))
        own = scalar.step._replace(function=partial(saving, scalar.step.function), outputs=outputs)
        return _Pass(partial(saving, step), scalar._replace(step=own), wiring._replace(saves=True))

    def _backward(self, is_active: tuple[bool, ...]) -> _Pass:
        """The loop of the cotangents, for the operands that have tangents and the whole state.

        It stores those of the inputs, and then for each matrix the two factors of its own.
        """
        active, (parameters, state, xs) = self._parts(is_active), self._given
        of_state, of_xs = list(map(_is_float, state)), active.xs + [True] * len(self._products)
        ys = list(filter(_is_float, self._ys))
        if not any(of_state):
            raise NotElementwise("a state without floats")

        def step(parameters: Arrays, d_after: Arrays, inputs: Arrays) -> Any:
            x, d_ys, before, d_operands = cut(inputs, len(xs), len(ys), len(state))

            def of_active(p: Arrays, s: Arrays, i: Arrays) -> Any:
                given = (parameters, active.parameters, p), (before, of_state, s), (x, of_xs, i)
                results = self._step(*(_merged(*each) for each in given))[:2]
                return tuple(list(filter(_is_float, each)) for each in results)

            saved = _chosen(before, of_state), _chosen(x, of_xs), d_ys + d_operands[::-1]
            own = _chosen(parameters, active.parameters)
            d_before, d_x, terms = adjoint(of_active)(own, d_after, saved)
            d_x, d_products = cut(d_x, sum(active.xs))
            after, outputs, _ = self._step(parameters, before, x)
            factors = _chosen([*outputs[len(self._ys) :], *d_products], active.matrices * 2)
            return d_before, d_x + factors + after + d_products[::-1], terms

        avals = parameters, _chosen(state, of_state), xs + ys + state + self._products
        scalar = scalar_form(step, avals, len(state + self._products), sum(active.xs))
        wiring = self._forward.wiring._replace(replayed=len(state), is_reversed=True)
        return _Pass(step, scalar, wiring)

    def _cotangents(
        self, is_fused: bool, steps: int, is_active: Any, residuals: Any, cotangents: Arrays
    ) -> Arrays:
        backward, active = self.backward(is_active), self._parts(is_active)
        products, flat = cut(residuals, len(self._products))
        parameters, matrices, state, xs, checkpoints = self._parts(flat)
        d_after, d_ys = cut(cotangents, sum(map(_is_float, state)))
        transposed = [matrix.T for matrix in matrices[::-1]]
        operands = Operands(parameters, transposed, d_after, xs + products + d_ys, checkpoints)
        d_state, stored, sums, _ = (backward.fused if is_fused else backward.plain)(steps, operands)
        d_xs, lefts, rights = cut(stored, sum(active.xs), sum(active.matrices))
        totals, likes = d_xs + sums, _chosen(xs + parameters, active.xs + active.parameters)
        if is_fused:
            totals = [
                *map(partial(_summed, rank=state[0].ndim), totals, backward.scalar.summed, likes)
            ]
        d_xs, sums = cut([x.astype(y.dtype) for x, y in zip(totals, likes, strict=True)], len(d_xs))
        d_state = _chosen(d_state, _chosen(active.state, list(map(_is_float, state))))
        return (
            sums
            + list(map(self._outer, lefts, rights, _chosen(matrices, active.matrices)))
            + d_state
            + d_xs
        )

    def _outer(self, left: jax.Array, right: jax.Array, like: jax.Array) -> jax.Array:
        axes, precision = range(left.ndim - 1), "highest" if self._is_exact else "default"
        numbers = (tuple(axes),) * 2, ((), ())
        return lax.dot_general(
            left, right, numbers, precision, out_sharding=explicit_sharding(like)
        )

    def _jvp(self, steps: int, flat: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        pairs = zip(flat, tangents, strict=True)
        is_active = tuple(not isinstance(d, SymbolicZero) and _is_float(x) for x, d in pairs)
        tangents = _chosen(tangents, is_active)

        def plain(flat: Sequence[jax.Array], *active: jax.Array) -> Arrays:
            return self._forward.plain(steps, self._parts(_merged(flat, is_active, active))).flat()

        try:
            self.backward(is_active)
        except NotElementwise:
            return jax.jvp(partial(plain, flat), _chosen(flat, is_active), tangents)

        def forward(residuals: Arrays, tangents: Arrays) -> Arrays:
            own = residuals[len(self._products) :][: len(is_active)]
            results, found = jax.jvp(partial(plain, own), _chosen(own, is_active), tangents)
            return _chosen(found, list(map(_is_float, results)))

        saving = self._saving()
        run = with_derivatives_of(partial(saving.plain, steps), partial(saving.fused, steps))
        last, stored, _, checkpoints = run(self._parts(flat))
        results, products = cut(last + stored, len(last + self._ys))
        if steps <= saving.wiring.period:
            checkpoints = [x[None] for x in self._parts(flat).state]
        backward = with_derivatives_of(
            *(partial(self._cotangents, is_fused, steps, is_active) for is_fused in (False, True))
        )
        are_floats, residuals = list(map(_is_float, results)), [*products, *flat, *checkpoints]
        found = linear(forward, backward, _chosen(results, are_floats), residuals, tangents)
        zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in results]
        return results, _merged(zeros, are_floats, found)
