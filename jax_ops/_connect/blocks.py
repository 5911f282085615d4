"""Joins matrices that lie side by side, and transposes a large one in such parts."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._arrays import is_concrete
from jax_ops._connect.rows import in_threads, offsets_of
from jax_ops._jax import eagerly
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.structure import as_shape, checked, offset_dtype

_PART_ENTRIES = 1 << 20


def blocks(grid: Sequence[Sequence[CSR | CSC | None]]) -> CSR:
    """One matrix from rows of blocks, as `numpy.block` would join them. None is an empty block.

    The structures must be concrete. Weights may be traced, and are promoted to one dtype.

    >>> A, B = CSR.fromdense([[1.0, 2.0]]), CSR.fromdense([[3.0]])
    >>> blocks([[A, None], [A, B]]).todense().tolist()
    [[1.0, 2.0, 0.0], [1.0, 2.0, 3.0]]
    """
    placed = _placed(grid)
    heights, widths = _sizes(placed, 0, len(grid)), _sizes(placed, 1, len(grid[0]))
    shape = as_shape((sum(heights), sum(widths)))
    tops, lefts = offsets_of(np.array(heights)), offsets_of(np.array(widths))
    entries = offsets_of(np.array([W.nnz for W in placed.values()]))
    order = np.empty(entries[-1], offset_dtype(entries[-1]))
    indices = np.empty(entries[-1], np.int32)

    parts = [(tops[i], np.asarray(W.indptr)) for (i, _), W in placed.items()]
    indptr, shifts = _interleaved(parts, shape[0])
    for k, ((_, j), W) in enumerate(placed.items()):
        places = _places(parts[k][1], shifts[k])
        indices[places] = np.asarray(W.indices) + int(lefts[j])
        order[places] = np.arange(entries[k], entries[k + 1])
    joined = CSR((_joined_weights(list(placed.values()), order), indices, indptr), shape=shape)
    return joined._with_reordering(any(W._is_reordered for W in placed.values()))


def _placed(grid: Any) -> dict[tuple[int, int], CSR]:
    if not (isinstance(grid, list | tuple) and all(isinstance(r, list | tuple) for r in grid)):
        raise TypeError("grid must be a list of rows, each a list of matrices")
    if len(lengths := {len(row) for row in grid}) != 1 or lengths == {0}:
        raise ValueError(f"grid must have rows of one length, got {[len(row) for row in grid]}")
    placed = {}
    for i, row in enumerate(grid):
        for j, W in enumerate(row):
            if W is None:
                continue
            if not isinstance(W, CSR | CSC):
                raise TypeError(
                    f"grid[{i}][{j}] must be a CSR, CSC or None, got {type(W).__name__}"
                )
            if not (is_concrete(W.indices) and is_concrete(W.indptr)):
                raise TypeError(f"grid[{i}][{j}] must have concrete structure; join it outside jit")
            with eagerly():
                stored = W.tocsr() if isinstance(W, CSC) else W
                checked(0, stored.indices, stored.indptr, stored.shape)  # Not so, if built in jit.
            placed[i, j] = stored
    return placed


def _sizes(placed: dict[tuple[int, int], CSR], axis: int, count: int) -> list[int]:
    """The height of each row of blocks, or the width of each column."""
    found: list[set[int]] = [set() for _ in range(count)]
    for place, W in placed.items():
        found[place[axis]].add(W.shape[axis])
    for i, sizes in enumerate(found):
        if len(sizes) != 1:
            line, size = ("column", "width") if axis else ("row", "height")
            raise ValueError(
                f"{line} {i} of grid must have blocks of one {size}, got {sorted(sizes)}"
            )
    return [sizes.pop() for sizes in found]


def _joined_weights(matrices: list[CSR], order: np.ndarray) -> jax.Array:
    first = matrices[0].data
    if all(W.data.size == 1 and W.dtype == first.dtype and is_concrete(W.data) for W in matrices):
        values = {np.asarray(W.data).tobytes() for W in matrices}
        if len(values) == 1 and first.shape != (matrices[0].nnz,):
            return first
    return jnp.concatenate([jnp.broadcast_to(W.data, W.nnz) for W in matrices])[order]


def _interleaved(
    parts: Sequence[tuple[int, np.ndarray]], rows: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """From each part's first row and indptr: the joint indptr, and how far each row moves."""
    lengths, ahead = np.zeros(rows, np.int64), []
    for top, indptr in parts:
        own = lengths[top : top + len(indptr) - 1]
        ahead.append(own - indptr[:-1])
        own += np.diff(indptr)
    joint = offsets_of(lengths)
    for (top, _), shifts in zip(parts, ahead, strict=True):
        shifts += joint[top : top + len(shifts)]
    return joint.astype(offset_dtype(joint[-1])), ahead


def _places(indptr: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return np.repeat(shifts, np.diff(indptr)) + np.arange(indptr[-1])


def transposed(indices: np.ndarray, degree: int, shape: tuple[int, int]) -> tuple[Any, Any]:
    """Indices and indptr of the transpose of a matrix with `degree` entries in each row."""
    import scipy.sparse

    rows, columns = shape
    # Each part costs memory for every column.
    count = max(min(len(indices) // max(_PART_ENTRIES, 4 * columns), 4 * (os.cpu_count() or 1)), 1)

    def by_column(part: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        first, end = part
        own = indices[first * degree : end * degree]
        indptr = np.arange(end - first + 1, dtype=offset_dtype(len(own))) * degree
        arrays = np.zeros(len(own), np.int8), own, indptr
        transposed = scipy.sparse.csr_array(arrays, shape=(end - first, columns)).tocsc()
        return transposed.indices + first, transposed.indptr

    parts = in_threads(by_column, pairwise(rows * i // count for i in range(count + 1)))
    indptr, shifts = _interleaved([(0, indptr) for _, indptr in parts], columns)
    result = np.empty_like(indices)
    in_threads(lambda part, by: result.put(_places(part[1], by), part[0]), parts, shifts)
    return result, indptr
