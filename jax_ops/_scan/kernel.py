"""Compiles a step of scalars, and runs all steps of all elements in one kernel."""

import json
import os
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
from jax_ops._scan.transfers import grouped

# 0 is the fastest back end. Tests force others. On CPU, 1 fuses nothing, 2 is AVX and 3 AVX-512.
# On a GPU, 1 keeps rings out of shared memory.
_TIER = 0


def in_kernel(
    platform: str,
    step: Step,
    wiring: Wiring,
    operands: Operands,
    shape: tuple[int, int],
    unused: frozenset[int] = frozenset(),
    width: int = 1,
    members: int = 1,
) -> Results:
    """`looped` over `shape`, the steps and the elements, which are the last axis of each array.

    A parameter may also be a scalar. Transfers take the elements as samples of that `width`, and
    each of the `members` that share those gets its own gradients. The results at the `unused`
    places are not written, and may be zeros.
    """
    parameters, matrices, state, xs, rings, checkpoints = operands
    wiring = wiring._replace(period=min(wiring.period, shape[0]))
    compiler, (steps, elements) = Compiler(platform, "the step"), shape
    after, ys, terms = compiler.call(
        step,
        [Fixed(x, is_row=x.ndim > 0) for x in parameters],
        [compiler.state(x.dtype) for x in state],
        [compiler.input(x.dtype) for x in (*xs, *checkpoints)]
        + [compiler.input(operands.real) for _ in wiring.result_widths],
    )
    updates = after + list(map(compiler.accumulator, terms))
    ys, fed = cut(ys, len(ys) - wiring.replayed - wiring.operands)
    learnt = wiring.weights(matrices, "learn")
    counts = *map(len, (state, ys, rings, terms, learnt)), len(state) * wiring.saves
    places = Results(*cut(range(sum(counts)), *counts[:-1]))
    kept = [k for k, place in enumerate(places.state + places.sums) if place not in unused]
    # An input and a product that are added have one cotangent, which is written once.
    outputs = list(dict.fromkeys(y for y, k in zip(ys, places.ys, strict=True) if k not in unused))
    saves, segments = not unused.issuperset(places.checkpoints), -(-steps // wiring.period)
    program = compiler.finish(updates, outputs + fed)

    def shaped(values: list[Any], *rows: int) -> list[Any]:
        return [jax.ShapeDtypeStruct((*rows, elements), stored_as(x.dtype)) for x in values]

    def stored(*arrays: jax.Array) -> list[jax.Array]:
        return [x.astype(stored_as(x.dtype)) for x in arrays]

    samples = elements // width
    scratch = [_scratch(platform, wiring, samples, width)] if matrices else []
    pooled = _pooled(platform, samples, members, sum(x.size for x in learnt))
    matrices = _padded(wiring, matrices) if platform == "cuda" else matrices
    gradients = [
        jax.ShapeDtypeStruct((-(-samples // pooled), x.size), x.dtype)
        for x in wiring.weights(matrices, "learn")
    ]
    nested = {name: [x._asdict() for x in getattr(wiring, name)] for name in ("transfers", "rings")}
    described = (
        program.described,
        wiring._asdict() | nested | {"varying": len(xs), "kept": kept, "saves": saves},
    )
    # An empty state is zeros.
    first = stored(*state, *(jnp.zeros(0, x.dtype) for x in updates[len(state) :]))
    inputs = [*program.scalars, *stored(*xs, *checkpoints), *program.rows, *first, *matrices]
    last = [updates[k] for k in kept]
    results = call(
        "scan_coupled" if matrices else "scan_elementwise",
        [jnp.zeros(2, np.uint32), *inputs, *rings],
        shaped(last)
        + shaped(outputs, steps)
        + shaped(after * saves, segments)
        + [*rings, *gradients, *scratch],
        program=json.dumps(described, separators=(",", ":")),
        steps=steps,
        elements=elements,
        width=width,
        pooled=pooled,
        tier=_TIER,
    )
    ends, written, saved, rings, pools, _ = cut(
        results, *map(len, (kept, outputs, after * saves, rings, learnt))
    )

    def typed(found: Iterable[jax.Array | None], values: list[Any], *rows: int) -> Arrays:
        pairs = zip_longest(found, values)
        return [
            jnp.zeros((*rows, elements), y.dtype) if x is None else x.astype(y.dtype)
            for x, y in pairs
        ]

    ends = typed(map(dict(zip(kept, ends, strict=True)).get, range(len(updates))), updates)
    written = typed(map(dict(zip(outputs, written, strict=True)).get, ys), ys, steps)
    saved = typed(saved, after * wiring.saves, segments)
    sums = [
        x.reshape(members, -1, x.shape[1]).sum(1)[:, : y.size]
        for x, y in zip(pools, learnt, strict=True)
    ]
    return Results(ends[: len(state)], written, rings, ends[len(state) :], sums, saved)


def _padded(wiring: Wiring, matrices: Arrays) -> Arrays:
    """A GPU reads several entries at once. Some padding makes sure of a new, aligned buffer."""
    depth, padded = layout("sparse_scan", "DEPTH"), list[jax.Array]()
    for arrays in grouped(matrices, wiring.transfers, "arrays"):
        arrays[1:3] = (jnp.pad(x, (0, depth - len(x) % depth)) for x in arrays[1:3])
        padded += arrays
    return padded


def _pooled(platform: str, samples: int, members: int, entries: int) -> int:
    """The samples that add to one array of gradients. On CPU, a task takes whole pools."""
    if not entries:
        return 1
    if members > 1 or platform != "cpu":
        return samples // members
    is_large = entries >= layout("sparse_scan", "CPU_ROWS_FROM")
    least = layout("sparse_scan", "CPU_LANES") if is_large else 1
    return max(-(-samples // (os.cpu_count() or 1)), least)


def _scratch(platform: str, wiring: Wiring, samples: int, width: int) -> jax.ShapeDtypeStruct:
    if wiring.rings:
        # The barriers, and the rings in 64 bits for whole teams.
        most = partial(layout, "sparse_scan")
        team = min(1 << (samples - 1).bit_length(), most("MOST_SAMPLES"))
        spare = most("BUNDLED_SLOTS") - 1
        room = sum((x.slots + spare * x.has_taps) * x.targets + 1 for x in wiring.rings)
        places = -(-samples // team) * team * room
        words = most("MOST_TEAMS") * most("BARRIER_WORDS") + 2 * places
    else:
        # Two buffers for the operand of each product, in whole tiles, and a flag.
        most = partial(layout, "dense_scan")
        tiles = (samples + most("MOST_SAMPLES")) * (width + most("MOST_COLUMNS"))
        words = 2 * len(wiring.transfers) * tiles + 1
    return jax.ShapeDtypeStruct((words * (platform == "cuda"),), np.uint32)
