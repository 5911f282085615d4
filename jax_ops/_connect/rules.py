"""The rules of connection. Each settles the lengths of the rows, and then fills them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import MAX_AXIS, as_array, as_flag, as_key, as_size, check_range, is_traced
from jax_ops._connect.blocks import transposed
from jax_ops._connect.rows import fill_rows, keys_of, offsets_of
from jax_ops._connect.weights import drawn_weights
from jax_ops._jax import eagerly
from jax_ops._sparse.matrix import CSR
from jax_ops._sparse.structure import Shape, as_shape, offset_dtype

MAX_ENTRIES = 2**35
MAX_SIDE = math.isqrt(MAX_AXIS)

Weights = ArrayLike | Callable[[jax.Array, tuple[int, ...]], ArrayLike]
# Indices and indptr.
Drawn = tuple[np.ndarray, np.ndarray]


def fixed_probability(
    key: jax.Array,
    shape: tuple[int, int],
    p: float,
    weights: Weights = 1.0,
    *,
    allow_self: bool = True,
) -> CSR:
    """Connects each pair with probability `p`. The key must be concrete, since it decides `nnz`.

    Args:
        allow_self: Whether there may be entries `(i, i)`.

    >>> fixed_probability(jax.random.key(0), (2, 2), 1.0, allow_self=False).todense().tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    places = _Places(as_shape(shape), allow_self)
    if is_traced(p) or (chance := as_array("p", p)).ndim:
        raise TypeError(f"p must be a concrete number, got {p!r}")
    check_range("p", chance, 0, 1, "must be from 0 to 1")
    _check_entries(int(float(chance) * places.total))

    def draw(rng: np.random.Generator) -> Drawn:
        return places.fill(rng, rng.binomial(places.in_rows(), float(chance)))

    return _matrix(key, places.shape, None, draw, weights)


def fixed_outdegree(
    key: jax.Array,
    shape: tuple[int, int],
    outdegree: int,
    weights: Weights = 1.0,
    *,
    allow_self: bool = True,
    allow_repeats: bool = False,
) -> CSR:
    """Connects each row to `outdegree` random columns.

    Args:
        allow_self: Whether there may be entries `(i, i)`.
        allow_repeats: Whether a pair may be connected more than once.

    >>> fixed_outdegree(jax.random.key(0), (2, 9), 3).indptr.tolist()
    [0, 3, 6]
    """
    places = _Places(as_shape(shape), allow_self, allow_repeats)
    degree, rows = places.as_degree("outdegree", outdegree), places.shape[0]

    def draw(rng: np.random.Generator) -> Drawn:
        return places.fill(rng, np.broadcast_to(degree, rows))

    return _matrix(key, places.shape, rows * degree, draw, weights)


def fixed_indegree(
    key: jax.Array,
    shape: tuple[int, int],
    indegree: int,
    weights: Weights = 1.0,
    *,
    allow_self: bool = True,
    allow_repeats: bool = False,
) -> CSR:
    """Connects each column to `indegree` random rows. The options are those of `fixed_outdegree`.

    >>> fixed_indegree(jax.random.key(0), (9, 2), 3).todense().sum(axis=0).tolist()
    [3.0, 3.0]
    """
    shape = as_shape(shape)
    places = _Places(shape[::-1], allow_self, allow_repeats)
    degree = places.as_degree("indegree", indegree)

    def draw(rng: np.random.Generator) -> Drawn:
        sources, _ = places.fill(rng, np.broadcast_to(degree, shape[1]))
        return transposed(sources, degree, places.shape)

    return _matrix(key, shape, shape[1] * degree, draw, weights)


def fixed_total(
    key: jax.Array,
    shape: tuple[int, int],
    total: int,
    weights: Weights = 1.0,
    *,
    allow_self: bool = True,
    allow_repeats: bool = False,
) -> CSR:
    """Connects `total` random pairs. The options are those of `fixed_outdegree`.

    >>> fixed_total(jax.random.key(0), (2, 2), 7, allow_repeats=True).nnz
    7
    """
    places = _Places(as_shape(shape), allow_self, allow_repeats)
    most = MAX_ENTRIES if places.repeats and places.total else min(places.total, MAX_ENTRIES)
    total = as_size("total", total, 0, most)

    def draw(rng: np.random.Generator) -> Drawn:
        return places.fill(rng, _share_among_rows(rng, places, total))

    return _matrix(key, places.shape, total, draw, weights)


def _share_among_rows(rng: np.random.Generator, places: "_Places", total: int) -> np.ndarray:
    """Draws a few too many independently, and removes the excess at random, which is exact."""
    capacity = places.in_rows()
    if total == 0:
        return np.zeros_like(capacity)
    share = (total + 4 * math.sqrt(total) + 4) / places.total
    lengths = np.zeros_like(capacity)
    while (drawn := int(lengths.sum())) < total:
        lengths = (
            rng.poisson(capacity * share)
            if places.repeats
            else rng.binomial(capacity, min(share, 1))
        )
    removed = rng.choice(drawn, drawn - total, replace=False)
    rows = np.searchsorted(np.cumsum(lengths), removed, side="right")
    return lengths - np.bincount(rows, minlength=len(lengths))


def torus(side: int, weights: Weights = 1.0, *, key: jax.Array | None = None) -> CSR:
    """Connects neuron `y * side + x` of a square with joined edges to its four neighbours.

    Args:
        key: Needed only if `weights` is an initializer.

    >>> torus(3).indices[:4].tolist()
    [1, 2, 3, 6]
    """
    if key is None and callable(weights):
        raise TypeError("torus needs a key when weights is an initializer")
    with eagerly():
        key = jax.random.key(0) if key is None else key
    return small_world_torus(key, side, 0, weights)


def small_world_torus(key: jax.Array, side: int, shortcuts: int = 4, weights: Weights = 1.0) -> CSR:
    """A `torus` in which each neuron also reaches `shortcuts` distinct, more distant ones.

    >>> small_world_torus(jax.random.key(0), 5, shortcuts=2).nnz
    150
    """
    side = as_size("side", side, 3, MAX_SIDE)
    neurons = side * side
    shortcuts = as_size("shortcuts", shortcuts, 0, neurons - 5)

    def near(rows: np.ndarray) -> np.ndarray:
        """Each neuron, and then its neighbours."""
        y, x = np.divmod(rows[:, None], side)
        return (y + np.array([0, -1, 1, 0, 0])) % side * side + (
            x + np.array([0, 0, 0, -1, 1])
        ) % side

    def forbidden(rows: np.ndarray) -> np.ndarray:
        return np.sort(keys_of(rows[:, None], near(rows)), axis=None)

    def draw(rng: np.random.Generator) -> Drawn:
        ends = np.arange(neurons + 1, dtype=np.int64)
        far = fill_rows(rng, ends * shortcuts, neurons, forbidden, repeats=False)
        parts = near(ends[:-1])[:, 1:].astype(np.int32), far.reshape(neurons, shortcuts)
        return np.sort(np.hstack(parts)).ravel(), ends * (4 + shortcuts)

    return _matrix(key, (neurons, neurons), neurons * (4 + shortcuts), draw, weights)


class _Places:
    """Where a matrix may have entries."""

    def __init__(self, shape: Shape, allow_self: Any, allow_repeats: Any = False) -> None:
        self.shape, self.repeats = shape, as_flag("allow_repeats", allow_repeats)
        # The first rows, which must leave their own column empty.
        self._diagonal = 0 if as_flag("allow_self", allow_self) else min(shape)
        self.total = shape[0] * shape[1] - self._diagonal

    def in_rows(self) -> np.ndarray:
        return self.shape[1] - (np.arange(self.shape[0]) < self._diagonal)

    def as_degree(self, name: str, value: Any) -> int:
        capacity = self.shape[1] - (self._diagonal > 0)
        return as_size(name, value, 0, MAX_AXIS if self.repeats and capacity else capacity)

    def fill(self, rng: np.random.Generator, lengths: np.ndarray) -> Drawn:
        def forbidden(rows: np.ndarray) -> np.ndarray:
            rows = rows[rows < self._diagonal]
            return keys_of(rows, rows)

        indptr = offsets_of(lengths)
        return fill_rows(rng, indptr, self.shape[1], forbidden, self.repeats), indptr


def _check_entries(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise ValueError(f"a matrix may be built with at most {MAX_ENTRIES} entries, got {entries}")
    offset_dtype(entries)


@jax.jit
def _seed_and_key(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    for_structure, for_weights = jax.random.split(key)
    return jax.random.bits(for_structure, (4,), np.uint32), for_weights


def _from_seed(draw: Callable[[np.random.Generator], Drawn], seed: Any) -> Drawn:
    indices, indptr = draw(np.random.default_rng(np.asarray(seed)))
    return indices, indptr.astype(offset_dtype(len(indices)))


def _matrix(
    key: Any,
    shape: Shape,
    entries: int | None,
    draw: Callable[[np.random.Generator], Drawn],
    weights: Any,
) -> CSR:
    """`entries` is None where the key decides their number."""
    _check_entries(entries or 0)
    if not callable(weights) and (given := as_array("weights", weights).shape) not in ((), (1,)):
        raise ValueError(f"weights must be a scalar or an initializer, got shape {given}")
    with eagerly():
        seed, for_weights = _seed_and_key(as_key(key))
    if not is_traced(seed):
        indices, indptr = _from_seed(draw, seed)
    elif entries is None:
        raise TypeError("key must be concrete, since it decides the number of entries")
    else:
        sizes = (
            jax.ShapeDtypeStruct((entries,), np.int32),
            jax.ShapeDtypeStruct((shape[0] + 1,), offset_dtype(entries)),
        )
        on_host = partial(_from_seed, draw)
        indices, indptr = jax.pure_callback(on_host, sizes, seed, vmap_method="sequential")
    data = (
        drawn_weights(weights, for_weights, len(indices), shape) if callable(weights) else weights
    )
    return CSR((data, indices, indptr), shape=shape)
