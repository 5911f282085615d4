"""Reads `.spire` files. Memory is taken as bytes arrive, never on the word of a header."""

import os
import sys
from collections.abc import Iterator
from typing import Self

import numpy as np

from jax_ops._arrays import as_flag, as_size
from jax_ops._io import compression
from jax_ops._io.layout import HEADER, VALUE, PathLike, as_path

MAX_BYTES = 2**33


def read_spire(
    path: PathLike, *, allow_truncated: bool = False, max_bytes: int = MAX_BYTES
) -> np.ndarray:
    """A whole recording, as float32 `[frames, neurons]`. The options are those of `SpireReader`."""
    with SpireReader(path, allow_truncated=allow_truncated, max_bytes=max_bytes) as reader:
        return reader.read()


class SpireReader:
    """Reads a recording a part at a time. Use it in a `with` block. Iterating gives single frames.

    Compression is told from the content. Its checksums may lie at the end, so damage can raise
    `ValueError` after earlier frames were returned.

    Args:
        allow_truncated: Whether a file that is cut short just ends with its last whole frame.
            Otherwise that raises `ValueError`.
        max_bytes: The most that one `read` may return. A small compressed file can hold more than
            fits in memory.
    """

    __module__ = "jax_ops.io"

    def __init__(
        self, path: PathLike, *, allow_truncated: bool = False, max_bytes: int = MAX_BYTES
    ) -> None:
        self._path, self._allow_truncated = (
            as_path(path),
            as_flag("allow_truncated", allow_truncated),
        )
        self._max_bytes = as_size("max_bytes", max_bytes, 0, sys.maxsize)
        self._waiting, self._frames_read, self._is_cut = bytearray(), 0, False
        self._failure: str | None = None
        self._file = self._path.open("rb")
        try:
            self._read_header()
        except BaseException:
            self.close()
            raise

    def _read_header(self) -> None:
        start = self._file.peek(compression.SIGNATURE_BYTES)[: compression.SIGNATURE_BYTES]
        size, self._codec = os.fstat(self._file.fileno()).st_size, compression.by_content(start)
        # The header of about 529 million neurons reads as gzip's signature.
        if self._codec and compression.by_name(self._path) is None and len(start) >= HEADER.size:
            frame_bytes = HEADER.unpack_from(start)[0] * VALUE.itemsize
            self._codec = self._codec if (size - HEADER.size) % frame_bytes else None
        self._known_bytes = 0 if self._codec else size - HEADER.size
        self._pieces = compression.pieces(self._file, self._codec)
        self._fill(HEADER.size + 1)
        if len(self._waiting) < HEADER.size:
            raise ValueError(f"{self._path} ends before its header of {HEADER.size} bytes does")
        (self._neurons,) = HEADER.unpack_from(self._waiting)
        del self._waiting[: HEADER.size]
        if self._neurons == 0 and self._waiting:
            raise ValueError(f"{self._path} has data, but its header says there are no neurons")

    @property
    def neurons(self) -> int:
        return self._neurons

    def read(self, frames: int | None = None) -> np.ndarray:
        """The next `frames` frames, or all that are left. Only the end of the file gives fewer."""
        if self._file.closed:
            raise ValueError(f"the reader of {self._path} is closed")
        frames = sys.maxsize if frames is None else as_size("frames", frames, 0, sys.maxsize)
        frame_bytes = max(self._neurons, 1) * VALUE.itemsize
        known = min(frames, self._known_bytes // frame_bytes - self._frames_read)
        self._check_size(known * frame_bytes)
        self._fill(min(frames * frame_bytes, self._max_bytes + 1))
        self._check_size(min(frames * frame_bytes, len(self._waiting)))

        whole = min(frames, len(self._waiting) // frame_bytes)
        rest = len(self._waiting) - whole * frame_bytes
        if whole < frames and (rest or self._is_cut) and not self._allow_truncated:
            raise ValueError(
                f"{self._path} is cut short in frame {self._frames_read + whole}, which has {rest} "
                f"of its {frame_bytes} bytes; allow_truncated=True reads the frames before it"
            )
        self._frames_read += whole
        values = np.frombuffer(self._take(whole * frame_bytes), VALUE)
        return values.astype(np.float32, copy=False).reshape(whole, self._neurons)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise ValueError(
                f"these frames of {self._path} take more than max_bytes={self._max_bytes}; "
                "raise it, or read fewer at a time with SpireReader"
            )

    def _fill(self, size: int) -> None:
        """Has `size` bytes waiting, unless the content ends."""
        if self._failure:
            raise ValueError(self._failure)
        try:
            while len(self._waiting) < size:
                self._waiting += next(self._pieces)
        except StopIteration:
            pass
        except EOFError:
            self._is_cut = True
        except compression.DamagedStream as error:
            self._failure = f"{self._path} has damaged {self._codec} data: {error}"
            raise ValueError(self._failure) from None
        except BaseException:
            # A piece may be lost, and the next read would take that for the end.
            self._failure = f"an earlier read of {self._path} failed; open it again"
            raise

    def _take(self, size: int) -> bytearray:
        """Copies whichever is smaller: those bytes, or the rest."""
        if 2 * size < len(self._waiting):
            taken = self._waiting[:size]
            del self._waiting[:size]
        else:
            taken, self._waiting = self._waiting, self._waiting[size:]
            del taken[size:]
        return taken

    def __iter__(self) -> Iterator[np.ndarray]:
        while len(frames := self.read(1)):
            yield frames[0]

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
