"""A file beside its target, which it replaces when whole. Until then it is kept readable."""

import contextlib
import errno
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jax_ops._io import compression

# The longest that bytes wait before they are handed to the system.
FLUSH_SECONDS = 0.5


class PartialFile:
    def __init__(self, path: Path, codec: str | None, is_flushed: bool) -> None:
        self.target, self._is_flushed, self._process = _replaceable(path), is_flushed, os.getpid()
        # Short enough for any file system.
        self.path = self.target.with_name(f"{self.target.name[:50]}.{secrets.token_hex(4)}.partial")
        self._file = self.path.open("xb")
        self._compressor = compression.Compressor(self._file, codec)
        self._lock, self._has_failed = threading.RLock(), False
        self._timer: threading.Timer | None = None
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(self.target, self.path)

    @property
    def is_closed(self) -> bool:
        return self._file.closed

    @property
    def is_writable(self) -> bool:
        return not (self._file.closed or self._has_failed)

    def write(self, pieces: Iterable[Any]) -> None:
        for piece in pieces:
            with self._lock:
                if self._has_failed:
                    raise ValueError(f"a write failed, so the frames before it stay in {self.path}")
                self._has_failed = True
                self._compressor.write(piece)
                self._has_failed = False
                if self._is_flushed and self._timer is None:
                    self._timer = threading.Timer(FLUSH_SECONDS, self._flush)
                    self._timer.daemon = True
                    self._timer.start()

    def _flush(self) -> None:
        with self._lock:
            self._timer = None
            try:
                if self.is_writable:
                    self._compressor.flush()
            except OSError:  # The next call says so.
                self._has_failed = True

    def _end(self) -> None:
        with self._lock, self._file:
            if self._timer:
                self._timer.cancel()
            self._compressor.end()
            os.fsync(self._file.fileno())

    def finish(self) -> None:
        """Puts the file in its place."""
        if self.is_closed:
            return
        self._end()
        if self._has_failed:
            raise ValueError(f"a write failed, so the frames before it stay in {self.path}")
        # Some readers of bzip2 stop silently after its first stream.
        if self._compressor.codec == "bz2" and self._compressor.streams > 1:
            with self.path.open("rb") as file:
                write_whole(self.target, "bz2", compression.pieces(file, "bz2"))
            self.path.unlink()
        else:
            self.path.replace(self.target)

    def interrupt(self, error: BaseException | None) -> Path:
        """Ends it after an error, and says where it is. It never replaces an older file."""
        # A full disk would fail again here, and hide the first error.
        with contextlib.suppress(OSError, ValueError):
            if isinstance(error, KeyboardInterrupt) and not self.target.exists():
                self.finish()
                return self.target
            self._end()
        return self.path

    def abandon(self) -> None:
        """For a writer that was never closed."""
        if self.is_closed or os.getpid() != self._process:
            return
        # Set if an exception is ending the program, or was the last in an interactive session.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is None and not self._has_failed:
            return self.finish()
        print(f"The frames written so far are in {self.interrupt(error)}", file=sys.stderr)


def write_whole(path: Path, codec: str | None, pieces: Iterable[Any]) -> None:
    """If that fails, nothing is changed."""
    file = PartialFile(path, codec, is_flushed=False)
    try:
        file.write(pieces)
        file.finish()
    except BaseException:
        file.interrupt(None)
        file.path.unlink(missing_ok=True)
        raise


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
