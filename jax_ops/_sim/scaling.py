"""Measures of a matrix's weights, taken on the host in float64, and scaling by them."""

from typing import Any

import numpy as np

from jax_ops._arrays import is_concrete
from jax_ops._sparse.matrix import CSR
from jax_ops._synapse.low_rank import LowRank

_DENSE_UP_TO = 512
_TOLERANCE = 3e-4
_MOST_PRODUCTS = 2**15


def stored(W: CSR | LowRank) -> CSR:
    return W.tocsr() if isinstance(W, LowRank) else W


def _on_host(W: CSR | LowRank) -> Any:
    import scipy.sparse

    W = stored(W)
    if not all(map(is_concrete, (W.data, W.indices, W.indptr))):
        raise TypeError("weights are measured on the host, so scale them outside of jit and vmap")
    data = np.broadcast_to(np.asarray(W.data, np.float64), W.nnz)
    return scipy.sparse.csr_array((data, W.indices, W.indptr), W.shape, copy=True)


def rms(W: CSR | LowRank) -> float:
    """Over the entries."""
    return float(np.linalg.norm(_on_host(W).data) / np.sqrt(max(W.nnz, 1)))


def spectral_radius(W: CSR | LowRank) -> float:
    from scipy.sparse.csgraph import connected_components

    matrix = _on_host(W)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    # Entries that lie on no cycle change no eigenvalue, but make all of them hard to compute.
    _, parts = connected_components(matrix, connection="strong")
    matrix.data[np.repeat(parts, np.diff(matrix.indptr)) != parts[matrix.indices]] = 0
    if W.shape[0] <= _DENSE_UP_TO:
        return float(np.abs(np.linalg.eigvals(matrix.toarray())).max())
    return _growth(matrix)


def _growth(matrix: Any) -> float:
    """How fast powers grow. ARPACK often misses the largest of a random matrix's crowded values."""
    vector = np.random.default_rng(0).normal(size=matrix.shape[0])
    products, estimates = 32, [np.inf, np.inf]
    while (products := 2 * products) <= _MOST_PRODUCTS:
        logarithm = 0.0
        for _ in range(products):
            vector = matrix @ vector
            if (length := np.linalg.norm(vector)) == 0:
                return 0.0
            vector /= length
            logarithm += np.log(length) / products
        if all(abs(logarithm - earlier) <= _TOLERANCE for earlier in estimates[-2:]):
            return float(np.exp(logarithm))
        estimates.append(logarithm)
    raise ValueError("the spectral radius of W could not be found to 0.1%; scale by RMS instead")


def scaled(W: CSR | LowRank, factor: float) -> CSR | LowRank:
    if isinstance(W, LowRank):
        return LowRank(W.graph, W.U * factor**0.5, W.V * factor**0.5)
    return W.with_data(W.data * factor)
