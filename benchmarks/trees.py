"""A k2-tree beside a `CSR` of the same graph. A route's name has its bits an edge."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks import matrices
from benchmarks.harness import OURS, Case, Contender, Trial, check_close
from benchmarks.matrices import FLY_SPEC, Spec
from benchmarks.products import random_spikes

STEPS, ACTIVE, PAIRS = 20, 0.01, 100_000


@jax.jit
def _products(graph: Any, spikes: jax.Array) -> jax.Array:
    zeros = jax.numpy.zeros(graph.shape[1], np.int32)
    return lax.scan(lambda y, s: (y + s @ graph, None), zeros, spikes)[0]


@jax.jit
def _queries(graph: jo.K2Tree, pairs: jax.Array) -> jax.Array:
    return lax.map(lambda ends: graph.adjacent(*ends), pairs)


def _trial(spec: Spec, has_products: bool, _: int) -> Trial:
    matrix, rng = (
        matrices.build(spec).scipy.astype(bool).astype(np.float32),
        np.random.default_rng(0),
    )
    matrix.sum_duplicates()
    matrix.data[:] = 1
    W = jo.CSR.from_scipy_sparse(matrix).with_data(1.0)
    graphs: dict[str, Any] = {f"k = {k}": jo.K2Tree.from_csr(W, k) for k in (2, 4)}
    run: Callable[..., Any]
    if has_products:
        graphs["CSR"], run, given = (
            W.with_data(np.int8(1)),
            _products,
            random_spikes(spec, ACTIVE, STEPS, None),
        )
        expected = np.asarray(given).sum(0) @ matrix
    else:
        # Half of them are edges, which are the slowest to find.
        pairs = rng.integers(spec.size, size=(STEPS, 2, PAIRS), dtype=np.int32)
        chosen = rng.integers(W.nnz, size=(STEPS, PAIRS // 2))
        pairs[..., ::2] = np.stack([np.asarray(ends)[chosen] for ends in (W.rows, W.indices)], 1)
        run, given = _queries, jax.device_put(pairs)
        expected = np.stack([matrix[i, j] for i, j in pairs])

    def contender(name: str, graph: Any) -> Contender:
        bits = 8 * sum(x.nbytes for x in jax.tree.leaves(graph)) / W.nnz
        return Contender(OURS, f"{name}, {bits:.1f} bits", lambda: partial(run, graph, given))

    check = partial(check_close, expected=expected, tolerance=1e-9)
    return Trial(STEPS, list(map(contender, graphs, graphs.values())), check)


CASES = [
    Case(f"k2-tree: {work}, {spec}", ("cpu", "gpu"), partial(_trial, spec, work == "s @ K"))
    for spec in (FLY_SPEC, Spec(100_000, 100))
    for work in ("s @ K", f"{PAIRS:,} pairs")
    if spec.exists
]
