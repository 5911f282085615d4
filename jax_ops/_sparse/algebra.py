"""The operators of `CSR` and `CSC`. Each gives the dense matrix that SciPy's gives."""

from collections.abc import Callable
from operator import mul, truediv
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ops._arrays import as_array, concrete, is_concrete, is_float, sum_dtype, to_jax
from jax_ops._jax import bcoo_class
from jax_ops._sparse import convert
from jax_ops._sparse.entries import Places, first_at_place, joined, places_of, totals_at
from jax_ops._sparse.indexing import chosen_places, submatrix
from jax_ops._sparse.multiply import Matrix
from jax_ops._sparse.structure import Arrays, Shape, conformed


class Algebra(Matrix):
    _by_row: ClassVar[bool]
    _arrays: Arrays
    _shape: Shape
    _is_reordered: bool
    # Indexing would otherwise make it iterable.
    __iter__ = None

    if TYPE_CHECKING:

        def __init__(self, arrays: Any, *, shape: Shape) -> None: ...
        def with_data(self, data: Any) -> Self: ...
        def todense(self) -> jax.Array: ...
        def _with_reordering(self, is_reordered: bool) -> Self: ...

    @property
    def ndim(self) -> int:
        return 2

    @property
    def rows(self) -> jax.Array:
        """Each entry's row."""
        return jnp.asarray(self._places()[0])

    def _oriented(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        """Between rows and columns, and the order in which they are stored."""
        return pair if self._by_row else pair[::-1]

    @property
    def _stored_shape(self) -> Shape:
        """The shape of the row-compressed matrix that has these arrays."""
        return self._oriented(self._shape)

    def _conformed(self) -> Arrays:
        return conformed(*self._arrays, self._stored_shape)

    def _places(self) -> Places:
        return self._oriented(places_of(*self._conformed()[1:], self._stored_shape))

    def _weights(self) -> jax.Array:
        """As stored, but int8 as int32, which does not wrap."""
        data = self._conformed()[0]
        return data if is_float(data) else data.astype(np.int32)

    def _terms(self) -> jax.Array:
        """One for each entry, in the type that duplicates add up in."""
        data, indices, _ = self._conformed()
        return jnp.broadcast_to(data.astype(sum_dtype(data.dtype)), indices.shape)

    def _of_entries(self, places: Places, data: jax.Array, shape: Shape) -> Self:
        if all(map(is_concrete, places)) and (is_padding := places[0] == shape[0]).any():
            places, data = (places[0][~is_padding], places[1][~is_padding]), data[~is_padding]
        arrays, _ = convert.from_edges(*self._oriented(places), data, self._oriented(shape))
        # Values for each entry of the operands are now in another order.
        return type(self)(arrays, shape=shape)._with_reordering(True)

    def _check_shape(self, other: "Algebra") -> None:
        if other._shape != self._shape:
            raise ValueError(f"matrices must have one shape, got {self._shape} and {other._shape}")

    def _scaled(self, operation: Callable[[Any, Any], Any], value: Any) -> Self:
        array = as_array("a matrix's factor", value)
        sizes = zip(array.shape[::-1], self._shape[::-1], strict=False)
        if array.ndim > 2 or any(own not in (1, size) for own, size in sizes):
            raise ValueError(f"a factor must broadcast to {self._shape}, got shape {array.shape}")
        factor = _operand(value)
        if array.ndim:
            factor, places = jnp.atleast_2d(factor), self._places()
            factor = factor.at[places].get(mode="clip") if len(places[0]) else factor.ravel()[:0]
        return self.with_data(operation(self._weights(), factor))

    def __mul__(self, other: "ArrayLike | Algebra") -> Self:
        if not isinstance(other, Algebra):
            return self._scaled(mul, other)
        self._check_shape(other)
        factors = totals_at(self._places(), other._places(), other._terms())
        return self.with_data(self._weights() * factors.astype(other._weights().dtype))

    __rmul__ = __mul__

    def __truediv__(self, other: ArrayLike) -> Self:
        return self._scaled(truediv, other)

    def __neg__(self) -> Self:
        return self.with_data(-self._weights())

    def __abs__(self) -> Self:
        if (weights := self._weights()).size == 1:
            return self.with_data(abs(weights))
        firsts = first_at_place(self._places())
        totals = jax.ops.segment_sum(self._terms(), firsts, len(firsts))[firsts]
        return self.with_data(jnp.where(totals < 0, -weights, weights))

    def __add__(self, other: "ArrayLike | Algebra") -> Any:
        if not isinstance(other, Algebra):
            array = as_array("what is added to a matrix", other)
            if array.ndim:
                return self.todense() + _operand(other)
            if concrete(array) != 0:
                raise TypeError("adding a number fills a matrix; add it to W.todense() or W.data")
            return self
        self._check_shape(other)
        pairs = zip(self._conformed()[1:], other._conformed()[1:], strict=True)
        if self._by_row == other._by_row and all(_is_known_equal(*pair) for pair in pairs):
            return self.with_data(self._weights() + other._weights())
        both = [jnp.broadcast_to(x._weights(), x._arrays[1].shape) for x in (self, other)]
        places = joined(self._places(), other._places())
        return self._of_entries(places, jnp.concatenate(both), self._shape)

    __radd__ = __add__

    def __sub__(self, other: "ArrayLike | Algebra") -> Any:
        return -(-self + other)

    def __rsub__(self, other: ArrayLike) -> Any:
        return -self + other

    def __getitem__(self, key: Any) -> Any:
        rows, columns, is_outer = chosen_places(key, self._shape)
        if not is_outer:
            found = totals_at((rows.ravel(), columns.ravel()), self._places(), self._terms())
            return found.reshape(rows.shape).astype(self._weights().dtype)
        entries, places = submatrix(self._places(), rows, columns, self._shape)
        data = self._conformed()[0]
        data = data[entries] if data.size != 1 else data
        return self._of_entries(places, data, (len(rows), len(columns)))

    def sum(self, axis: int | None = None) -> jax.Array:
        """Over all entries, or dense sums along an axis."""
        if axis not in (None, 0, 1, -1, -2) or isinstance(axis, bool | float):
            raise ValueError(f"axis must be None, 0 or 1, got {axis!r}")
        if axis in (0, -2):
            return self.__rmatmul__(np.ones(self._shape[0], bool))
        if axis is not None:
            return self @ np.ones(self._shape[1], bool)
        return self.with_data(self._terms()).sum(1).sum().astype(self._weights().dtype)

    def astype(self, dtype: DTypeLike) -> Self:
        """With weights of this type. For an integer type, duplicates are first added into one."""
        if jnp.issubdtype(dtype, jnp.floating):
            return self.with_data(self._conformed()[0].astype(dtype))
        firsts = first_at_place(self._places())
        return self.with_data(jax.ops.segment_sum(self._terms(), firsts, len(firsts)).astype(dtype))

    def to_bcoo(self) -> Any:
        """The same entries as a `jax.experimental.sparse.BCOO`."""
        places = jnp.stack(self._places(), 1)
        return bcoo_class()(
            (jnp.broadcast_to(self._weights(), len(places)), places), shape=self._shape
        )


def _operand(value: Any) -> Any:
    """Python's numbers stay weakly typed, so that they keep a matrix's type."""
    return value if type(value) in (int, float) else to_jax("an operand", as_array("it", value))


def _is_known_equal(own: jax.Array, other: jax.Array) -> bool:
    return own is other or (is_concrete(own) and is_concrete(other) and np.array_equal(own, other))
