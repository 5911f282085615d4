"""Reads edge tables."""

import csv
import os
from pathlib import Path

from jax_ops._extras import imported
from jax_ops._sparse.edges import Edges


def read_edges(
    path: str | os.PathLike[str], pre: str | None = None, post: str | None = None
) -> Edges:
    """The edges of a table, with its other columns. It needs `pip install "jax-ops[tables]"`.

    Args:
        path: Parquet, if its name ends in `.parquet` or `.pq`. Otherwise it is text with a header,
            and commas, semicolons or tabs. If its name ends in `.gz`, it is unpacked.
        pre: The name of the sources' column. By default it is the first.
        post: That of the targets'. By default it is the first other one.
    """
    pyarrow, parquet = (imported(name, "tables") for name in ("pyarrow", "pyarrow.parquet"))
    from jax_ops._io.columns import positions, values
    from jax_ops._io.table import Table, read_text

    for option, name in ("pre", pre), ("post", post):
        if not isinstance(name, str | None):
            raise TypeError(f"{option} must be the name of a column, got {name!r}")
    if pre is not None and pre == post:
        raise ValueError(f"pre and post must be two columns, got {pre!r} for both")
    path, wanted = Path(path), {x for x in (pre, post) if x is not None}
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            stored = parquet.ParquetFile(path).read()
            columns = dict(zip(stored.column_names, stored.columns, strict=True))
            table = Table(columns, lambda row: f"row {row + 1}", None)
            del stored
        else:
            table = read_text(path, wanted)
        if len(table.columns) < 2 or not wanted <= set(table.columns):
            raise ValueError(
                f"it must have {sorted(wanted) or 'two columns'}, but has {list(table.columns)}"
            )
        others = (name for name in table.columns if name not in wanted)
        ends = [next(others) if name is None else name for name in (pre, post)]
        placed = positions(table, ends)
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as that, or as Parquet") from error
    except (ValueError, csv.Error, pyarrow.ArrowNotImplementedError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    for name in ends:
        del table.columns[name]
    kept = {
        name: values(table.columns.pop(name), table.doubtful_marks) for name in list(table.columns)
    }
    pyarrow.default_memory_pool().release_unused()
    return Edges._at(*placed, kept)
