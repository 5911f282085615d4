"""Compiles a step of scalars, and runs all steps of all elements in one kernel."""

import json
from collections.abc import Iterable
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._bridge import call
from jax_ops._native import layout
from jax_ops._program.compiler import Compiler
from jax_ops._program.trace import Fixed, stored_as
from jax_ops._scan.loop import Arrays, Operands, Results, Step, Wiring, cut

# On CPU, 0 is the fastest back end. Tests force others: 1 fuses nothing, 2 is AVX and 3 AVX-512.
_TIER = 0


def in_kernel(
    platform: str,
    step: Step,
    wiring: Wiring,
    operands: Operands,
    shape: tuple[int, int],
    unused: frozenset[int] = frozenset(),
) -> Results:
    """`looped` over `shape`, the steps and the elements, which are the last axis of each array.

    A parameter may also be a scalar. Products take the elements as vectors that follow each other.
    The results at the `unused` places are not written, and may be zeros.
    """
    parameters, matrices, state, xs, checkpoints = operands
    compiler, (steps, elements) = Compiler(platform, "the step"), shape
    after, ys, terms = compiler.call(
        step,
        [Fixed(x, is_row=x.ndim > 0) for x in parameters],
        [compiler.state(x.dtype) for x in state],
        [compiler.input(x.dtype) for x in (*xs, *checkpoints, *matrices)],
    )
    updates = after + list(map(compiler.accumulator, terms))
    ys, fed = cut(ys, len(ys) - wiring.replayed - wiring.products)
    places = cut(
        range(len(updates + ys) + len(state) * wiring.saves), len(state), len(ys), len(terms)
    )
    kept = [k for k, place in enumerate(places[0] + places[2]) if place not in unused]
    # An input and a product that are added have one cotangent, which is written once.
    outputs = list(dict.fromkeys(y for y, k in zip(ys, places[1], strict=True) if k not in unused))
    saves, segments = not unused.issuperset(places[3]), -(-steps // wiring.period)
    program = compiler.finish(updates, outputs + fed)

    def shaped(values: list[Any], *rows: int) -> list[Any]:
        return [jax.ShapeDtypeStruct((*rows, elements), stored_as(x.dtype)) for x in values]

    def stored(*arrays: jax.Array) -> list[jax.Array]:
        return [x.astype(stored_as(x.dtype)) for x in arrays]

    width = len(matrices[0]) if matrices else 1
    scratch = [_exchange(platform, elements // width, width, len(matrices))] if matrices else []
    described = (
        program.described,
        wiring._asdict() | {"varying": len(xs), "kept": kept, "saves": saves},
    )
    first = stored(*state, *(jnp.zeros(elements, x.dtype) for x in updates[len(state) :]))
    inputs = [*program.scalars, *stored(*xs, *checkpoints), *program.rows, *first, *matrices]
    last = [updates[k] for k in kept]
    results = call(
        "scan_dense" if matrices else "scan_elementwise",
        [jnp.zeros(2, np.uint32), *inputs],
        shaped(last) + shaped(outputs, steps) + shaped(after * saves, segments) + scratch,
        program=json.dumps(described, separators=(",", ":")),
        steps=steps,
        elements=elements,
        width=width,
        is_exact=wiring.is_exact,
        tier=_TIER,
    )
    ends, written, saved, _ = cut(results, len(kept), len(outputs), len(after * saves))

    def typed(found: Iterable[jax.Array | None], values: list[Any], *rows: int) -> Arrays:
        pairs = zip_longest(found, values)
        return [
            jnp.zeros((*rows, elements), y.dtype) if x is None else x.astype(y.dtype)
            for x, y in pairs
        ]

    ends = typed(map(dict(zip(kept, ends, strict=True)).get, range(len(updates))), updates)
    written = typed(map(dict(zip(outputs, written, strict=True)).get, ys), ys, steps)
    saved = typed(saved, after * wiring.saves, segments)
    return Results(ends[: len(state)], written, ends[len(state) :], saved)


def _exchange(platform: str, samples: int, width: int, products: int) -> jax.ShapeDtypeStruct:
    """Two buffers for the operand of each product, in whole tiles."""
    most = partial(layout, "dense_scan")
    words = 2 * products * (samples + most("MOST_SAMPLES")) * (width + most("MOST_COLUMNS"))
    return jax.ShapeDtypeStruct((words * (platform == "cuda"),), np.uint32)
