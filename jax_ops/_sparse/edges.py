"""`Edges`: a table of edges between things that have names or long ids."""

from types import MappingProxyType
from typing import Any, Self

import numpy as np

from jax_ops._arrays import MAX_AXIS
from jax_ops._sparse.matrix import CSR


class Edges:
    """A table on the host, of edges from `pre[e]` to `post[e]`, with any columns of values.

    Args:
        pre: Ids, which are names or integers of up to 64 bits. So are those of `post`.

    Attributes:
        ids: Each id once, sorted. Its position is its row and its column in a matrix.
        pre: The position of each edge's source.
        post: That of its target.

    >>> edges = Edges(["b", "a"], ["a", "c"], contacts=[3.0, 5.0])
    >>> edges.ids.tolist(), edges.index(["c"]).tolist()
    (['a', 'b', 'c'], [2])
    >>> edges.matrix("contacts").todense().tolist()
    [[0.0, 0.0, 5.0], [3.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
    """

    __module__ = "jax_ops"
    ids: np.ndarray
    pre: np.ndarray
    post: np.ndarray

    def __init__(self, pre: Any, post: Any, **columns: Any) -> None:
        ends = _as_ids("pre", pre), _as_ids("post", post)
        if ends[0].ndim != 1 or ends[0].shape != ends[1].shape:
            raise ValueError(
                f"pre and post must be lists of one length, got shapes {ends[0].shape} and "
                f"{ends[1].shape}"
            )
        if len(ends[0]) > MAX_AXIS:
            raise ValueError(f"there may be {MAX_AXIS} edges, got {len(ends[0])}")
        ids, places = np.unique(np.concatenate(_alike(*ends)), return_inverse=True)
        self._fill(ids, places[: len(ends[0])], places[len(ends[0]) :], columns)

    @classmethod
    def _at(cls, ids: np.ndarray, pre: np.ndarray, post: np.ndarray, columns: Any) -> Self:
        """From sorted ids, and positions among them."""
        edges = object.__new__(cls)
        edges._fill(ids, pre, post, columns)
        return edges

    def _fill(self, ids: np.ndarray, pre: np.ndarray, post: np.ndarray, columns: Any) -> None:
        self.ids, self.pre, self.post = ids, *(np.asarray(x, np.int32) for x in (pre, post))
        self._columns = {name: self._as_column(name, x) for name, x in columns.items()}

    def _as_column(self, name: str, values: Any) -> np.ndarray:
        if (column := np.asarray(values)).shape != self.pre.shape:
            raise ValueError(
                f"{name} must have one value for each of the {len(self)} edges, got shape "
                f"{column.shape}"
            )
        return column

    def __len__(self) -> int:
        return len(self.pre)

    def __repr__(self) -> str:
        return f"Edges({len(self)} among {len(self.ids)} ids, columns={list(self._columns)})"

    @property
    def columns(self) -> MappingProxyType[str, np.ndarray]:
        """By name, in the order of the edges."""
        return MappingProxyType(self._columns)

    def index(self, ids: Any) -> np.ndarray:
        """The position of each of these ids."""
        known, wanted = _alike(self.ids, _as_ids("ids", ids))
        places = np.searchsorted(known, wanted)
        is_missing = np.searchsorted(known, wanted, "right") == places
        if is_missing.any():
            raise ValueError(f"no edge has the id {wanted[is_missing][0].item()!r}")
        return places

    def matrix(self, column: Any = None) -> CSR:
        """A square matrix with an entry for each edge. Every column gives the same structure.

        Args:
            column: A name, or values in the order of the edges. By default each entry is 1.
        """
        name, values = "column", np.ones(len(self), np.float32) if column is None else column
        if isinstance(column, str):
            if column not in self._columns:
                raise ValueError(f"there is no column {column!r}, only {list(self._columns)}")
            name, values = f"the column {column!r}", self._columns[column]
        if (values := self._as_column(name, values)).dtype.kind in "OSUT" and len(self):
            raise TypeError(f"{name} must hold numbers, but {_first_text(values)}")
        return CSR.from_edges(self.pre, self.post, values, shape=(len(self.ids),) * 2)


def _first_text(values: np.ndarray) -> str:
    for edge, value in enumerate(values.tolist()):
        try:
            float(value)
        except (TypeError, ValueError):
            return f"edge {edge + 1} has {value!r}"
    # Such as '1.200' or 'NaN', which say more than the whole numbers beside them.
    odd = (x for x in values.tolist() if not str(x).lstrip("+-").isdecimal())
    return f"it is text, such as {next(odd, values.tolist()[0])!r}"


def _as_ids(name: str, value: Any) -> np.ndarray:
    # NumPy would make floats of a list with integers on both sides of 2**63.
    ids = np.asarray(value, None if hasattr(value, "dtype") else object)
    if ids.dtype.kind in "OT":
        items = ids.ravel().tolist()
        if items and all(isinstance(x, str) for x in items):
            return np.array(items, str).reshape(ids.shape)
        if all(isinstance(x, int | np.integer) and type(x) is not bool for x in items):
            items = list(map(int, items))
            return np.array(items, _holder(*items or [0])).reshape(ids.shape)
    if ids.dtype.kind not in "iuU":
        raise TypeError(
            f"{name} must be all names or all integers, got {np.array2string(ids, threshold=4)}. "
            "A float cannot hold a long id"
        )
    return ids


def _holder(*numbers: int) -> type:
    for dtype in np.int64, np.uint64:
        if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
            return dtype
    raise ValueError(f"ids must fit 64 bits, got some from {min(numbers)} to {max(numbers)}")


def _alike(*arrays: np.ndarray) -> list[np.ndarray]:
    """In types that NumPy compares without a float."""
    are_names = {x.dtype.kind == "U" for x in arrays if x.size}
    if len(are_names) > 1:
        raise TypeError("ids must be all names or all integers, got some of each")
    if True in are_names:
        return [x.astype(str, copy=False) for x in arrays]
    dtype = _holder(0, *(int(end) for x in arrays if x.size for end in (x.min(), x.max())))
    return [x.astype(dtype, copy=False) for x in arrays]
