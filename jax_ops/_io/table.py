"""Finds the table in a delimited text file, and reads its cells as text."""

import codecs
import csv
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# The header must lie within them.
_HEAD_BYTES = 1 << 16
_DELIMITERS = "\t;,"


class Table(NamedTuple):
    columns: dict[str, pa.ChunkedArray]
    # Where a row stands in the file, for messages.
    place_of: Callable[[int], str]
    # The marks that may be decimal, or may group thousands. None if the file has types.
    doubtful_marks: str | None


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _header(lines: list[str], delimiter: str, wanted: set[str]) -> _Header | None:
    """The first row that names two columns, and is as long as the rows below it."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [_Header(reader.line_num, delimiter, [x.strip() for x in row]) for row in reader]
    rows = [row for row in rows if any(row.names) and not row.names[0].startswith("# ")]
    for k, row in enumerate(rows):
        below = [x.names for x in rows[k + 1 : k + 6]]
        fitting = sum(len(x) == len(row.names) for x in below)
        named = sum(map(bool, row.names))
        # A title that a spreadsheet has padded fills fewer cells, and one more is pandas' index.
        is_full = named >= 2 and all(sum(map(bool, x)) <= named + (not row.names[0]) for x in below)
        if wanted <= set(row.names) and is_full and 2 * fitting >= len(below):
            return row
    return None


def _best_header(head: str, wanted: set[str]) -> _Header:
    lines = io.StringIO(head, newline="").readlines()
    found = [x for each in _DELIMITERS if (x := _header(lines, each, wanted))]
    if not found:
        names = f"the columns {sorted(wanted)}" if wanted else "two columns"
        start = [x.strip()[:80] for x in lines if x.strip()][:2]
        raise ValueError(
            f"no header names {names}, with commas, semicolons or tabs. The file starts {start}"
        )
    header = min(found, key=lambda x: (x.line, -len(x.names)))
    if pc.any(pc.match_substring_regex(header.names, NUMBER)).as_py():
        raise ValueError(f"line {header.line} has {header.names} where a header must name columns")
    if twice := [x for x in header.names if x and header.names.count(x) > 1]:
        raise ValueError(f"line {header.line} names the column {twice[0]!r} twice")
    return header


def read_text(path: Path, wanted: set[str]) -> Table:
    """Without spaces around cells, empty rows, and columns that have no name."""
    with pa.input_stream(path) as stream:
        head = stream.read(_HEAD_BYTES)
    encoding = json.detect_encoding(head)
    text = codecs.getincrementaldecoder(encoding)().decode(head)
    header = _best_header(text if len(head) < _HEAD_BYTES else text[: text.rfind("\n")], wanted)
    skipped: list[int] = []

    def on_short_row(row: Any) -> str:
        skipped.append(row.number)
        return "error" if row.text.strip(" \t\xa0" + header.delimiter) else "skip"

    keys = list(map(str, range(len(header.names))))
    table = pyarrow.csv.read_csv(
        path,
        # With threads, its errors would name no line.
        pyarrow.csv.ReadOptions(
            use_threads=False,
            skip_rows=header.line,
            column_names=keys,
            encoding=encoding.removesuffix("-sig"),
        ),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_short_row,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    )
    columns = {name: table[key] for key, name in zip(keys, header.names, strict=True) if name}
    del table
    is_filled = pa.scalar(False)
    for name in columns:
        # A chunk at a time, so that no column is held twice.
        chunks, columns[name] = columns[name].chunks[::-1], None
        trimmed = [pc.utf8_trim_whitespace(chunks.pop()) for _ in range(len(chunks))]
        columns[name] = pa.chunked_array(trimmed, pa.string())
        is_filled = pc.or_(is_filled, pc.not_equal(columns[name], ""))
    if not pc.all(is_filled, min_count=0).as_py():
        columns = {name: x.filter(is_filled) for name, x in columns.items()}

    def place_of(row: int) -> str:
        line = header.line + 1 + pc.indices_nonzero(is_filled)[row].as_py()
        for each in skipped:
            line += each <= line
        return f"line {line}"

    return Table(columns, place_of, ",." if header.delimiter == ";" else ",")
