"""Writes `.spire` files."""

import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any, Self

import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import as_array, as_size, concrete
from jax_ops._io import compression
from jax_ops._io.layout import HEADER, MAX_NEURONS, VALUE, PathLike, as_path
from jax_ops._io.partial import PartialFile, write_whole
from jax_ops._sparse.packed import PackedSpikes


def write_spire(path: PathLike, frames: ArrayLike | PackedSpikes) -> None:
    """Saves `[frames, neurons]` as float32. If that fails, an existing file stays as it was.

    A name that ends in `.gz` or `.gzip`, `.xz` or `.lzma`, or `.bz2` asks for compression.

    >>> import tempfile
    >>> from jax_ops.io import read_spire
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_spire(f"{folder}/run.spire.gz", [[True, False]])
    ...     read_spire(f"{folder}/run.spire.gz").tolist()
    [[1.0, 0.0]]
    """
    values = _on_host(frames)
    if values.ndim != 2:
        raise ValueError(f"frames must have shape (frames, neurons), got {values.shape}")
    path, neurons = as_path(path), as_size("neurons", values.shape[1], 0, MAX_NEURONS)
    write_whole(path, compression.by_name(path), chain([HEADER.pack(neurons)], _pieces(values)))


class SpireWriter:
    """Writes a recording a part at a time. Use it in a `with` block, or call `close`.

    One that is left open is closed when the program ends. Until then, frames reach a file
    `NAME.*.partial` beside `path` within a second, and stay there if the process is killed. If the
    block raises, its error says where they are: after Ctrl-C, at `path` unless a file is there.
    """

    __module__ = "jax_ops.io"

    def __init__(self, path: PathLike, neurons: int) -> None:
        path, self._neurons = as_path(path), as_size("neurons", neurons, 0, MAX_NEURONS)
        self._file = PartialFile(path, compression.by_name(path), is_flushed=True)
        weakref.finalize(self, self._file.abandon)
        self._file.write([HEADER.pack(self._neurons)])

    @property
    def neurons(self) -> int:
        return self._neurons

    def write(self, frames: ArrayLike | PackedSpikes) -> None:
        """Appends `[frames, neurons]`, or one frame. Bad input raises before any is written."""
        if not self._file.is_writable:
            raise ValueError(
                f"the writer of {self._file.target} is closed, or an earlier write failed"
            )
        values = _on_host(frames)
        if values.ndim not in (1, 2) or values.shape[-1] != self._neurons:
            raise ValueError(
                f"frames must have shape (frames, {self._neurons}), got {values.shape}"
            )
        self._file.write(_pieces(np.atleast_2d(values)))

    def close(self) -> None:
        """Puts the file in its place."""
        self._file.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        elif not self._file.is_closed:
            error.add_note(f"The frames written so far are in {self._file.interrupt(error)}")


def _pieces(values: np.ndarray) -> Iterator[memoryview]:
    """The bytes of whole frames. All are checked before the first is given."""
    if values.shape[1] == 0 and len(values):
        raise ValueError("a file cannot hold frames of no neurons")
    step = compression.PIECE_BYTES // (VALUE.itemsize * max(values.shape[1], 1)) + 1
    parts = [(first, values[first : first + step]) for first in range(0, len(values), step)]
    if values.dtype == np.float64:
        for first, part in parts:
            _check_fits(part, first)
    return (_as_stored(part).view(np.uint8).ravel().data for _, part in parts)


def _on_host(frames: Any) -> np.ndarray:
    array = as_array("frames", frames.unpack() if isinstance(frames, PackedSpikes) else frames)
    if (values := concrete(array)) is None:
        raise TypeError("frames must be concrete; write them outside jit, or in an io_callback")
    return values


def _as_stored(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(values, VALUE)


def _check_fits(part: np.ndarray, first: int) -> None:
    if (overflows := np.isinf(_as_stored(part)) & np.isfinite(part)).any():
        frame, neuron = np.argwhere(overflows)[0]
        raise ValueError(
            f"frames[{first + frame}, {neuron}] is {part[frame, neuron]}, which is beyond float32"
        )
