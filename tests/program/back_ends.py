"""Runs functions of scalars on each back end that this machine has."""

from functools import partial

import jax
import pytest

from jax_ops._scan import kernel
from jax_ops._scan.loop import Operands, Wiring

PLATFORM = "cpu" if jax.default_backend() == "cpu" else "cuda"
# A processor without those vectors runs the interpreter.
TIERS = {"interpreter": 1, "AVX": 2, "AVX-512": 3} if PLATFORM == "cpu" else {"CUDA": 0}


def on_each_back_end(step, parameters, state, xs):
    """By name, the last state, the outputs and the sums."""

    flat, trees = zip(*map(jax.tree.flatten, (parameters, state, xs)), strict=True)
    found = []

    def of_lists(*lists):
        found[:] = step(*map(jax.tree.unflatten, trees, lists))
        return tuple(map(jax.tree.leaves, found))

    def run(parameters, state, xs):
        results, operands = {}, Operands(parameters, [], state, xs, [], [])
        for name, tier in TIERS.items():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(kernel, "_TIER", tier)
                lists = kernel.in_kernel(PLATFORM, of_lists, Wiring(), operands, xs[0].shape)
            results[name] = tuple(
                map(
                    jax.tree.unflatten,
                    map(jax.tree.structure, found),
                    (lists.state, lists.ys, lists.sums),
                )
            )
        return results

    return jax.jit(run)(*flat)


def mapped(function, *arrays):
    """What each back end gives for a function of one element, and what JAX gives."""
    step = lambda _, state, x: (state, function(*x), ())
    results = on_each_back_end(step, (), (), [x[None] for x in arrays])
    first = partial(jax.tree.map, lambda y: y[0])
    got = {name: first(jax.device_get(ys)) for name, (_, ys, _) in results.items()}
    return got, jax.device_get(jax.jit(jax.vmap(function))(*arrays))
