"""Writes `.spire` files. Frames go to a file beside the target, which replaces it when whole."""

import contextlib
import errno
import os
import secrets
import shutil
from pathlib import Path
from typing import Any, Self

import numpy as np
from jax.typing import ArrayLike

from jax_ops._arrays import as_array, as_size, concrete
from jax_ops._io import compression
from jax_ops._io.layout import HEADER, MAX_NEURONS, VALUE, PathLike, as_path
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
    writer = SpireWriter(path, values.shape[1])
    try:
        writer.write(values)
        writer.close()
    except BaseException:
        writer._discard()
        raise


class SpireWriter:
    """Writes a recording a part at a time. Use it in a `with` block, or call `close`.

    Until it is closed, frames go to a file `NAME.*.partial` beside `path`. If the block raises or
    the process dies, that file stays with the frames so far, and `path` is left as it was.
    """

    __module__ = "jax_ops.io"

    def __init__(self, path: PathLike, neurons: int) -> None:
        path, self._neurons = as_path(path), as_size("neurons", neurons, 0, MAX_NEURONS)
        self._target = _replaceable(path)
        # Short enough for any file system.
        name = f"{self._target.name[:50]}.{secrets.token_hex(4)}.partial"
        self._partial, self._is_whole = self._target.with_name(name), True
        self._file = self._stream = self._partial.open("xb")
        try:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(self._target, self._partial)
            self._stream = compression.compressing(self._file, compression.by_name(path))
            self._stream.write(HEADER.pack(self._neurons))
        except BaseException:
            self._discard()
            raise

    @property
    def neurons(self) -> int:
        return self._neurons

    def write(self, frames: ArrayLike | PackedSpikes) -> None:
        """Appends `[frames, neurons]`, or one frame. Bad input raises before any is written."""
        if self._file.closed or not self._is_whole:
            raise ValueError(f"the writer of {self._target} is closed, or an earlier write failed")
        values = _on_host(frames)
        if values.ndim not in (1, 2) or values.shape[-1] != self._neurons:
            raise ValueError(
                f"frames must have shape (frames, {self._neurons}), got {values.shape}"
            )
        values = np.atleast_2d(values)
        if self._neurons == 0 and len(values):
            raise ValueError("a file cannot hold frames of no neurons")
        step = compression.PIECE_BYTES // (VALUE.itemsize * max(self._neurons, 1)) + 1
        parts = [(first, values[first : first + step]) for first in range(0, len(values), step)]
        if values.dtype == np.float64:
            for first, part in parts:
                _check_fits(part, first)
        self._is_whole = False
        for _, part in parts:
            self._stream.write(_as_stored(part).view(np.uint8).ravel().data)
        self._is_whole = True

    def close(self) -> None:
        """Puts the file in its place."""
        if self._file.closed:
            return
        self._end()
        if not self._is_whole:
            raise ValueError(f"a write failed, so the frames before it stay in {self._partial}")
        self._partial.replace(self._target)

    def _end(self) -> None:
        with self._file:
            if self._stream is not self._file:
                self._stream.close()
            self._file.flush()
            os.fsync(self._file.fileno())

    def _end_after_failure(self) -> None:
        """A full disk would fail again here, and hide the first error."""
        if not self._file.closed:
            with contextlib.suppress(OSError):
                self._end()

    def _discard(self) -> None:
        self._end_after_failure()
        self._partial.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        elif not self._file.closed:
            self._end_after_failure()
            error.add_note(f"The frames written so far are in {self._partial}")


def _replaceable(path: Path) -> Path:
    """The file that `path` leads to. Renaming would not notice what opening it would."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", str(target.parent))
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a regular file, but {path} is a folder, pipe or device")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    return target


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
