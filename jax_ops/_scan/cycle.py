"""A part of a step that is elementwise but for its transfers, as one kernel in each direction."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._jax import SymbolicZero
from jax_ops._native import layout
from jax_ops._program.adjoint import adjoint
from jax_ops._scan.linear import Fast, linear, with_derivatives_of
from jax_ops._scan.loop import Arrays, Operands, Results, Step, Wiring, cut, looped
from jax_ops._scan.mapping import joins_rows
from jax_ops._scan.needs import needs
from jax_ops._scan.recurrence import recurrence
from jax_ops._scan.scalar import NotElementwise, ScalarForm, Whole, scalar_form
from jax_ops._scan.transfers import grouped
from jax_ops._sharding.explicit import explicit_sharding

# For the steps between checkpoints, a GPU's thread holds all inputs, and the code is unrolled.
# Transfers need registers of their own.
_HELD_VALUES, _UNROLLED_INSTRUCTIONS = {"alone": 32, "dense": 16, "sparse": 12}, 512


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


def _with_needs(step: Step, wiring: Wiring, *arguments: Arrays) -> Any:
    """A backward step of scalars, whose pulls are told where their results matter."""
    after, ys, terms = step(*arguments)
    ys, sent = cut(ys, len(ys) - wiring.operands)
    operands, leaves = grouped(sent, wiring.transfers, "operands"), len(jax.tree.leaves(arguments))
    pulls = [own for each, own in zip(wiring.transfers, operands, strict=True) if each.results]
    found = needs(step, arguments, range(leaves - len(pulls), leaves))
    for own, is_needed in zip(pulls, found, strict=True):
        own[0] = is_needed.astype(own[0].dtype)
    return after, ys + jax.tree.leaves(operands), terms


class _Pass(NamedTuple):
    """A loop in one direction, which can run as a kernel or in plain JAX."""

    step: Step
    scalar: ScalarForm
    wiring: Wiring
    shape: tuple[int, ...]

    def plain(self, steps: int, operands: Operands) -> Results:
        return looped(self.step, self.wiring, operands, steps)

    def fused(self, steps: int, operands: Operands, pooled: int = 0) -> Results:
        def unpadded(arrays: Arrays, avals: Any) -> Arrays:
            is_short = (bool(x.shape) and 1 < x.shape[-1] < self.shape[-1] for x in avals)
            return [
                x[..., : y.shape[-1]] if cut else x
                for x, y, cut in zip(arrays, avals, is_short, strict=False)
            ]

        found, (state, ys, _) = (
            recurrence(self.scalar.step, self.wiring, operands, self.shape, steps, pooled),
            self.scalar.results,
        )
        return found._replace(
            state=unpadded(found.state, state),
            ys=unpadded(found.ys, ys),
            checkpoints=unpadded(found.checkpoints, state),
        )


class Cycle:
    """Raises `NotElementwise` unless the step is. Its state and its outputs fill the whole.

    Args:
        step: Its last inputs are the results of transfers, and its last outputs their operands.
        avals: Those of one step.
    """

    def __init__(self, step: Step, avals: Operands, wiring: Wiring, whole: Whole) -> None:
        parameters, _, state, xs, *_ = self.avals = avals
        if len(wiring.transfers) > layout("scan", "MOST_TRANSFERS"):
            raise NotElementwise("so many products")
        self._step, self.whole = step, whole
        self._results = [
            state[0].update(shape=(*whole.shape[:-1], width), dtype=avals.real, weak_type=False)
            for width in wiring.result_widths
        ]
        self._given = parameters, state, xs + self._results
        scalar = scalar_form(step, self._given, whole, wiring.operands, 0)
        self._ys = cut(scalar.results[1], len(scalar.step.outputs))[0]
        held = len(state + xs + self._results + self._ys)
        most = layout("scan", "MOST_PERIOD"), _UNROLLED_INSTRUCTIONS // (1 + scalar.instructions)
        kind = "sparse" if wiring.rings else "dense" if wiring.transfers else "alone"
        self.wiring = wiring._replace(period=max(min(*most, _HELD_VALUES[kind] // held), 1))
        self._forward = _Pass(step, scalar, self.wiring, whole.shape)
        self.backward = cache(self._backward)

    def __call__(self, operands: Operands, steps: int) -> list[Arrays]:
        """The last state, the outputs and the last rings."""
        function = jax.custom_jvp(lambda *x: self._forward.fused(steps, self._parts(x)).flat())
        function.defjvp(partial(self._jvp, steps), symbolic_zeros=True)
        return cut(function(*operands.flat()), len(operands.state), len(self._ys))

    def _parts(self, flat: Sequence[Any]) -> Operands:
        return Operands(*cut(flat, *map(len, self.avals[:-1])))

    def _saving(self) -> _Pass:
        """It gives checkpoints, and the results of the transfers after its outputs."""

        def saving(step: Step, parameters: Arrays, state: Arrays, x: Arrays) -> Any:
            after, results, terms = step(parameters, state, x)
            ys, operands = cut(results, len(self._ys))
            return after, ys + x[len(self.avals.xs) :] + operands, terms

        step, scalar, wiring, shape = self._forward
        outputs = (*scalar.step.outputs, *(x.dtype for x in self._results))
        own = scalar.step._replace(function=partial(saving, scalar.step.function), outputs=outputs)
        scalar = scalar._replace(step=own, results=saving(lambda *_: scalar.results, *self._given))
        return _Pass(partial(saving, step), scalar, wiring._replace(saves=True), shape)

    def _backward(self, is_active: tuple[bool, ...]) -> _Pass:
        """The loop of the cotangents, for the operands that have tangents and the whole state.

        It stores those of the inputs, and then for each dense matrix the two factors of its own.
        """
        active, (parameters, state, xs) = self._parts(is_active), self._given
        of_state, of_xs = list(map(_is_float, state)), active.xs + [True] * len(self._results)
        ys, transfers = list(filter(_is_float, self._ys)), self.wiring.transfers
        sent = self._forward.scalar.results[1][len(self._ys) :]
        learns = list(map(any, grouped(active.matrices, transfers, "arrays")))
        transposed = [each.transposed(x) for each, x in zip(transfers, learns, strict=True)]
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
            d_x, d_results = cut(d_x, sum(active.xs))
            after, outputs, _ = self._step(parameters, before, x)
            operands, fed = outputs[len(self._ys) :], list[jax.Array]()
            factors = [] if self.wiring.rings else _chosen(operands + d_results, learns * 2)
            pairs = (
                grouped(operands, transfers, "operands"),
                grouped(d_results, transfers, "results"),
            )
            for each, spikes, d in zip(transposed, *pairs, strict=True):
                fed[:0] = d or [jnp.ones_like(*spikes), *spikes][: each.operands]
            return d_before, d_x + factors + after + fed, terms

        avals = (
            parameters,
            _chosen(state, of_state),
            xs + ys + state + [x.update(weak_type=False) for x in sent[::-1]],
        )
        wiring = self.wiring._replace(
            replayed=len(state),
            transfers=tuple(transposed[::-1]),
            is_reversed=True,
            has_spikes=False,
        )
        scalar = scalar_form(step, avals, self.whole, len(state) + wiring.operands, sum(active.xs))
        if wiring.rings:
            function = partial(_with_needs, scalar.step.function, wiring)
            scalar = scalar._replace(step=scalar.step._replace(function=function))
        return _Pass(step, scalar, wiring, self.whole.shape)

    def _cotangents(
        self,
        steps: int,
        is_active: Any,
        residuals: Any,
        cotangents: Arrays,
        pooled: int | None = None,
    ) -> Arrays:
        """`pooled` is that of `recurrence`, or None for plain JAX."""
        backward, active = self.backward(is_active), self._parts(is_active)
        results, flat = cut(residuals, len(self._results))
        parameters, matrices, state, xs, _, checkpoints = self._parts(flat)
        floats = sum(map(_is_float, state)), sum(map(_is_float, self._ys))
        d_after, d_ys, d_rings = cut(cotangents, *floats)
        transposed = [
            x.T for each in grouped(matrices, self.wiring.transfers, "arrays")[::-1] for x in each
        ]
        operands = Operands(
            parameters, transposed, d_after, xs + results + d_ys, d_rings, checkpoints
        )
        run = backward.plain if pooled is None else partial(backward.fused, pooled=pooled)
        d_state, stored, d_rings, sums, gradients, _ = run(steps, operands)
        d_xs, factors = cut(stored, sum(active.xs))
        lefts, rights = cut(factors, len(factors) // 2)
        totals, likes = d_xs + sums, _chosen(xs + parameters, active.xs + active.parameters)
        if pooled is not None:
            totals = [
                *map(
                    partial(_summed, rank=len(self.whole.shape)),
                    totals,
                    backward.scalar.summed,
                    likes,
                )
            ]
        d_xs, sums = cut([x.astype(y.dtype) for x, y in zip(totals, likes, strict=True)], len(d_xs))
        d_state = _chosen(d_state, _chosen(active.state, list(map(_is_float, state))))
        gradients = gradients[::-1] + list(
            map(self._outer, lefts, rights, _chosen(matrices, active.matrices))
        )
        return sums + gradients + d_state + d_xs + _chosen(d_rings, active.rings)

    def _outer(self, left: jax.Array, right: jax.Array, like: jax.Array) -> jax.Array:
        if joins_rows(left, right):
            left, right = (lax.collapse(x, 0, -1) for x in (left, right))
        axes, precision = range(left.ndim - 1), "highest" if self.wiring.is_exact else "default"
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
            own = residuals[len(self._results) :][: len(is_active)]
            results, found = jax.jvp(partial(plain, own), _chosen(own, is_active), tangents)
            return _chosen(found, list(map(_is_float, results)))

        saving = self._saving()
        run = with_derivatives_of(partial(saving.plain, steps), partial(saving.fused, steps))
        last, stored, rings, _, _, checkpoints = run(self._parts(flat))
        ys, products = cut(stored, len(self._ys))
        results = last + ys + rings
        if steps <= saving.wiring.period:
            checkpoints = [x[None] for x in self._parts(flat).state]
        backward = partial(self._cotangents, steps, is_active)
        places = self._parts(range(len(self._results), len(self._results) + len(flat)))
        first, learnt = map(sum, self._parts(is_active)[:2])
        sums = range(first, first + learnt) if self.wiring.rings else ()
        fast = Fast(backward, tuple(sums), tuple(places.matrices))
        are_floats, residuals = list(map(_is_float, results)), [*products, *flat, *checkpoints]
        found = linear(forward, backward, _chosen(results, are_floats), residuals, tangents, fast)
        zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in results]
        return results, _merged(zeros, are_floats, found)
