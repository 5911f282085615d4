import gzip
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.support import assert_equal

# They differ only in digits that a float64 lacks.
A, B, C = (720575940600000001 + k for k in range(3))
ROWS = [
    ["pre", "post", "weight", "kind"],
    [C, A, 0.5, "gaba"],
    [A, B, -2, "ach"],
    [C, A, 1.25, "é"],
]
DENSE = [[0, -2, 0], [0, 0, 0], [1.75, 0, 0]]


def text(delimiter=",", end="\n", rows=ROWS):
    return "".join(delimiter.join(map(str, row)) + end for row in rows)


def read(tmp_path, content, *names, name="a.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return jo.io.read_edges(tmp_path / name, *names)


def check(edges):
    assert edges.ids.tolist() == [A, B, C] and edges.index([C, A]).tolist() == [2, 0]
    assert list(edges.columns) == ["weight", "kind"]
    assert edges.columns["kind"].tolist() == ["gaba", "ach", "é"]
    assert edges.matrix("weight").nnz == 3
    assert_equal(edges.matrix("weight").todense(), DENSE)


SAVED = {
    "clean": text(),
    "tabs": text("\t"),
    "semicolons and decimal commas": text(";").replace(".", ","),
    "Windows": "\ufeff" + text(end="\r\n"),
    "UTF-16": text("\t", "\r\n").encode("utf-16"),
    "spaces": text(" , ", " \n"),
    "quotes": text(rows=[[f'"{x}"' for x in row] for row in ROWS]),
    "empty rows": "\n" + text(end="\n\n,,,\n  \n"),
    "a title": "Edges, version 783\n\n" + text(),
    "a padded title": "Edges;2024;;\n;;;\n" + text(";"),
    "an index": text(rows=[[k or "", *row] for k, row in enumerate(ROWS)]),
    "a last delimiter": text(end=",\n").strip(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(tmp_path, form):
    check(read(tmp_path, SAVED[form]))
    check(read(tmp_path, SAVED[form], "pre", "post"))


def test_other_containers(tmp_path):
    check(read(tmp_path, gzip.compress(text().encode()), name="a.csv.gz"))
    columns = {name: list(values) for name, *values in zip(*ROWS, strict=True)}
    for pre in (
        pa.array(columns["pre"], pa.uint64()),
        pa.array(map(str, columns["pre"])).dictionary_encode(),
    ):
        pyarrow.parquet.write_table(pa.table(columns | {"pre": pre}), tmp_path / "a.parquet")
        check(jo.io.read_edges(tmp_path / "a.parquet"))
    check(pickle.loads(pickle.dumps(jo.Edges(**columns))))
    pyarrow.parquet.write_table(pa.table(columns | {"pre": [1.0] * 3}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="floats"):
        jo.io.read_edges(tmp_path / "a.parquet")


def test_named_columns_and_ids_that_are_names(tmp_path):
    edges = read(tmp_path, "n,to,from\n3,NA,007\n4,07,NA\n5,AVA,NA\n6,NA,NA\n", "from", "to")
    assert edges.ids.tolist() == ["007", "07", "AVA", "NA"]
    assert (edges.pre.tolist(), edges.post.tolist()) == ([0, 3, 3, 3], [3, 1, 2, 3])
    assert read(tmp_path, f"a,b\n1,{2**64 - 1}\n").ids.tolist() == [1, 2**64 - 1]
    assert read(tmp_path, "a,b,w\n").matrix("w").shape == (0, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("a b\n1 2\n", "no header"),
        ("1,2,3\n2,3,4\n", "line 1 .* header"),
        ("w,a,b\n3,1,2\n0.5,1,2\n", "line 3 .* give `pre` and `post`"),
        ("a,b,a\n1,2,3\n", "'a' twice"),
        ("a,b\n1,2\n\n \n7.20576E+17,3\n", "line 5 has '7.20576E.17' .* lost digits"),
        ("title\na,b\n1,2\n2,\n", "line 4 .* both ids"),
        ("a,b\n1,2\n3,4\nTotal,6\n", "line 4 has 'Total'"),
        ("a,b,w\n1,2,3\n3,4,5\n5,6\n", "Row #4: Expected 3 columns"),
        ("a,b\né,2\n".encode("cp1252"), "not UTF-8"),
        ("a;b;w\n1;2;3\n1;2;1,234\n", "edge 2 has '1,234'"),
        ("a;b;w\n1;2;7\n1;2;1.234\n", "text, such as '1.234'"),
        ("a,b,w\n1,2,3\n1,2,\n", "edge 2 has ''"),
        ("a,b,x\n1,2,3\n", "no column 'w', only .'x'"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(tmp_path, content).matrix("w")


def test_ids_never_pass_through_a_float():
    edges = jo.Edges(np.uint64([2**63 + 1, A]), np.int64([B, A]))
    assert edges.ids.tolist() == [A, B, 2**63 + 1]
    assert edges.index([2**63 + 1, B]).tolist() == [2, 1] and edges.index(B) == 1
    with pytest.raises(ValueError, match=f"no edge has the id {C}"):
        edges.index([A, C])
    for pre, post in ([1.0], [2]), (["a"], [2]), (["a", 1], [1, 2]), ([-1], [2**63]), ([1], [1, 2]):
        with pytest.raises((ValueError, TypeError), match="must"):
            jo.Edges(pre, post)


def test_columns_stay_together_in_a_network():
    edges = jo.Edges(["b", "a"], ["d", "c"], weight=[2.0, 3.0], steps=[4, 1])
    sources = sim.SpikeSource("sources", 4, [0, 0], edges.index(["a", "b"]))
    cells = sim.Population("cells", 4, sim.LI(tau=np.inf))
    link = sim.Projection(sources, cells, edges.matrix("weight"), delay=edges.matrix("steps"))
    network = sim.Network([sources, cells], [link], dt=1)
    _, v = network.run(network.init(), 5, sim.Trace(cells[2:], "v"))
    assert_equal(v, [[0, 0], [3, 0], [3, 0], [3, 0], [3, 2]])
