"""Each library's ways to multiply spikes by a SciPy matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

import jax_ops as jo
from benchmarks.harness import OURS

MOST_DENSE_ELEMENTS = {"cpu": 100_000_000, "gpu": 1_100_000_000}
# With a million, it was not ready after five minutes.
MOST_TCSR_ROWS = 500_000


@dataclass(frozen=True)
class Route:
    library: str
    name: str
    # From a SciPy matrix in compressed rows to this library's.
    convert: Callable[[Any], Any]
    # `(y, s, converted)` to `y` plus the product.
    add: Callable[[jax.Array, jax.Array, Any], jax.Array]
    needs_x64: bool = False

    def with_weights(self, W: Any, weights: jax.Array, s: jax.Array) -> jax.Array:
        """The product alone, as a function of the weights."""
        W = weights if self.library == "dense" else W.with_data(weights)
        return self.add(jnp.float32(0), s, W)

    def in_context(self, run: Callable[[], Any]) -> Callable[[], Any]:
        def with_x64() -> Any:
            with jax.enable_x64(True):
                return run()

        return with_x64 if self.needs_x64 else run


def _arrays(matrix: Any, *, share: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    data = matrix.data[:1] if share and np.ptp(matrix.data) == 0 else matrix.data
    indices, indptr = (jnp.asarray(x, np.int32) for x in (matrix.indices, matrix.indptr))
    return jnp.asarray(data, np.float32), indices, indptr


def _ours(matrix: Any) -> jo.CSR:
    return jo.CSR(_arrays(matrix, share=True), shape=matrix.shape)


def _prepared(matrix: Any) -> jo.CSR:
    return _ours(matrix).prepare()


def _unsorted(matrix: Any) -> jo.CSR:
    return _shuffled(matrix).prepare()


def _shuffled(matrix: Any) -> jo.CSR:
    """With each row in a random order."""
    data, indices, indptr = _arrays(matrix, share=True)
    rows = jnp.repeat(jnp.arange(matrix.shape[0]), jnp.diff(indptr), total_repeat_length=matrix.nnz)
    order = jnp.lexsort((jax.random.bits(jax.random.key(0), rows.shape), rows))
    shuffled = data[order] if len(data) > 1 else data, indices[order], indptr
    return jo.CSR(shuffled, shape=matrix.shape)


def _deterministic(matrix: Any) -> jo.CSR:
    return _ours(matrix).prepare(deterministic=True)


def _brainevent(matrix: Any) -> Any:
    import brainevent

    return brainevent.CSR(_arrays(matrix, share=True), shape=matrix.shape)


def _tiled(matrix: Any) -> Any:
    import brainevent

    with jax.enable_x64(True):
        return brainevent.TCSR.from_sorted_csr(_brainevent(matrix))


def _mirrored(matrix: Any) -> Any:
    """With its column-major copy built ahead of time."""
    with jax.enable_x64(True):
        return _tiled(matrix).materialize_tcsc_mirror()


def _events(s: jax.Array) -> Any:
    import brainevent

    return brainevent.BinaryArray(s)


def _jax_sparse(matrix: Any) -> Any:
    """This class, unlike BCSR by default, goes to cuSPARSE on a GPU."""
    return sparse.CSR(_arrays(matrix, share=False), shape=matrix.shape)


def _jax_sparse_product(W: Any, s: jax.Array, transpose: bool) -> jax.Array:
    product = sparse.csr_matvec if s.ndim == 1 else sparse.csr_matmat
    return product(W, s.T.astype(np.float32), transpose=transpose).T


def _dense(matrix: Any) -> jax.Array:
    edges = matrix.tocoo()
    return jnp.zeros(matrix.shape).at[edges.row, edges.col].add(edges.data.astype(np.float32))


def _routes(ours: Callable, peer: Callable, cusparse: Callable, dense: Callable) -> list[Route]:
    return [
        Route(OURS, "plain", _ours, ours),
        Route(OURS, "plain, unsorted", _shuffled, ours),
        Route(OURS, "prepared", _prepared, ours),
        Route(OURS, "unsorted", _unsorted, ours),
        Route(OURS, "deterministic", _deterministic, ours),
        Route("brainevent", "CSR", _brainevent, peer),
        Route("brainevent", "TCSR", _tiled, peer, needs_x64=True),
        Route("jax.sparse", "CSR", _jax_sparse, cusparse),
        Route("dense", "matmul", _dense, dense),
    ]


_SCATTER = _routes(
    lambda y, s, W: y + s @ W,
    lambda y, s, W: y + _events(s) @ W,
    lambda y, s, W: y + _jax_sparse_product(W, s, True),
    lambda y, s, W: y + s.astype(np.float32) @ W,
)
_GATHER = _routes(
    lambda y, s, W: y + (W @ s.T).T,
    lambda y, s, W: y + (W @ _events(s.T)).T,
    lambda y, s, W: y + _jax_sparse_product(W, s, False),
    lambda y, s, W: y + s.astype(np.float32) @ W.T,
)


def transposed_by_hand(route: Route) -> Route:
    """A route for `W @ s`, as one for `s @ W`."""
    return replace(route, name="by hand", convert=lambda matrix: route.convert(matrix.T.tocsr()))


# cuSPARSE prefers this direction.
_BY_HAND = [transposed_by_hand(route) for route in _GATHER if route.library == "jax.sparse"]


def _usable(routes: list[Route], shape: tuple[int, int]) -> list[Route]:
    missing = {
        "brainevent": not find_spec("brainevent"),
        "dense": shape[0] * shape[1] > MOST_DENSE_ELEMENTS[jax.default_backend()],
    }
    routes = [route for route in routes if route.name != "TCSR" or shape[0] <= MOST_TCSR_ROWS]
    return [route for route in routes if not missing.get(route.library)]


def training_routes(shape: tuple[int, int]) -> list[Route]:
    """For `s @ W` and its gradients. The weight gradient of jax.sparse is a dense product."""
    routes = [r for r in _SCATTER if r.library != "jax.sparse" and "unsorted" not in r.name]
    return _usable(routes, shape)


def scatter_routes(shape: tuple[int, int]) -> list[Route]:
    """For `y + s @ W`."""
    return _usable([Route(OURS, "accumulate", _ours, jo.accumulate), *_SCATTER, *_BY_HAND], shape)


def gather_routes(shape: tuple[int, int]) -> list[Route]:
    """For `y + W @ s`, along the last axis of `s`."""
    routes = [replace(r, convert=_mirrored) if r.convert is _tiled else r for r in _GATHER]
    return _usable(routes, shape)
