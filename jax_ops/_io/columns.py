"""Gives the columns of an edge table their types. No id passes through a float."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_ops._io.table import NUMBER, Table

# Rows that are copied at once.
_PART = 1 << 18


def _refuse(table: Table, name: str, is_bad: pa.ChunkedArray, reason: str) -> None:
    if (row := pc.index(is_bad, True).as_py()) >= 0:
        value = table.columns[name][row].as_py()
        raise ValueError(f"{table.place_of(row)} has {value!r} for {name!r}: {reason}")


def _count(are: pa.ChunkedArray) -> int:
    return int(pc.sum(are, min_count=0).as_py())


def _integers(texts: Sequence[pa.ChunkedArray]) -> list[pa.ChunkedArray] | None:
    for dtype in pa.int64(), pa.uint64():
        try:
            return [x.cast(dtype) for x in texts]
        except pa.ArrowInvalid:
            continue
    return None


def _is_spelled(integers: pa.ChunkedArray, texts: pa.ChunkedArray) -> bool:
    """One with a zero in front is a name."""
    parts = (slice(k, k + _PART) for k in range(0, len(texts), _PART))
    return all(integers[x].cast(pa.string()).equals(texts[x]) for x in parts)


def _ids(table: Table, names: Sequence[str]) -> list[pa.ChunkedArray]:
    ends = []
    for name in names:
        column = table.columns[name]
        column = column.cast(
            column.type.value_type if hasattr(column.type, "value_type") else column.type
        )
        if pa.types.is_floating(column.type):
            raise ValueError(f"the ids in {name!r} are floats, which cannot hold a long id")
        _refuse(table, name, column.is_null(), "every edge needs both ids")
        ends.append(column)
    if all(pa.types.is_integer(x.type) for x in ends) and (integers := _integers(ends)):
        return integers
    ends = [x.cast(pa.string()) for x in ends]
    if (integers := _integers(ends)) and all(map(_is_spelled, integers, ends)):
        return integers
    for name, column in zip(names, ends, strict=True):
        _refuse(table, name, pc.equal(column, ""), "every edge needs both ids")
        is_whole = pc.match_substring_regex(column, r"^-?\d+$")
        is_float = pc.match_substring_regex(column, r"^\d+([.,]0*|([.,]\d+)?[eE]\+\d+)$")
        reason = "an id that was a float may have lost digits. Save ids as text or integers"
        _refuse(table, name, is_float, reason)
        if _count(pc.match_substring_regex(column, NUMBER)) == len(column):
            _refuse(table, name, pc.invert(is_whole), "if it is no id, give `pre` and `post`")
        if 2 * _count(is_whole) >= len(column):
            _refuse(table, name, pc.invert(is_whole), "the other ids are integers")
    return ends


def positions(table: Table, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted ids of the two columns, and where each of their rows is among those."""
    ends = _ids(table, names)
    ids = pc.unique(pa.chunked_array([x for end in ends for x in end.chunks], ends[0].type)).sort()
    pre, post = (pc.index_in(end, ids).to_numpy() for end in ends)
    return np.array(ids.to_pylist(), str if ids.type == pa.string() else str(ids.type)), pre, post


def _numbers(column: pa.Array, doubtful_marks: str) -> pa.Array | None:
    def matches(pattern: str) -> int:
        return _count(pc.match_substring_regex(column, pattern))

    column = pc.replace_substring(column, "\N{MINUS SIGN}", "-")
    if (whole := matches(r"^[-+]?\d+$")) == len(column):
        return (_integers([pc.utf8_ltrim(column, "+")]) or [None])[0]
    if matches(rf"^[-+]?[1-9]\d{{0,2}}[{doubtful_marks}]\d{{3}}$") + whole == len(column):
        return None  # Is 1,234 more than a thousand?
    if "." not in doubtful_marks and matches(",") and matches(r"\."):
        return None
    with_points = pc.replace_substring(column, ",", ".")
    is_all = _count(pc.match_substring_regex(with_points, NUMBER)) == len(column)
    return with_points.cast(pa.float64()) if is_all else None


def values(column: pa.ChunkedArray, doubtful_marks: str | None) -> np.ndarray:
    """Numbers if every cell is clearly one, and otherwise objects, which equal cells share."""
    if not column.null_count and not pa.types.is_string(column.type):
        return np.asarray(column.to_numpy())
    distinct = pc.unique(column)
    numbers = _numbers(distinct, doubtful_marks) if doubtful_marks else None
    known = np.array(distinct.to_pylist(), object) if numbers is None else numbers.to_numpy()
    return known[pc.index_in(column, distinct).to_numpy()]
