"""`CSR`, and `CSC` for its transpose."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import as_flag, is_float, is_traced, sum_dtype
from jax_ops._sharding.explicit import explicit_sharding
from jax_ops._sparse import convert
from jax_ops._sparse.index import Index, Structure
from jax_ops._sparse.multiply import Matrix, Stored
from jax_ops._sparse.prepare import prepare
from jax_ops._sparse.structure import (
    Arrays,
    Shape,
    as_shape,
    as_weights,
    checked,
    conformed,
    coordinates,
    weights_to_jax,
)

_LEAVES = ("data", "indices", "indptr")


class _Compressed(Matrix):
    """A sparse matrix, compressed along its rows or its columns."""

    _by_row: ClassVar[bool]
    _arrays: Arrays
    _shape: Shape
    # None until it is prepared.
    _index: Index | None = None

    def __init__(
        self, arrays: tuple[ArrayLike, ArrayLike, ArrayLike], *, shape: tuple[int, int]
    ) -> None:
        if not isinstance(arrays, tuple | list) or len(arrays) != 3:
            got = (
                f"{len(arrays)} items"
                if isinstance(arrays, tuple | list)
                else type(arrays).__name__
            )
            raise TypeError(f"arrays must be (data, indices, indptr), got {got}")
        self._shape = as_shape(shape)
        self._arrays = checked(*arrays, self._stored_shape)

    def __init_subclass__(cls) -> None:
        keys = [jax.tree_util.GetAttrKey(name) for name in (*_LEAVES, "_index")]
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda W: (tuple(zip(keys, W._children, strict=False)), W._shape),
            lambda shape, children: cls._unchecked(shape, *children),
            lambda W: (W._children, W._shape),
        )

    @property
    def _children(self) -> tuple[Any, ...]:
        return self._arrays if self._index is None else (*self._arrays, self._index)

    @classmethod
    def _unchecked(cls, shape: Shape, *children: Any) -> Self:
        data, indices, indptr, *index = children
        matrix = object.__new__(cls)
        matrix._arrays, matrix._shape = (data, indices, indptr), shape
        matrix._index = index[0] if index else None
        return matrix

    # Saved matrices must load in every later release, so the state is named like the public API.
    def __getstate__(self) -> dict[str, Any]:
        state = {**dict(zip(_LEAVES, self._arrays, strict=True)), "shape": self._shape}
        return state if self._index is None else {**state, "index": self._index.to_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._arrays = state["data"], state["indices"], state["indptr"]
        self._shape = state["shape"]
        self._index = Index(**state["index"]) if "index" in state else None

    @property
    def data(self) -> jax.Array:
        """One weight for each entry, or one for all."""
        return self._arrays[0]

    @property
    def indices(self) -> jax.Array:
        """Each entry's column in a `CSR`, or its row in a `CSC`."""
        return self._arrays[1]

    @property
    def indptr(self) -> jax.Array:
        """Where each row of a `CSR`, or each column of a `CSC`, starts, and where the last ends."""
        return self._arrays[2]

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def nnz(self) -> int:
        """The number of stored entries, duplicates and zeros included."""
        return self.indices.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def _stored_shape(self) -> Shape:
        """The shape of the row-compressed matrix that has these arrays."""
        return self._shape if self._by_row else self._shape[::-1]

    def with_data(self, data: ArrayLike) -> Self:
        """The same structure with other weights: in the order of `self.data`, or one for all."""
        weights = weights_to_jax(as_weights(data, self.nnz))
        return self._unchecked(self._shape, weights, *self._children[1:])

    def prepare(self, deterministic: bool = False, *, only: str | None = None) -> Self:
        """The same matrix, with indexes that make its products fastest. `with_data` keeps them.

        **It reorders entries**: each row of a `CSR` is sorted by column, and each column of a `CSC`
        by row, unless it already is. So take weights from the result's `data`, not from the
        original's. Duplicates keep their order.

        Args:
            deterministic: Whether results and gradients on a GPU must repeat bit for bit.
            only: "s @ W" or "W @ s", to build just what that product and its gradients need. The
                other still works. A deterministic matrix needs both.

        >>> W = CSR(([2.0, 3.0], [1, 0], [0, 2]), shape=(1, 2)).prepare()
        >>> W.data.tolist(), (jnp.array([True]) @ W).tolist()
        ([3.0, 2.0], [3.0, 2.0])
        """
        along, across = ("s @ W", "W @ s") if self._by_row else ("W @ s", "s @ W")
        if not (only is None or (isinstance(only, str) and only in (along, across))):
            raise ValueError(f"only must be 's @ W', 'W @ s' or None, got {only!r}")
        arrays, index = prepare(
            conformed(*self._arrays, self._stored_shape),
            self._stored_shape,
            tiles=only != across,
            view=only != along,
            deterministic=as_flag("deterministic", deterministic),
        )
        return self._unchecked(self._shape, *arrays, index)

    def todense(self) -> jax.Array:
        """The dense matrix. Duplicates add up as in products, so int8 weights give int32."""
        data, indices, indptr = conformed(*self._arrays, self._stored_shape)
        summed_in = sum_dtype(data.dtype)
        dense = jnp.zeros(self._stored_shape, summed_in)
        if dense.size:
            places = coordinates(indices, indptr, self._stored_shape)
            dense = dense.at[places].add(
                data.astype(summed_in), mode="drop", out_sharding=explicit_sharding(dense)
            )
        dense = dense.astype(data.dtype) if is_float(data) else dense
        return dense if self._by_row else dense.T

    def to_scipy_sparse(self) -> Any:
        """A copy as a SciPy sparse array. SciPy has no 16-bit floats, so those become float32."""
        import scipy.sparse

        if any(map(is_traced, self._arrays)):
            raise TypeError("to_scipy_sparse needs a concrete matrix; call it outside jit and grad")
        # Checked again, since a matrix built under `jit` was not, and SciPy would crash on it.
        data, indices, indptr = map(np.array, checked(*self._arrays, self._stored_shape))
        data = np.broadcast_to(data, self.nnz).astype(
            "float32" if data.itemsize == 2 else data.dtype
        )
        kind = scipy.sparse.csr_array if self._by_row else scipy.sparse.csc_array
        return kind((data, indices, indptr), shape=self._shape)

    def _projection(self, on_right: bool) -> Stored:
        data, indices, indptr = conformed(*self._arrays, self._stored_shape)
        index = self._index.conformed(len(indices), self._stored_shape) if self._index else Index()
        structure = Structure(indices, indptr, self._stored_shape, index)
        return Stored(data, structure, scatter=on_right != self._by_row)

    def __repr__(self) -> str:
        name = type(self).__name__
        if not (
            hasattr(self.data, "dtype") and hasattr(self.indices, "shape") and self.indices.shape
        ):
            return f"{name}({self._arrays!r}, shape={self._shape})"  # A pytree of other things.
        state = ""
        if isinstance(self._index, Index):
            state = ", prepared" + self._index.deterministic * ", deterministic"
        return f"{name}(shape={self._shape}, nnz={self.nnz}, dtype={self.dtype}{state})"


class CSR(_Compressed):
    """A sparse matrix in compressed rows, and a pytree of `data`, `indices` and `indptr`.

    `s @ W` and `W @ s` follow NumPy's shape rules. A spike that is a bool counts as 0 or 1, an
    integer as a count and a float as a graded value; zeros are skipped. `s @ W` reads only the
    rows that spiked, so store sources as rows.

    Args:
        arrays: `(data, indices, indptr)`, as in SciPy. `data` may also be one shared weight.
            Columns need not be sorted, and duplicates add up.

    >>> W = CSR(([2.0, 3.0, 4.0], [1, 2, 0], [0, 2, 3]), shape=(2, 3))
    >>> (jnp.array([True, False]) @ W).tolist()
    [0.0, 2.0, 3.0]
    """

    __module__ = "jax_ops"  # Pickles name the class by its public path.
    _by_row = True

    @classmethod
    def from_edges(
        cls, pre: ArrayLike, post: ArrayLike, data: ArrayLike, *, shape: tuple[int, int]
    ) -> Self:
        """One entry for each edge from row `pre[e]` to column `post[e]`.

        Entries are ordered by row, and within a row as they were given.
        """
        return cls(convert.from_edges(pre, post, data, as_shape(shape)), shape=shape)

    @classmethod
    def fromdense(cls, a: ArrayLike) -> Self:
        """The non-zeros of a concrete matrix."""
        arrays, shape = convert.from_dense(a)
        return cls(arrays, shape=shape)

    @classmethod
    def from_scipy_sparse(cls, a: Any) -> Self:
        """A copy of a SciPy sparse array or matrix of any format, duplicates included."""
        arrays, shape = convert.from_scipy(a)
        return cls(arrays, shape=shape)

    @property
    def T(self) -> "CSC":
        """The transpose, which shares this matrix's arrays."""
        return CSC._unchecked(self._shape[::-1], *self._children)


class CSC(_Compressed):
    """A sparse matrix in compressed columns: the transpose of a `CSR` with the same arrays.

    Here it is `W @ s` that reads only the entries of the sources that spiked.
    """

    __module__ = "jax_ops"
    _by_row = False

    @property
    def T(self) -> CSR:
        """The transpose, which shares this matrix's arrays."""
        return CSR._unchecked(self._shape[::-1], *self._children)

    def tocsr(self) -> CSR:
        """The same matrix in compressed rows. This sorts the entries."""
        arrays = conformed(*self._arrays, self._stored_shape)
        return CSR(convert.transposed(*arrays, self._stored_shape), shape=self._shape)
