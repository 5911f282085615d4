"""A sparse graph whose weights come from two factors.

The primitive's operands are `spikes, sums, near, far` and the leaves of the structure. `near` holds
the factors of the sources, and `far` those of the targets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import as_floats, sum_dtype
from jax_ops._bridge import call_in_place
from jax_ops._k2.graph import K2Tree
from jax_ops._k2.primitives import Walked
from jax_ops._primitive import Op
from jax_ops._rules import total
from jax_ops._sharding.batch import Batch
from jax_ops._sparse.dispatch import spare_sums
from jax_ops._sparse.index import Structure
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.multiply import Matrix, Operator, Stored
from jax_ops._sparse.packed import kernel_spikes, unpacked
from jax_ops._sparse.structure import Shape, coordinates
from jax_ops._surrogate import tied

MAX_RANK = 2**16


@jax.tree_util.register_pytree_with_keys_class
class LowRank(Matrix):
    """A matrix with the entries of `graph`, where entry `(i, j)` has the weight `U[i] @ V[j]`.

    It works with `@` and `accumulate`, and is a pytree of `graph`, `U` and `V`. The graph gives
    only the structure.

    Args:
        U: `[rows, rank]`.
        V: `[columns, rank]`.

    >>> W = LowRank(CSR.fromdense([[1, 1], [0, 1]]), [[2.0], [3.0]], [[1.0], [10.0]])
    >>> (jnp.array([True, True]) @ W).tolist()
    [2.0, 50.0]
    """

    __module__ = "jax_ops"
    _graph: Any
    _U: Any
    _V: Any

    def __init__(self, graph: CSR | CSC | K2Tree, U: ArrayLike, V: ArrayLike) -> None:
        if not isinstance(graph, CSR | CSC | K2Tree):
            raise TypeError(
                f"graph must be a jax_ops.CSR, CSC or K2Tree, got {type(graph).__name__}"
            )
        # An integer, which no optimizer will take for a parameter.
        self._graph = graph if isinstance(graph, K2Tree) else graph.with_data(np.int8(1))
        self._U, self._V = _checked(U, V, graph.shape)

    def tree_flatten_with_keys(self) -> tuple[list[Any], None]:
        return [(jax.tree_util.GetAttrKey(k), v) for k, v in self._saved().items()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        matrix = object.__new__(cls)
        matrix._graph, matrix._U, matrix._V = children
        return matrix

    def _saved(self) -> dict[str, Any]:
        return {"graph": self._graph, "U": self._U, "V": self._V}

    def _load(self, state: dict[str, Any]) -> None:
        self._graph, self._U, self._V = state["graph"], state["U"], state["V"]

    @property
    def graph(self) -> CSR | CSC | K2Tree:
        """The entries, with one shared weight of 1."""
        return self._graph

    @property
    def U(self) -> jax.Array:
        return self._U

    @property
    def V(self) -> jax.Array:
        return self._V

    @property
    def shape(self) -> tuple[int, int]:
        return self._graph.shape

    @property
    def nnz(self) -> int:
        return self._graph.nnz

    @property
    def dtype(self) -> np.dtype:
        return jnp.promote_types(self._U.dtype, self._V.dtype)

    @property
    def T(self) -> Self:
        """The transpose, which shares this matrix's arrays."""
        return self.tree_unflatten(None, (self._graph.T, self._V, self._U))

    def tocsr(self) -> CSR:
        """The same matrix with a stored weight for each entry."""
        graph = self._graph if isinstance(self._graph, CSR) else self._graph.tocsr()
        U, V = _checked(self._U, self._V, self.shape)
        places = coordinates(graph.indices, graph.indptr, graph.shape)
        return graph.with_data(_weights(U, V, *places))

    def todense(self) -> jax.Array:
        return self.tocsr().todense()

    def _operator(self, on_right: bool) -> Operator:
        stored, (U, V) = self._graph._operator(on_right), _checked(self._U, self._V, self.shape)
        near, far = (V, U) if on_right else (U, V)
        if isinstance(stored, Walked):
            return _OnTree(near, far, stored)
        return _Factored(near, far, stored.structure, stored.scatter)

    def __repr__(self) -> str:
        return f"LowRank({self._graph!r}, U={self._U!r}, V={self._V!r})"


def _checked(U: Any, V: Any, shape: Shape) -> tuple[jax.Array, jax.Array]:
    U, V = as_floats("U", U), as_floats("V", V)
    if U.ndim != 2 or len(U) != shape[0]:
        raise ValueError(f"U must have shape ({shape[0]}, rank), got {U.shape}")
    if V.shape != (expected := (shape[1], U.shape[1])):
        raise ValueError(f"V must have shape {expected}, got {V.shape}")
    if U.shape[1] > MAX_RANK:
        raise ValueError(f"the rank may be at most {MAX_RANK}, got {U.shape[1]}")
    return U, V


@jax.jit
def _weights(U: jax.Array, V: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    dtype = jnp.promote_types(U.dtype, V.dtype)
    if 0 in (U.size, V.size):
        return jnp.zeros(rows.shape, dtype)
    left = U.astype(sum_dtype(dtype)).at[rows].get(mode="fill", fill_value=0)
    return (left * V.at[columns].get(mode="fill", fill_value=0)).sum(axis=1).astype(dtype)


@dataclass(frozen=True)
class _Factors:
    near: jax.Array
    far: jax.Array

    @property
    def shape(self) -> Shape:
        return len(self.near), len(self.far)

    @property
    def dtype(self) -> np.dtype:
        return jnp.promote_types(self.near.dtype, self.far.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _OnTree(_Factors):
    graph: Walked

    def __call__(self, spikes: jax.Array, sums: jax.Array | None, dtype: np.dtype) -> jax.Array:
        given = spikes, self.near.astype(dtype), self.far.astype(dtype), self.graph
        slopes = jax.checkpoint(_by_rank)(*given)
        product = tied(_by_rank(*given, skips_zeros=True), slopes)
        return product if sums is None else sums + product


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Factored(_Factors):
    structure: Structure
    scatter: bool = field(metadata={"static": True})

    def __call__(self, spikes: jax.Array, sums: jax.Array | None, dtype: np.dtype) -> jax.Array:
        sums = jnp.zeros((*spikes.shape[:-1], len(self.far)), dtype) if sums is None else sums
        leaves, tree = jax.tree.flatten(self.structure)
        factors = self.near.astype(dtype), self.far.astype(dtype)
        return _product(spikes, sums, *factors, *leaves, tree=tree, scatter=self.scatter)


def _native(
    platform: str,
    spikes: jax.Array,
    sums: jax.Array,
    near: jax.Array,
    far: jax.Array,
    *leaves: jax.Array,
    tree: Any,
    scatter: bool,
) -> jax.Array:
    structure = tree.unflatten(leaves)
    entries, index = len(structure.indices), structure.index
    if 0 in (sums.size, near.size, entries):
        return sums
    if not (scatter or index.has_view) or (index.deterministic and platform == "cuda"):
        return _reference(spikes, sums, near, far, *leaves, tree=tree, scatter=scatter)
    rows = structure.indices, structure.indptr
    by_source = rows if scatter else (index.view_indices, index.view_indptr)
    inputs = [near, far, kernel_spikes(platform, spikes, len(near)), *by_source]
    is_lone = platform == "cpu" and math.prod(sums.shape[:-1]) == 1
    scratch = spare_sums(len(near), len(far), entries) if is_lone else 0, len(far)
    return call_in_place(
        "low_rank_scatter", inputs, sums, [jax.ShapeDtypeStruct(scratch, sums.dtype)]
    )


# With A the graph, s @ W is the sum over r of far[:, r] * ((s * near[:, r]) @ A).
def _by_rank(
    spikes: jax.Array,
    near: jax.Array,
    far: jax.Array,
    graph: Operator,
    skips_zeros: bool = False,
) -> jax.Array:
    def times(values: jax.Array, factors: jax.Array) -> jax.Array:
        terms = values * jnp.broadcast_to(factors.T, (*values.shape[:-2], *factors.T.shape))
        return jnp.where(values != 0, terms, 0) if skips_zeros else terms

    sent = times(unpacked(spikes, len(near)).astype(near.dtype)[..., None, :], near)
    return times(graph(sent, None, near.dtype), far).sum(axis=-2)


def _reference(
    spikes: jax.Array,
    sums: jax.Array,
    near: jax.Array,
    far: jax.Array,
    *leaves: jax.Array,
    tree: Any,
    scatter: bool,
) -> jax.Array:
    graph = Stored(jnp.ones((), near.dtype), tree.unflatten(leaves), scatter)
    return sums + _by_rank(spikes, near, far, graph, skips_zeros=True)


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], _: Any, tree: Any, scatter: bool
) -> jax.Array | None:
    (spikes, _, near, far, *leaves), (d_spikes, d_sums, d_near, d_far) = operands, tangents[:4]

    def term(*sides: Any, is_dense: bool = False) -> jax.Array | None:
        if any(side is None for side in sides):
            return None
        # Otherwise each step of a scan would keep an array that is `rank` times its result.
        graph = Stored(jnp.ones((), near.dtype), tree.unflatten(leaves), scatter, is_dense)
        return jax.checkpoint(_by_rank)(*sides, graph)

    through_spikes = term(d_spikes, near, far, is_dense=True)
    return total([d_sums, through_spikes, term(spikes, d_near, far), term(spikes, near, d_far)])


_product = Op(
    "low_rank_product",
    abstract=lambda spikes, sums, *_, **params: sums,
    native=_native,
    reference=_reference,
    jvp=_jvp,
    split=lambda spikes, *_, **params: Batch.of(spikes.ndim - 1, [0, 0]),
)
