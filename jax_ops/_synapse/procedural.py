"""A random matrix that is never stored. The primitive takes `spikes, sums, weights, seed`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import (
    MAX_AXIS,
    as_array,
    as_floats,
    as_interval,
    as_key,
    as_size,
    is_traced,
    sum_dtype,
    to_jax,
)
from jax_ops._bridge import call_in_place
from jax_ops._jax import is_undefined_primal
from jax_ops._primitive import Op
from jax_ops._sharding.batch import Batch
from jax_ops._sparse import product
from jax_ops._sparse.dispatch import spare_sums
from jax_ops._sparse.index import Structure
from jax_ops._sparse.matrix import CSR
from jax_ops._sparse.multiply import Matrix
from jax_ops._sparse.packed import kernel_spikes
from jax_ops._sparse.structure import Shape, as_shape, offset_dtype
from jax_ops._synapse import draws


@jax.tree_util.register_pytree_with_keys_class
class Procedural(Matrix):
    """A random matrix whose entries are drawn from `key` again in every product.

    Each row has `outdegree` entries, in independent and uniform columns, so a row may reach itself
    or one column twice. It works with `@` and `accumulate`, and is a pytree of `weights` and a
    seed. A key gives the same matrix on every device.

    Args:
        weights: One weight for all, or `(low, high)` for weights that are uniform between those.

    >>> W = Procedural(jax.random.key(0), (10**6, 10**6), outdegree=1000, weights=0.5)
    >>> float(((jnp.arange(10**6) < 2) @ W).sum())
    1000.0
    """

    __module__ = "jax_ops"
    _weights: Any
    _seed: Any
    # Of the matrix that was drawn, before any transposing.
    _drawn_shape: Shape
    _outdegree: int
    _is_transposed: bool

    def __init__(
        self,
        key: jax.Array,
        shape: tuple[int, int],
        outdegree: int,
        weights: ArrayLike | tuple[ArrayLike, ArrayLike] = 1.0,
    ) -> None:
        self._drawn_shape, self._is_transposed = as_shape(shape), False
        self._outdegree = as_size("outdegree", outdegree, 0, MAX_AXIS if shape[1] else 0)
        self._seed, self._weights = jax.random.bits(as_key(key), (2,), np.uint32), _checked(weights)
        if self._weights.ndim:
            ends = as_interval("weights", weights, self.dtype)
            self._weights = ends if is_traced(self._weights) else self._weights

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        key = jax.tree_util.GetAttrKey
        leaves = [(key("weights"), self._weights), (key("_seed"), self._seed)]
        return leaves, (self._drawn_shape, self._outdegree, self._is_transposed)

    @classmethod
    def tree_unflatten(cls, sizes: Any, leaves: Sequence[Any]) -> Self:
        matrix = object.__new__(cls)
        matrix._drawn_shape, matrix._outdegree, matrix._is_transposed = sizes
        matrix._weights, matrix._seed = leaves
        return matrix

    def _saved(self) -> dict[str, Any]:
        return {name.removeprefix("_"): value for name, value in vars(self).items()}

    def _load(self, state: dict[str, Any]) -> None:
        vars(self).update({f"_{name}": value for name, value in state.items()})

    @property
    def weights(self) -> jax.Array:
        """The shared weight, or `[low, high]`."""
        return self._weights

    @property
    def shape(self) -> tuple[int, int]:
        return self._drawn_shape[::-1] if self._is_transposed else self._drawn_shape

    @property
    def nnz(self) -> int:
        return self._drawn_shape[0] * self._outdegree

    @property
    def dtype(self) -> np.dtype:
        return self._weights.dtype

    @property
    def T(self) -> Self:
        """The transpose, in which each column has `outdegree` entries."""
        sizes = self._drawn_shape, self._outdegree, not self._is_transposed
        return self.tree_unflatten(sizes, (self._weights, self._seed))

    def _with_weights(self, weights: jax.Array) -> Self:
        return self.tree_unflatten(self.tree_flatten_with_keys()[1], (weights, self._seed))

    def tocsr(self) -> CSR:
        """The same matrix, stored."""
        drawn = self._operator(on_right=self._is_transposed)
        weights = drawn.weights.astype(sum_dtype(drawn.dtype))
        data, structure = _stored(weights, drawn.seed, self._drawn_shape, self._outdegree)
        arrays = data.astype(drawn.dtype), structure.indices, structure.indptr
        stored = CSR(arrays, shape=self._drawn_shape)
        return stored.T.tocsr() if self._is_transposed else stored

    def todense(self) -> jax.Array:
        return self.tocsr().todense()

    def _operator(self, on_right: bool) -> "_Drawn":
        seed = as_array("seed", self._seed)
        if (seed.dtype, seed.shape) != (np.uint32, (2,)):
            raise ValueError(f"the seed must stay uint32 of shape (2,), got {jax.typeof(seed)}")
        options = self._drawn_shape, self._outdegree, on_right == self._is_transposed
        return _Drawn(_checked(self._weights), to_jax("seed", seed), *options)

    def __repr__(self) -> str:
        sizes = f"shape={self._drawn_shape}, outdegree={self._outdegree}"
        return f"Procedural({sizes}, weights={self._weights!r}){'.T' * self._is_transposed}"


def _checked(value: Any) -> jax.Array:
    weights = as_floats("weights", value)
    if weights.shape not in ((), (2,)):
        raise ValueError(f"weights must be a scalar or (low, high), got shape {weights.shape}")
    return weights


def _stored(
    weights: jax.Array, seed: jax.Array, shape: Shape, outdegree: int
) -> tuple[jax.Array, Structure]:
    indptr = jnp.arange(shape[0] + 1, dtype=offset_dtype(shape[0] * outdegree)) * outdegree
    data, indices = draws.entries(seed, weights, shape, outdegree)
    return data, Structure(indices, indptr, shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Drawn:
    weights: jax.Array
    seed: jax.Array
    drawn_shape: Shape = field(metadata={"static": True})
    outdegree: int = field(metadata={"static": True})
    scatter: bool = field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return self.drawn_shape if self.scatter else self.drawn_shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def __call__(self, spikes: jax.Array, sums: jax.Array | None, dtype: np.dtype) -> jax.Array:
        sums = jnp.zeros((*spikes.shape[:-1], self.shape[1]), dtype) if sums is None else sums
        params = {"shape": self.drawn_shape, "outdegree": self.outdegree, "scatter": self.scatter}
        return _product(spikes, sums, self.weights.astype(dtype), self.seed, **params)


def _native(
    platform: str,
    spikes: jax.Array,
    sums: jax.Array,
    weights: jax.Array,
    seed: jax.Array,
    *,
    shape: Shape,
    outdegree: int,
    scatter: bool,
) -> jax.Array:
    if 0 in (sums.size, outdegree, *shape):
        return sums
    sources = shape[not scatter]
    is_lone = platform == "cpu" and scatter and math.prod(sums.shape[:-1]) == 1
    scratch = spare_sums(*shape, shape[0] * outdegree) if is_lone else 0, shape[1]
    return call_in_place(
        "procedural_product",
        [weights, kernel_spikes(platform, spikes, sources), seed],
        sums,
        [jax.ShapeDtypeStruct(scratch, sums.dtype)],
        sources=sources,
        outdegree=outdegree,
        scatter=scatter,
    )


def _reference(
    spikes: jax.Array,
    sums: jax.Array,
    *drawn: jax.Array,
    shape: Shape,
    outdegree: int,
    scatter: bool,
) -> jax.Array:
    weights, seed = drawn
    stored = _stored(weights, seed, shape, outdegree)
    return sums + product.reference(*stored, spikes, scatter=scatter, dtype=sums.dtype)


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], _: Any, **params: Any) -> Any:
    (spikes, sums, weights, seed), (d_spikes, d_sums, d_weights, _) = operands, tangents
    for left, right in (d_spikes, weights), (spikes, d_weights):
        if left is not None and right is not None:
            d_sums = jnp.zeros_like(sums) if d_sums is None else d_sums
            d_sums = _product(left, d_sums, right, seed, **params)
    return d_sums


# The product is linear in the one or two weights, so each gets the product at a unit vector.
def _transpose(
    cotangent: jax.Array, spikes: Any, sums: Any, weights: Any, seed: jax.Array, **params: Any
) -> list[jax.Array | None]:
    d_spikes = d_weights = None
    if is_undefined_primal(spikes):
        params["scatter"] = not params["scatter"]
        zeros = jnp.zeros(spikes.aval.shape, cotangent.dtype)
        d_spikes = _product(cotangent, zeros, weights, seed, **params)
    elif is_undefined_primal(weights):
        shape, zeros = weights.aval.shape, jnp.zeros_like(cotangent)
        units = jnp.eye(weights.aval.size, dtype=cotangent.dtype).reshape(-1, *shape)
        slopes = [jnp.sum(cotangent * _product(spikes, zeros, u, seed, **params)) for u in units]
        d_weights = jnp.stack(slopes).reshape(shape)
    return [d_spikes, cotangent if is_undefined_primal(sums) else None, d_weights, None]


_product = Op(
    "procedural_product",
    abstract=lambda spikes, sums, *_, **params: sums,
    native=_native,
    reference=_reference,
    jvp=_jvp,
    transpose=_transpose,
    split=lambda spikes, *_, **params: Batch.of(spikes.ndim - 1, [0, 0]),
)
