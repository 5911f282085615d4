"""The sparse products that are functions, not operators."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._arrays import as_array, as_flag, to_jax
from jax_ops._sparse.index import Structure
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.multiply import Matrix, Stored, multiply
from jax_ops._sparse.packed import PackedSpikes
from jax_ops._sparse.structure import as_shape, checked


def accumulate(y: ArrayLike, s: ArrayLike | PackedSpikes, W: Matrix) -> jax.Array:
    """`y + s @ W`. The terms are summed first, and then added to `y`.

    On a GPU this can save the kernel that clears the sums. Leading axes broadcast and dtypes
    promote as they do for `+`.

    >>> from jax_ops import CSR
    >>> W = CSR.fromdense([[0.0, 2.0], [3.0, 0.0]])
    >>> accumulate([10.0, 10.0], [True, False], W).tolist()
    [10.0, 12.0]
    """
    if not isinstance(W, Matrix):
        kinds = "CSR or CSC, a K2Tree, a LowRank or a Procedural"
        raise TypeError(f"W must be a jax_ops.{kinds}, got {type(W).__name__}")
    operator = W._operator(on_right=False)
    return multiply(operator, s, name="s", on_right=False, initial=as_array("y", y))


def sampled_outer(W: CSR | CSC, a: ArrayLike, b: ArrayLike) -> CSR | CSC:
    """`a.T @ b` at the entries of `W`, as a matrix like `W`. It skips the zeros of `a`.

    Args:
        a: `[..., rows]`. Leading axes are summed over, and a single vector gives an outer product.
        b: `[..., columns]`, with the same leading axes.

    >>> from jax_ops import CSR
    >>> sampled_outer(CSR.fromdense([[0, 1], [1, 0]]), [2.0, 3.0], [5.0, 7.0]).data.tolist()
    [14.0, 15.0]
    """
    if not isinstance(W, CSR | CSC):
        raise TypeError(f"W must be a jax_ops.CSR or CSC, got {type(W).__name__}")
    left, right = (to_jax(name, as_array(name, x)) for name, x in (("a", a), ("b", b)))
    if (left.shape, right.shape) != tuple((*left.shape[:-1], size) for size in W.shape):
        raise ValueError(
            f"a and b must have shapes [..., {W.shape[0]}] and [..., {W.shape[1]}] with the same "
            f"leading axes, got {left.shape} and {right.shape}"
        )
    dtype = jnp.result_type(left, right, float)
    weights = jnp.zeros(W.nnz, dtype)
    outer = jax.linear_transpose(lambda data: left @ W.with_data(data), weights)
    return W.with_data(*outer(right.astype(dtype)))


def event_csrmv(
    data: ArrayLike,
    indices: ArrayLike,
    indptr: ArrayLike,
    v: ArrayLike | PackedSpikes,
    *,
    shape: tuple[int, int],
    transpose: bool = False,
    float_as_event: bool = False,
) -> jax.Array:
    """`W @ v`, or `W.T @ v`, for the CSR matrix `W` and each vector along the last axis of `v`.

    Concrete structure is checked at every call. Outside `jit`, build a `CSR` once instead.

    Args:
        transpose: Whether to multiply by `W.T`. That direction reads only the active rows.
        float_as_event: Whether each non-zero of `v` counts as 1. The derivative in `v` is then
            straight-through.

    >>> event_csrmv([2.0, 3.0], [1, 0], [0, 1, 2], [0.0, 0.5], shape=(2, 2)).tolist()
    [1.0, 0.0]
    """
    return _from_arrays((data, indices, indptr), "v", v, shape, transpose, float_as_event)


def event_csrmm(
    data: ArrayLike,
    indices: ArrayLike,
    indptr: ArrayLike,
    B: ArrayLike | PackedSpikes,
    *,
    shape: tuple[int, int],
    transpose: bool = False,
    float_as_event: bool = False,
) -> jax.Array:
    """`W @ B`, or `W.T @ B`, for each matrix in the last two axes of `B`. See `event_csrmv`.

    >>> event_csrmm([2.0, 3.0], [1, 0], [0, 1, 2], [[1, 0], [1, 1]], shape=(2, 2)).tolist()
    [[2.0, 2.0], [3.0, 0.0]]
    """
    matrix = B.unpack() if isinstance(B, PackedSpikes) else as_array("B", B)
    if matrix.ndim < 2:
        raise ValueError(f"B must have at least two axes, got shape {matrix.shape}")
    return _from_arrays((data, indices, indptr), "B", matrix, shape, transpose, float_as_event)


def _from_arrays(
    arrays: tuple[Any, Any, Any], name: str, spikes: Any, shape: Any, transpose: Any, as_event: Any
) -> jax.Array:
    shape = as_shape(shape)
    data, indices, indptr = checked(*arrays, shape)
    return multiply(
        Stored(data, Structure(indices, indptr, shape), as_flag("transpose", transpose)),
        spikes,
        name=name,
        on_right=name == "B",
        as_event=as_flag("float_as_event", as_event),
    )
