"""Row-compressed arrays from edge lists, dense arrays and SciPy matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import as_array, concrete
from jax_ops._jax import bcoo_class
from jax_ops._sparse.structure import (
    Shape,
    as_indices,
    as_shape,
    as_weights,
    check_indptr,
    checked,
    coordinates,
    is_sound,
    offset_dtype,
)

# Data, indices and indptr that `CSR` has yet to check.
Unchecked = tuple[Any, Any, Any]
# Those, and whether entries may have left the order in which they were given.
Converted = tuple[Unchecked, bool]


def from_edges(pre: Any, post: Any, data: Any, shape: Shape) -> Converted:
    pre, post = as_indices("pre", pre, shape[0]), as_indices("post", post, shape[1])
    if pre.shape != post.shape:
        raise ValueError(f"pre and post must be equally long, got {pre.shape} and {post.shape}")
    data = as_weights(data, pre.shape[0])
    offsets = offset_dtype(pre.shape[0])
    order: Any
    indptr: Any
    if (sources := concrete(pre)) is not None:
        order, has_moved = _stable_order(sources), bool((sources[1:] < sources[:-1]).any())
        indptr = np.zeros(shape[0] + 1, offsets)
        np.cumsum(np.bincount(sources, minlength=shape[0]), out=indptr[1:])
    else:
        # An edge from no row sorts before indptr[0] or after indptr[-1], where nothing reads it.
        order, has_moved = jnp.argsort(pre, stable=True), len(pre) > 1
        indptr = jnp.searchsorted(pre[order], jnp.arange(shape[0] + 1)).astype(offsets)
    data = _take(data, order) if data.shape == pre.shape else data
    return (data, _take(post, order), indptr), has_moved


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Sorts int32 keys in linear time: NumPy has a radix sort, but only for 16 bits."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    if keys.max(initial=0) >> 16:
        order = order[np.argsort((keys >> 16).astype(np.uint16)[order], kind="stable")]
    return order


def _take(values: Any, order: Any) -> Any:
    # Concrete values stay concrete under `jit`, so that they can still be checked.
    if isinstance(order, np.ndarray) and (known := concrete(values)) is not None:
        return known[order]
    return jnp.asarray(values)[order]


def from_dense(a: Any) -> tuple[Unchecked, Shape]:
    a = as_array("a", a)
    if a.ndim != 2:
        raise ValueError(f"a must have two axes, got shape {a.shape}")
    if (values := concrete(a)) is None:
        raise TypeError(
            "a must be concrete, since its values decide the number of entries. Build the matrix "
            "outside jit and grad, and use with_data or from_edges inside"
        )
    shape = as_shape(values.shape)
    pre, post = np.nonzero(values)
    return from_edges(pre, post, values[pre, post], shape)[0], shape


def from_scipy(a: Any) -> tuple[Converted, Shape]:
    import scipy.sparse  # Here, since it takes longer to import than this whole package.

    if not scipy.sparse.issparse(a):
        raise TypeError(f"a must be a SciPy sparse array or matrix, got {type(a).__name__}")
    if a.ndim != 2:
        raise ValueError(f"a must have two axes, got shape {a.shape}")
    shape = as_shape(a.shape)
    if a.format == "csr":
        return ((a.data, a.indices, a.indptr), False), shape
    if a.format == "csc":  # SciPy's own conversion crashes on a malformed matrix.
        return transposed(*checked(a.data, a.indices, a.indptr, shape[::-1]), shape[::-1]), shape
    if a.format == "bsr":
        a.check_format(full_check=True)
    edges = a.tocoo()  # Unlike tocsr, this keeps duplicates.
    return from_edges(edges.row, edges.col, edges.data, shape), shape


def edges_of_bcoo(a: Any) -> tuple[Any, Any, Any]:
    """Its padding is dropped if it is concrete, and otherwise stays padding."""
    if not isinstance(a, bcoo_class()) or (a.ndim, a.n_sparse) != (2, 2):
        raise TypeError(f"a must be a BCOO with two axes, both sparse, got {a!r}")
    if (places := concrete(a.indices)) is None:
        rows, columns = a.indices.T
        is_inside = rows < a.shape[0]
        return jnp.where(is_inside, rows, 0), jnp.where(is_inside, columns, a.shape[1]), a.data
    kept = np.flatnonzero((places < a.shape).all(1))
    return places[kept, 0], places[kept, 1], a.data[kept]


def transposed(data: Any, indices: Any, indptr: Any, shape: Shape) -> Converted:
    """The arrays of the transpose of a row-compressed matrix of this shape."""
    rows: Any
    if (offsets := concrete(indptr)) is not None:
        check_indptr(offsets, shape[0], indices.shape[0])
        rows = np.repeat(np.arange(shape[0], dtype=np.int32), np.diff(offsets))
        return from_edges(indices, rows, data, shape[::-1])
    rows, _ = coordinates(indices, indptr, shape)
    (data, rows, starts), has_moved = from_edges(indices, rows, data, shape[::-1])
    return (data, rows, jnp.where(is_sound(indptr, len(indices)), starts, -1)), has_moved
