"""Compression of a whole file: chosen by its name for writing, and by its content for reading.

Codecs are imported when needed, since Python may be built without some.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

PIECE_BYTES = 1 << 20
SIGNATURE_BYTES = 10
# An xz header may ask for gigabytes. The highest preset needs 65 MiB.
_MOST_XZ_MEMORY = 1 << 30

_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".xz": "xz", ".lzma": "xz", ".bz2": "bz2"}
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "xz": rb"\xfd7zXZ\x00",
    # Followed by the mark of a block, or of the end.
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}


class DamagedStream(Exception):
    pass


def by_name(path: Path) -> str | None:
    return _BY_SUFFIX.get(path.suffix.lower())


def by_content(start: bytes) -> str | None:
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, start)), None)


class Compressor:
    """Writes to a file, which it never closes."""

    def __init__(self, file: IO[bytes], codec: str | None) -> None:
        self._file, self.codec = file, codec
        self._stream: Any = None
        self.streams = 0

    def write(self, data: Any) -> None:
        if self.codec and self._stream is None:
            self._stream, self.streams = _new_stream(self.codec), self.streams + 1
        self._file.write(self._stream.compress(data) if self.codec else data)

    def flush(self) -> None:
        """Hands all so far to the system. Only gzip can do that without ending its stream."""
        if self.codec != "gzip" or self._stream is None:
            return self.end()
        import zlib

        self._file.write(self._stream.flush(zlib.Z_SYNC_FLUSH))
        self._file.flush()

    def end(self) -> None:
        stream, self._stream = self._stream, None
        self._file.write(b"" if stream is None else stream.flush())
        self._file.flush()


def _new_stream(codec: str) -> Any:
    if codec == "gzip":
        import zlib

        return zlib.compressobj(6, wbits=16 + zlib.MAX_WBITS)
    if codec == "xz":
        import lzma

        return lzma.LZMACompressor()
    import bz2

    return bz2.BZ2Compressor()


def pieces(file: IO[bytes], codec: str | None) -> Iterator[bytes]:
    """The content. A stream that is cut short gives all it holds, and then raises `EOFError`."""
    if codec == "gzip":
        import gzip
        import zlib

        try:
            yield from iter(partial(gzip.GzipFile("", "rb", fileobj=file).read1, PIECE_BYTES), b"")
        except (gzip.BadGzipFile, zlib.error) as error:
            raise DamagedStream(error) from None
    elif codec == "xz":
        import lzma

        start = partial(lzma.LZMADecompressor, lzma.FORMAT_XZ, _MOST_XZ_MEMORY)
        yield from _of_streams(file, start, lzma.LZMAError)
    elif codec == "bz2":
        import bz2

        yield from _of_streams(file, bz2.BZ2Decompressor, OSError)
    else:
        yield from iter(partial(file.read, PIECE_BYTES), b"")


# `LZMAFile` and `BZ2File` would silently end at a later stream that is damaged or follows padding.
def _of_streams(
    file: IO[bytes], start: Callable[[], Any], damage: type[Exception]
) -> Iterator[bytes]:
    read, data = partial(file.read, 1 << 16), b""
    while data := data or read():
        if not (data := data.lstrip(b"\0")):
            continue
        stream = start()
        while not stream.eof:
            if stream.needs_input and not (data := data or read()):
                raise EOFError
            try:
                piece, data = stream.decompress(data, PIECE_BYTES), b""
            except damage as error:
                raise DamagedStream(error) from None
            yield piece
        data = stream.unused_data
