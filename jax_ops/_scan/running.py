"""Runs the parts of a step, over a chunk of the steps at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._jax import Literal, literal_value, part_of, with_weak_type
from jax_ops._scan import hoisting, mapping, packing
from jax_ops._scan.chunks import LEAST_CHUNK, even_chunk, in_chunks
from jax_ops._scan.loop import Arrays, Operands
from jax_ops._scan.splitting import DELAYED, LOOP, MAPPED, Part, Split

# Splitting holds values for many steps that a plain scan holds for one. They may always take this
# much, or so many times what the scan's own inputs and outputs take.
_FREE_BYTES, _TIMES_THE_JOB = 1 << 24, 8
# Otherwise a long scan is cut into so many chunks, and any into as many as keep them this small.
_LONG_FROM, _CHUNKS, _MOST_BYTES = 1025, 40, 1 << 31


def _bytes(variables: Sequence[Any]) -> int:
    return sum(x.aval.size * x.aval.dtype.itemsize for x in variables)


def automatic_chunk(split: Split, steps: int, mapped: Sequence[Any]) -> int:
    """`mapped` are the variables of the scan's inputs and outputs."""
    held = [x for part in split.parts for x in part.outputs]
    held += [
        x
        for part in split.parts
        if part.how == MAPPED
        for each in part.equations
        for x in each.outvars
    ]
    held += [x for part in split.parts if part.fused for x in part.fused.results]
    if (each := _bytes(list(set(held)))) <= _TIMES_THE_JOB * _bytes(mapped):
        return steps
    cached = _FREE_BYTES // each
    # A CPU computes a chunk again in less time than it takes to map memory for all of them.
    is_cached = jax.default_backend() == "cpu" and cached >= 2 * LEAST_CHUNK
    wanted = cached if is_cached else steps // _CHUNKS if steps >= _LONG_FROM else steps
    if (most := min(max(wanted, cached), _MOST_BYTES // each)) >= steps:
        return steps
    return even_chunk(steps, most)


def run(split: Split, operands: Arrays, steps: int, chunk: int, unroll: Any) -> Arrays:
    """From a scan's operands to its results. A gradient computes each of several chunks again."""
    jaxpr, carried = split.closed.jaxpr, len(split.carries)
    known = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*split.closed.consts, *operands], strict=True)
    )
    given = [x for x in known if x in split.fixed]
    made = [x for each in split.invariant for x in each.outvars]
    fixed = {x: known[x] for x in given}
    fixed.update(
        zip(made, part_of(split.closed, split.invariant, given, made)(*fixed.values()), strict=True)
    )
    changing = [each.outvars[0] for each in split.carries if each.outvars[0] not in fixed]
    inputs = [x for x in known if x not in fixed and x not in changing]

    def advance(length: int, state: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        states, stacks = dict(zip(changing, state, strict=True)), dict(zip(inputs, xs, strict=True))
        for part in split.parts:
            own = [each.outvars[0] for each in part.carries]
            # Another part's carry is read in all steps.
            values = fixed | stacks | {x: states[x] for x in own}

            def read(x: Any, values: Any = values) -> jax.Array:
                return literal_value(x) if isinstance(x, Literal) else values[x]

            if part.fused:
                last, outputs = part.fused(read, length)
                states.update(last)
            else:
                given = (
                    list(map(read, each))
                    for each in (part.parameters, [], own, part.inputs, [], [])
                )
                after, outputs = _run_part(split.closed, part, Operands(*given), length, unroll)
                states.update(zip(own, after, strict=True))
            stacks.update(zip(part.outputs, outputs, strict=True))

        def stack(x: Any) -> jax.Array:
            if not isinstance(x, Literal) and x in stacks:
                return stacks[x]
            return lax.broadcast(literal_value(x) if isinstance(x, Literal) else fixed[x], [length])

        after = [with_weak_type(states[x], x.aval.weak_type) for x in changing]
        return after, list(map(stack, jaxpr.outvars[carried:]))

    state, xs = [known[x] for x in changing], [known[x] for x in inputs]
    state, ys = (
        advance(steps, state, xs) if chunk >= steps else in_chunks(advance, state, xs, steps, chunk)
    )
    last = fixed | dict(zip(changing, state, strict=True))
    return [last[each.outvars[0]] for each in split.carries] + ys


def _run_part(
    closed: Any, part: Part, operands: Operands, steps: int, unroll: Any
) -> tuple[Arrays, Arrays]:
    parameters, _, state, xs, *_ = operands
    if part.how == LOOP:
        return hoisting.loop(closed, part, operands, steps, unroll)
    if part.how == DELAYED:
        (later,) = jax.vmap(lambda x: part.step(parameters, state, x)[0], axis_size=steps)(xs)
        return [later[-1]], [jnp.concatenate([state[0][None], later[:-1]])][: len(part.outputs)]

    def mapped(parameters: Arrays, xs: Arrays) -> Arrays:
        if not mapping.joins_rows(*xs, *parameters):
            return jax.vmap(partial(part.step, parameters, []), axis_size=steps)(xs)[1]
        fixed = dict(zip(part.parameters, parameters, strict=True))
        stacks = dict(zip(part.inputs, xs, strict=True))
        stacks = mapping.mapped(closed, part.equations, fixed, stacks, steps)
        return [stacks[x] for x in part.outputs]

    if part.is_layer and xs[0].size * xs[0].dtype.itemsize >= packing.LEAST_BYTES:
        layer = packing.keeping_bits(lambda weights, spikes: mapped([weights], [spikes])[0])
        return [], [layer(*parameters, *xs)]
    return [], mapped(parameters, xs)
