"""`CSR`, and `CSC` for its transpose."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import (
    AnyArray,
    as_flag,
    is_concrete,
    is_float,
    is_integer,
    is_traced,
    sum_dtype,
)
from jax_ops._jax import eagerly, is_argument
from jax_ops._require import require
from jax_ops._sharding.explicit import explicit_sharding
from jax_ops._sparse import convert
from jax_ops._sparse.algebra import Algebra
from jax_ops._sparse.gradient import explained
from jax_ops._sparse.index import Index, Structure
from jax_ops._sparse.lineage import has_new_partners
from jax_ops._sparse.multiply import Stored
from jax_ops._sparse.prepare import column_view, prepare, row_order
from jax_ops._sparse.rewiring import moved, replaced
from jax_ops._sparse.structure import (
    UNSOUND,
    Shape,
    as_shape,
    as_weights,
    checked,
    coordinates,
    if_sound,
    is_sound,
    weights_to_jax,
)

_LEAVES = ("data", "indices", "indptr")


def structure_message(name: str) -> str:
    return f"{name} must have the same entries as W, in the same order; build both the same way"


class _Compressed(Algebra):
    """A sparse matrix, compressed along its rows or its columns."""

    # None until it is prepared.
    _index: Index | None = None
    # Whether entries left the order of the table that they came from.
    _is_reordered: bool = False
    # Tells `prepare` what it cannot see in traced rows.
    _is_sorted: bool = False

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
        self._find_edits()

    def __init_subclass__(cls) -> None:
        keys = [jax.tree_util.GetAttrKey(name) for name in (*_LEAVES, "_index")]
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda W: (tuple(zip(keys, W._children, strict=False)), W._static),
            cls._from_leaves,
            lambda W: (W._children, W._static),
        )

    @property
    def _children(self) -> tuple[Any, ...]:
        return self._arrays if self._index is None else (*self._arrays, self._index)

    @property
    def _static(self) -> tuple[Any, ...]:
        return (*self._shape, "reordered") if self._is_reordered else self._shape

    @classmethod
    def _from_leaves(cls, static: tuple[Any, ...], children: Any) -> Self:
        matrix = cls._unchecked(static[:2], *map(explained, children))._with_reordering(
            len(static) > 2
        )
        return (matrix._rebuilt() if matrix._find_edits() else matrix)._guarded()

    def _guarded(self) -> Self:
        """Integer results have no NaN, and a GPU must not wait for a check at every product. So
        the structure is checked wherever it gets integer weights, and trusted as an argument."""
        data, indices, indptr = self._arrays
        if is_argument(data) and is_argument(indptr):
            return self
        if not all(isinstance(x, AnyArray) and is_integer(x) for x in self._arrays):
            return self
        if indices.ndim and indptr.shape[-1:] == (self._stored_shape[0] + 1,):
            offsets = np.asarray(indptr) if is_concrete(indptr) else indptr
            self._arrays = (
                require(is_sound(offsets.T, self.nnz).all(), UNSOUND, data),
                indices,
                indptr,
            )
        return self

    def _find_edits(self) -> bool:
        """Whether the structure has parts that were not checked or built together."""
        index = self._index if isinstance(self._index, Index) else Index()
        derived = [x for x in (index.short_indices, index.view_positions) if x is not None]
        _, indices, indptr = self._arrays
        for array in indices, indptr, *derived:
            if not ((isinstance(array, AnyArray) or is_traced(array)) and is_integer(array)):
                return False
        stale = [has_new_partners(array, indices, indptr) for array in derived]
        return has_new_partners(indices, indptr) or any(stale)

    def _rebuilt(self) -> Self:
        """Checked and prepared again. Arrays of other shapes, as for `vmap`, lose their index."""
        data, indices, indptr = self._arrays
        plain = self._unchecked(self._shape, *self._arrays)._with_reordering(self._is_reordered)
        if indices.ndim != 1 or indptr.shape != (self._stored_shape[0] + 1,):
            return plain
        weight = 0 if hasattr(data, "dtype") and is_integer(data) else 0.0
        plain._arrays = data, *checked(weight, indices, indptr, self._stored_shape)[1:]
        if not isinstance(index := self._index, Index):
            return plain
        options = index.options() | {"is_sorted": self._is_sorted}
        return plain._indexed(prepare(plain.indices, plain.indptr, self._stored_shape, **options))

    def _with_reordering(self, is_reordered: bool) -> Self:
        self._is_reordered = is_reordered
        return self

    def _indexed(self, index: Index) -> Self:
        matrix = self._unchecked(self._shape, *self._arrays, index)._with_reordering(
            self._is_reordered
        )
        matrix._find_edits()
        return matrix

    def _with_view(self) -> Self:
        """With a column-major view, however sparse it is."""
        if (index := self._index or Index()).has_view:
            return self
        _, indices, indptr = self._conformed()
        return self._indexed(replace(index, **column_view(indices, indptr, self._stored_shape)))

    def _shares_structure(self, name: str, other: "_Compressed") -> Any:
        """True or a traced bool, unless it raises. The caller knows `other` as `name`."""
        message = structure_message(name)
        if (type(other), other.shape, other.nnz) != (type(self), self.shape, self.nnz):
            raise ValueError(f"{message}; got {other!r} for {self!r}")
        is_same: Any = True
        for own, given in zip(self._arrays[1:], other._arrays[1:], strict=True):
            if own is given:
                continue
            if not (is_concrete(own) and is_concrete(given)):
                is_same &= jnp.array_equal(own, given.astype(own.dtype))
            elif not np.array_equal(own, given):
                raise ValueError(message)
        return is_same

    def _check_bare(self, name: str, values: AnyArray) -> None:
        """Refuses values for each entry that may be in either of two orders."""
        if self._is_reordered and values.size > 1:
            raise ValueError(
                f"{name} is a bare array, but W's entries are not in the order of the edges that "
                f"it was built from. Pass a matrix: CSR.from_edges(pre, post, {name}, "
                f"shape=W.shape) if {name} is in the order of those edges, or W.with_data({name}) "
                "if it is in the order of W.data"
            )

    @classmethod
    def _unchecked(cls, shape: Shape, *children: Any) -> Self:
        data, indices, indptr, *index = children
        matrix = object.__new__(cls)
        matrix._arrays, matrix._shape = (data, indices, indptr), shape
        matrix._index = index[0] if index else None
        return matrix

    def _saved(self) -> dict[str, Any]:
        state = {**dict(zip(_LEAVES, self._arrays, strict=True)), "shape": self._shape}
        state |= {"is_reordered": True} if self._is_reordered else {}
        if (index := self._index) is None:
            return state
        if not self._has_structure():
            return state | {"index": index.to_dict()}
        return state | {"prepared": index.options()}

    def _load(self, state: dict[str, Any]) -> None:
        self._arrays = state["data"], state["indices"], state["indptr"]
        self._shape = state["shape"]
        self._index = Index(**state["index"]) if "index" in state else None
        self._is_reordered = state.get("is_reordered", False)
        if options := state.get("prepared"):
            self._index = prepare(*self._arrays[1:], self._stored_shape, **options, is_sorted=False)
            self._index = self._with_view()._index if options["view"] else self._index
        self._find_edits()

    def _has_structure(self) -> bool:
        """A gradient, a stack of matrices or a tree of other things has none to prepare again."""
        _, indices, indptr = self._arrays
        are_integers = all(isinstance(x, jax.Array) and is_integer(x) for x in (indices, indptr))
        return are_integers and indices.ndim == 1 and indptr.shape == (self._stored_shape[0] + 1,)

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

    def with_data(self, data: "ArrayLike | Self") -> Self:
        """The same structure with other weights.

        Args:
            data: In the order of `self.data`, or one for all, or a matrix of the same structure.
        """
        if isinstance(data, _Compressed):
            data = require(
                self._shares_structure("data", data), structure_message("data"), data.data
            )
        weights = weights_to_jax(as_weights(data, self.nnz))
        matrix = self._unchecked(self._shape, weights, *self._children[1:])
        is_trusted = is_argument(self.indptr) and is_argument(self.data) and is_integer(self.data)
        return (matrix if is_trusted else matrix._guarded())._with_reordering(self._is_reordered)

    def sorted_indices(self) -> Self:
        """The same matrix with each row of a `CSR` sorted by column, or each column of a `CSC` by
        row. Duplicates keep their order. It prepares to the fastest form.

        >>> CSR(([2.0, 3.0], [1, 0], [0, 2]), shape=(1, 2)).sorted_indices().data.tolist()
        [3.0, 2.0]
        """
        data, indices, indptr = self._conformed()
        if (order := row_order(indices, indptr, self._stored_shape) if self.nnz else None) is None:
            return self
        if data.shape == indices.shape:
            data = data.at[order].get(unique_indices=True)
        with eagerly() if is_concrete(order) else nullcontext():
            indices = indices[order]
        matrix = self._unchecked(self._shape, data, indices, indptr, *self._children[3:])
        matrix._is_reordered, matrix._is_sorted = self._is_reordered, True
        return matrix._rebuilt() if matrix._find_edits() else matrix

    def prepare(self, deterministic: bool = False, *, only: str | None = None) -> Self:
        """The same matrix, with indexes that make its products fastest. `with_data` keeps them.

        Entries keep their order.

        Args:
            deterministic: Whether results and gradients on a GPU must repeat bit for bit.
            only: "s @ W" or "W @ s", to build just what that product and its gradients need. The
                other still works. A deterministic matrix needs both.

        >>> W = CSR(([2.0, 3.0], [1, 0], [0, 2]), shape=(1, 2)).prepare()
        >>> W.data.tolist(), (jnp.array([True]) @ W).tolist()
        ([2.0, 3.0], [3.0, 2.0])
        """
        along, across = ("s @ W", "W @ s") if self._by_row else ("W @ s", "s @ W")
        if not (only is None or (isinstance(only, str) and only in (along, across))):
            raise ValueError(f"only must be 's @ W', 'W @ s' or None, got {only!r}")
        arrays = self._conformed()
        options = only != across, only != along, as_flag("deterministic", deterministic)
        plain = self._unchecked(self._shape, *arrays)._with_reordering(self._is_reordered)
        return plain._indexed(prepare(*arrays[1:], self._stored_shape, *options, self._is_sorted))

    def rewire(
        self, where: ArrayLike, pre: ArrayLike, post: ArrayLike
    ) -> tuple[Self, Callable[[Any], Any]]:
        """Replaces entries by new edges of weight 0, and sorts all. It works under `jit`.

        Returns the matrix, prepared if this one is, and `move`. That takes any pytree of values for
        each entry, such as an optimiser's state, to the new order, with zeros for new edges.

        Args:
            where: Positions in `data`, or a mask.
            pre: For each element of `where`, the row of its new edge. `post` has the columns.

        >>> W, move = CSR.fromdense([[0.0, 2.0], [3.0, 0.0]]).rewire([0], [1], [1])
        >>> W.rows.tolist(), W.data.tolist(), move(jnp.array([5, 7])).tolist()
        ([1, 1], [3.0, 0.0], [7, 0])
        """
        places, is_new = replaced(self._places(), where, pre, post, self._shape)
        numbers = np.arange(self.nnz, dtype=np.int32)
        arrays, _ = convert.from_edges(*self._oriented(places), numbers, self._stored_shape)
        in_order = type(self)(arrays, shape=self._shape).sorted_indices()
        numbered = self._unchecked(self._shape, *in_order._arrays, *self._children[3:])
        numbered._is_reordered, numbered._is_sorted = self._is_reordered, True
        numbered = numbered._rebuilt()

        def move_one(x: Any) -> Any:
            if not isinstance(x, _Compressed):
                return moved(x, numbered.data, is_new)
            data = jnp.broadcast_to(self.with_data(cast(Self, x)).data, self.nnz)
            return numbered.with_data(move_one(data))

        return move_one(self), partial(
            jax.tree.map, move_one, is_leaf=lambda x: isinstance(x, _Compressed)
        )

    def todense(self) -> jax.Array:
        """The dense matrix. Duplicates add up as in products, so int8 weights give int32."""
        data, indices, indptr = self._conformed()
        summed_in = sum_dtype(data.dtype)
        dense = jnp.zeros(self._stored_shape, summed_in)
        if dense.size:
            places = coordinates(indices, indptr, self._stored_shape)
            dense = dense.at[places].add(
                data.astype(summed_in), mode="drop", out_sharding=explicit_sharding(dense)
            )
        dense = if_sound(
            indptr, len(indices), dense.astype(data.dtype) if is_float(data) else dense
        )
        return dense if self._by_row else dense.T

    def to_scipy_sparse(self) -> Any:
        """A copy as a SciPy sparse array, in the type that its weights are summed in."""
        import scipy.sparse

        if any(map(is_traced, self._arrays)):
            raise TypeError("to_scipy_sparse needs a concrete matrix; call it outside jit and grad")
        # Checked again, since a matrix built under `jit` was not, and SciPy would crash on it.
        data, indices, indptr = map(np.array, checked(*self._arrays, self._stored_shape))
        data = np.broadcast_to(data, self.nnz).astype(sum_dtype(data.dtype))
        kind = scipy.sparse.csr_array if self._by_row else scipy.sparse.csc_array
        return kind((data, indices, indptr), shape=self._shape)

    def _operator(self, on_right: bool) -> Stored:
        data, indices, indptr = self._conformed()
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

        Entries are ordered by row, and within a row as they were given. If that moves any, other
        values for each edge, such as delays, must come as matrices too.
        """
        arrays, has_moved = convert.from_edges(pre, post, data, as_shape(shape))
        return cls(arrays, shape=shape)._with_reordering(has_moved)

    @classmethod
    def fromdense(cls, a: ArrayLike) -> Self:
        """The non-zeros of a concrete matrix."""
        arrays, shape = convert.from_dense(a)
        return cls(arrays, shape=shape)

    @classmethod
    def from_scipy_sparse(cls, a: Any) -> Self:
        """A copy of a SciPy sparse array or matrix of any format, duplicates included."""
        (arrays, has_moved), shape = convert.from_scipy(a)
        return cls(arrays, shape=shape)._with_reordering(has_moved)

    @classmethod
    def from_bcoo(cls, a: Any) -> Self:
        """The entries of a `jax.experimental.sparse.BCOO` with two sparse axes."""
        return cls.from_edges(*convert.edges_of_bcoo(a), shape=a.shape)

    def tocsc(self) -> "CSC":
        """The same matrix in compressed columns. This sorts the entries."""
        return self.T.tocsr().T

    @property
    def T(self) -> "CSC":
        """The transpose, which shares this matrix's arrays."""
        return CSC._unchecked(self._shape[::-1], *self._children)._with_reordering(
            self._is_reordered
        )


class CSC(_Compressed):
    """A sparse matrix in compressed columns: the transpose of a `CSR` with the same arrays.

    Here it is `W @ s` that reads only the entries of the sources that spiked.
    """

    __module__ = "jax_ops"
    _by_row = False

    @property
    def T(self) -> CSR:
        """The transpose, which shares this matrix's arrays."""
        return CSR._unchecked(self._shape[::-1], *self._children)._with_reordering(
            self._is_reordered
        )

    def tocsr(self) -> CSR:
        """The same matrix in compressed rows. This sorts the entries."""
        arrays = self._conformed()
        transposed, _ = convert.transposed(*arrays, self._stored_shape)
        return CSR(transposed, shape=self._shape)._with_reordering(self._is_reordered)
