"""Times a table with FlyWire's ids and columns, from a CSV file to a matrix, in a fresh process."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

import numpy as np
import pyarrow as pa
import pyarrow.csv

import jax_ops as jo


def write(path: Path, edges: int) -> int:
    """Returns the sum of the contacts."""
    rng = np.random.default_rng(0)
    ids = 720575940600000000 + rng.choice(10**8, 138_639, replace=False)
    table = {end: rng.choice(ids, edges) for end in ("pre", "post")}
    table["contacts"] = rng.integers(1, 50, edges)
    pyarrow.csv.write_csv(pa.table(table), path)
    return int(table["contacts"].sum())


def read(path: Path, contacts: int) -> str:
    start = time.perf_counter()
    W = jo.io.read_edges(path).matrix("contacts")
    seconds, gigabytes = time.perf_counter() - start, getrusage(RUSAGE_SELF).ru_maxrss / 1e6
    assert np.asarray(W.data).sum() == contacts
    return f"{W.nnz:,} edges: {seconds:.1f} s, and {gigabytes:.2f} GB with the interpreter"


if __name__ == "__main__":
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        for edges in 1_500_000, 15_000_000:
            path = Path(folder, "edges.csv")
            print(fresh.submit(read, path, fresh.submit(write, path, edges).result()).result())
