"""`K2Tree`."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import as_integers, as_size, is_concrete
from jax_ops._io.layout import as_path
from jax_ops._k2 import file
from jax_ops._k2.primitives import Walked, adjacent, traced_edges
from jax_ops._k2.tree import MOST_K, Tree, built, edges_within, with_ranks
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._sparse.multiply import Matrix
from jax_ops._sparse.structure import as_indices, checked

_DERIVED = "superblocks", "ranks", "edges"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class K2Tree(Matrix):
    """A graph in a few bits an edge, from `from_csr` or `load`. A pytree.

    It works with `@` and `accumulate` as a matrix of ones, and can be the graph of a `LowRank`.

    >>> K = K2Tree.from_csr(CSR.fromdense([[0, 7, 7], [0, 0, 7], [0, 0, 0]]))
    >>> K.adjacent(0, [0, 1]).tolist(), K.predecessors(2).tolist()
    ([False, True], [0, 1])
    >>> (jnp.array([True, True, False]) @ K).tolist()
    [0, 1, 2]
    """

    __module__ = "jax_ops"
    _tree: Tree
    _is_transposed: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_csr(cls, W: CSR | CSC, k: int = 4) -> Self:
        """The graph of a concrete matrix's entries, whatever their weights. Duplicates collapse.

        Args:
            k: From 2 to 5: a node has `k * k` children. 2 is the smallest, and the slowest.
        """
        if not isinstance(W, CSR | CSC):
            raise TypeError(f"W must be a jax_ops.CSR or CSC, got {type(W).__name__}")
        if not (is_concrete(W.indices) and is_concrete(W.indptr)):
            raise TypeError("a K2Tree's size depends on its edges; build it outside jit and vmap")
        k, stored = as_size("k", k, 2, MOST_K), W._stored_shape
        _, indices, indptr = map(
            np.asarray, checked(np.zeros((), np.int8), W.indices, W.indptr, stored)
        )
        lines = np.repeat(np.arange(stored[0], dtype=np.int32), np.diff(indptr))
        return cls(jax.device_put(built(*W._oriented((lines, indices)), W.shape, k)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """From a file of `save`. A damaged one raises `ValueError`."""
        return cls(jax.device_put(file.load(as_path(path))))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a square graph. An older file is replaced only once the new one is whole."""
        own = self.from_csr(self.tocsr(), self.k) if self._is_transposed else self
        file.save(own._on_host("save"), as_path(path))

    @property
    def shape(self) -> tuple[int, int]:
        return self._tree.shape[::-1] if self._is_transposed else self._tree.shape

    @property
    def k(self) -> int:
        return self._tree.k

    @property
    def nnz(self) -> int:
        """The number of edges."""
        return self._tree.edges

    @property
    def nbytes(self) -> int:
        """Of all its arrays."""
        return sum(x.nbytes for x in jax.tree.leaves(self._tree))

    @property
    def T(self) -> Self:
        """The transpose, which shares this graph's arrays."""
        return type(self)(self._tree, not self._is_transposed)

    def adjacent(self, i: ArrayLike, j: ArrayLike) -> jax.Array:
        """Whether there is an edge from `i` to `j`, which broadcast. It works under `jit`."""
        pairs = zip("ij", (i, j), self.shape, strict=True)
        ids = [(name, as_integers(name, x), size) for name, x, size in pairs]
        shapes = [x.shape for _, x, _ in ids]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise ValueError(f"i and j must broadcast, got shapes {shapes}") from None
        ends = jnp.broadcast_arrays(
            *(as_indices(k, x.ravel(), n).reshape(x.shape) for k, x, n in ids)
        )
        return _adjacent(self._tree, *(ends[::-1] if self._is_transposed else ends))

    def successors(self, i: int) -> np.ndarray:
        """The targets of one source, in order."""
        return self._neighbours("i", i, self._is_transposed)

    def predecessors(self, j: int) -> np.ndarray:
        """The sources of one target, in order."""
        return self._neighbours("j", j, not self._is_transposed)

    def _neighbours(self, name: str, value: int, is_column: bool) -> np.ndarray:
        line = as_size(name, value, 0, self._tree.shape[is_column] - 1)
        wanted = {"columns" if is_column else "rows": range(line, line + 1)}
        ends = edges_within(self._on_host("a list of neighbours"), **wanted)
        return ends[not is_column].astype(np.int32)

    def tocsr(self) -> CSR:
        """With sorted rows, and one shared weight of 1."""
        is_known = all(map(is_concrete, jax.tree.leaves(self._tree)))
        ends = edges_within(self._tree) if is_known else traced_edges(self._tree)
        pre, post = ends[::-1] if self._is_transposed else ends
        return CSR.from_edges(pre, post, np.int8(1), shape=self.shape)._with_reordering(False)

    def todense(self) -> jax.Array:
        return self.tocsr().todense()

    def _on_host(self, use: str) -> Tree:
        if not all(map(is_concrete, jax.tree.leaves(self._tree))):
            raise TypeError(f"{use} needs a concrete K2Tree; under jit, use adjacent or @")
        return self._tree

    def _operator(self, on_right: bool) -> Walked:
        return Walked(self._tree, scatter=on_right == self._is_transposed)

    def _saved(self) -> dict[str, Any]:
        names = [x.name for x in fields(Tree) if x.name not in _DERIVED]
        return {x: getattr(self._tree, x) for x in names} | {"is_transposed": self._is_transposed}

    def _load(self, saved: dict[str, Any]) -> None:
        is_transposed = saved.pop("is_transposed")
        saved |= {x: np.asarray(saved[x]) for x in ("upper", "leaves")}
        tree = with_ranks(**saved)
        vars(self).update(_tree=jax.device_put(tree), _is_transposed=is_transposed)

    def __repr__(self) -> str:
        return f"K2Tree(shape={self.shape}, nnz={self.nnz}, k={self.k})"


_adjacent = jax.jit(adjacent, inline=True)
