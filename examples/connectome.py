"""Stimulates some neurons of a connectome, and plots how the activity spreads.

FILE is a table of edges (.csv, .tsv, .txt or .parquet, perhaps with .gz), whose first two columns
are the presynaptic and the postsynaptic id. Or it holds a square matrix whose rows are presynaptic:
Matrix Market (.mtx, .mtx.gz or .mtx.bz2), or SciPy's sparse .npz. Negative weights inhibit.

Each neuron's inputs are scaled so that their sizes sum to 1. It integrates them with a leak, fires
above the threshold, and then rests for a few steps. A spike takes one step to arrive.
"""

import argparse
import bz2
import codecs
import gzip
import io
import re
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io
import scipy.sparse
from jax import lax

import jax_ops as jo

RETAINED = 0.8  # of the potential, at each step
REFRACTORY_STEPS = 3
MOST_NEURONS = 50_000_000
MOST_RECORDED = 2_000_000_000  # neurons x steps

TABLES = {".csv", ".tsv", ".txt", ".parquet", ".pq"}

# What follows the row and the column on a line of each kind of Matrix Market file.
VALUES = {
    "real": [r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)"],
    "integer": [r"[-+]?\d+"],
    "unsigned-integer": [r"\d+"],
    "pattern": [],
}

# What SciPy and the codecs raise on a file that is damaged, or of another kind.
UNREADABLE = (
    OSError, ValueError, TypeError, KeyError, EOFError, OverflowError, MemoryError,
    NotImplementedError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def read_matrix_market(path: Path) -> Any:
    """Checks each line first: SciPy reads `1,5` as 1, and can crash on such a last line."""
    decompress = {".gz": gzip.decompress, ".bz2": bz2.decompress}.get(path.suffix.lower(), bytes)
    text = decompress(path.read_bytes()).removeprefix(codecs.BOM_UTF8) + b"\n"
    *_, layout, field, _ = scipy.io.mminfo(io.BytesIO(text))
    if field not in VALUES:
        raise ValueError(f"the weights must be one of {list(VALUES)}, got {field}")
    numbers = [r"\d+"] * (2 if layout == "coordinate" else 0) + VALUES[field]
    entry = r"[ \t]+".join(numbers)
    header = re.match(rb"(?:\s*%.*\n)*\s*.*", text)
    stray = re.compile(rf"\n(?![ \t]*(?:{entry})?[ \t\r]*$)(.{{1,60}})".encode(), re.I | re.M)
    if header and (found := stray.search(text, header.end())):
        line = text.count(b"\n", 0, found.end()) + 1
        raise ValueError(f"line {line} is no {field} entry: {found[1].decode(errors='replace')!r}")
    return scipy.io.mmread(io.BytesIO(text), spmatrix=False)


def read_table(path: Path, weight: str | None) -> tuple[jo.CSR, jo.Edges]:
    edges = jo.io.read_edges(path)
    numbers = [name for name, values in edges.columns.items() if values.dtype.kind in "iuf"]
    if weight is None and len(edges.columns) > 1 and len(numbers) != 1:
        raise ValueError(f"give --weight, one of its columns {list(edges.columns)}")
    return edges.matrix(weight or next(iter(numbers or edges.columns), None)), edges


def is_table(path: Path) -> bool:
    return not TABLES.isdisjoint(suffix.lower() for suffix in path.suffixes[-2:])


def load(path: Path, transpose: bool = False) -> jo.CSR:
    with path.open("rb") as file:
        is_npz = file.peek().startswith(b"PK")
        matrix = scipy.sparse.load_npz(file) if is_npz else read_matrix_market(path)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"a connectome must be square, got shape {matrix.shape}")
    if not 0 < matrix.shape[0] <= MOST_NEURONS:
        raise ValueError(f"it must have 1 to {MOST_NEURONS:,} neurons, got {matrix.shape[0]:,}")
    build = jo.CSR.from_scipy_sparse if scipy.sparse.issparse(matrix) else jo.CSR.fromdense
    return oriented(build(matrix), transpose)


def oriented(W: jo.CSR, transpose: bool) -> jo.CSR:
    if not jnp.isfinite(W.data).all():
        raise ValueError("some weights are NaN or infinite")
    W = W.with_data(W.data.astype(jnp.float32))
    return W.T.tocsr() if transpose else W


def parse(parser: argparse.ArgumentParser, plot: str) -> tuple[argparse.Namespace, jo.CSR]:
    """The command line, with the arguments that any script on a connectome has, and the matrix."""
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--transpose", action="store_true", help="the columns are presynaptic")
    parser.add_argument("--weight", help="a table's column of weights, if it has several")
    parser.add_argument("--plot", type=Path, default=Path(plot))
    args = parser.parse_args()
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    try:
        if not is_table(args.file):
            args.edges = None
            return args, load(args.file, args.transpose)
        W, args.edges = read_table(args.file, args.weight)
        return args, oriented(W, args.transpose)
    except UNREADABLE as error:
        kind = "a table of edges" if is_table(args.file) else "Matrix Market or SciPy .npz"
        parser.error(f"cannot read {args.file} as {kind}: {error}")


def input_gains(W: jo.CSR) -> jax.Array:
    """For each neuron, the factor that makes the sizes of its inputs sum to 1."""
    total_input = jnp.ones(W.shape[0], bool) @ W.with_data(jnp.abs(W.data))
    return jnp.where(total_input > 0, 1 / total_input, 0)


@partial(jax.jit, static_argnames="steps")
def spread(W: jo.CSR, stimulated: jax.Array, threshold: float, steps: int) -> jax.Array:
    """The spikes at each step, while the stimulated neurons fire as fast as they can."""
    gain = input_gains(W)

    def advance(
        state: tuple[jax.Array, jax.Array], _: None
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        v, resting = state
        spikes = (resting == 0) & (stimulated | (v > threshold))
        resting = jnp.where(spikes, REFRACTORY_STEPS, jnp.maximum(resting - 1, 0))
        return (jnp.where(resting > 0, 0, RETAINED * v + gain * (spikes @ W)), resting), spikes

    start = jnp.zeros_like(gain), jnp.zeros(W.shape[0], jnp.int32)
    return lax.scan(advance, start, length=steps)[1]


def plot(raster: np.ndarray, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    reached = np.flatnonzero(raster.any(axis=0))
    first_spike = raster.argmax(axis=0)[reached]
    shown = reached[np.argsort(first_spike, kind="stable")][:: max(1, len(reached) // 2000)]
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    extent = (-0.5, len(raster) - 0.5, 0, len(reached))
    top.imshow(
        raster[:, shown].T,
        "Greys",
        aspect="auto",
        origin="lower",
        extent=extent,
        interpolation="nearest",
    )
    top.set(title=title, ylabel="neurons, in the order reached")
    bottom.plot(np.cumsum(np.bincount(first_spike, minlength=len(raster))), label="reached so far")
    bottom.plot(raster.sum(axis=1), label="firing")
    bottom.set(xlabel="step", ylabel="neurons")
    bottom.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--stimulate", nargs="+", metavar="NEURON",
        help="a table's ids, or else counted from 0 (default: the 1%% with the most output)",
    )  # fmt: skip
    parser.add_argument("--threshold", type=float, default=0.25, help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, default=60, help="(default: %(default)s)")
    args, W = parse(parser, "connectome.png")
    if not args.threshold >= 0:
        parser.error("--threshold must be at least 0")

    neurons = W.shape[0]
    if not 1 <= args.steps <= MOST_RECORDED // neurons:
        parser.error(f"--steps must be from 1 to {MOST_RECORDED // neurons:,} for this file")
    if args.stimulate is None:
        output = np.asarray(W @ np.ones(neurons, bool))
        args.stimulate = np.argsort(-output, kind="stable")[: max(1, neurons // 100)]
    else:
        names = (np.arange(neurons) if args.edges is None else args.edges.ids).astype(str)
        if unknown := np.setdiff1d(args.stimulate, names).tolist():
            kind = f"neurons from 0 to {neurons - 1}" if args.edges is None else "the table's ids"
            parser.error(f"--stimulate takes {kind}, not {unknown[0]}")
        args.stimulate = np.isin(names, args.stimulate)
    stimulated = np.zeros(neurons, bool)
    stimulated[args.stimulate] = True

    raster = np.asarray(spread(W, stimulated, args.threshold, args.steps))
    print(f"{neurons:,} neurons, {W.nnz:,} connections, total weight {float(W.data.sum()):,.6g}")
    print(
        f"stimulating {stimulated.sum():,} reached {raster.any(axis=0).sum():,} "
        f"in {args.steps} steps, with {raster.sum():,} spikes"
    )
    try:
        plot(raster, f"Spread of activity in {args.file.name}", args.plot)
    except ModuleNotFoundError:
        print("no plot: it needs `pip install matplotlib`")
    else:
        print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
