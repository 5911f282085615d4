"""`.spire` recordings, against bytes that `struct` and the standard codecs make and read."""

import bz2
import gzip
import lzma
import os
import re
import struct
import threading
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from jax_ops.io import SpireReader, SpireWriter, read_spire, write_spire
from tests.support import peak_bytes, raises_each

CODECS = {"gzip": gzip, "xz": lzma, "bz2": bz2}
COMPRESS = {"plain": bytes} | {name: codec.compress for name, codec in CODECS.items()}
every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
every_form = pytest.mark.parametrize("compress", COMPRESS.values(), ids=COMPRESS)
every_suffix = pytest.mark.parametrize("suffix", ["", ".gz", ".xz", ".bz2"])
FRAMES = np.float32(np.random.default_rng(0).normal(size=(40, 7)))


def encoded(frames):
    values = np.ravel(frames).tolist()
    return struct.pack(">I", np.shape(frames)[1]) + struct.pack(f"<{len(values)}f", *values)


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (np.float32, np.shape(expected))
    assert got.tobytes() == np.float32(expected).tobytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.spire"


def test_the_format_is_pinned(path):
    saved = bytes.fromhex("00000002 0000803f 000020c0 00000000 0000807f")
    write_spire(path, [[1, -2.5], [0, np.inf]])
    assert path.read_bytes() == saved
    assert_same(read_spire(str(path)), [[1, -2.5], [0, np.inf]])


@pytest.mark.parametrize(
    ("suffix", "stream"),
    [
        *((suffix, lambda: zlib.decompressobj(31)) for suffix in (".gz", ".GZIP")),
        *((suffix, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)) for suffix in (".Xz", ".lzma")),
        (".BZ2", bz2.BZ2Decompressor),
    ],
)
def test_the_name_chooses_one_compressed_stream(tmp_path, suffix, stream):
    with SpireWriter(path := tmp_path / f"a.spire{suffix}", 7) as writer:
        for part in FRAMES[:9], FRAMES[9], FRAMES[:0], FRAMES[10:]:
            writer.write(part)
    stream = stream()
    assert stream.decompress(path.read_bytes()) == encoded(FRAMES)
    assert stream.eof and not stream.unused_data and list(tmp_path.iterdir()) == [path]


@every_form
@pytest.mark.parametrize("name", ["a.spire", "a.gz", "a.bz2"])
def test_the_content_tells_the_compression(tmp_path, compress, name):
    (tmp_path / name).write_bytes(compress(encoded(FRAMES)))
    assert_same(read_spire(tmp_path / name), FRAMES)


@every_form
@pytest.mark.parametrize("neurons", [0, 3, 0x1F8B0800, 0x425A6839, 0xFD377A58, 2**32 - 1])
def test_a_header_alone_is_valid_even_if_it_looks_compressed(path, compress, neurons):
    path.write_bytes(compress(struct.pack(">I", neurons)))
    assert read_spire(path).shape == (0, neurons)


@every_suffix
@given(shape=st.tuples(st.integers(0, 30), st.integers(1, 50)), count=st.integers(1, 40))
def test_every_bit_comes_back(tmp_path, suffix, shape, count):
    frames = np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32).view(np.float32)
    write_spire(path := tmp_path / f"a{suffix}", frames)
    with SpireReader(path) as reader:
        assert reader.neurons == shape[1]
        for first in range(0, shape[0] + count, count):
            assert_same(reader.read(count), frames[first : first + count])
    with SpireReader(path) as reader:
        assert [frame.tobytes() for frame in reader] == [frame.tobytes() for frame in frames]


def test_every_kind_of_array(path):
    spikes = FRAMES > 0
    for given_frames, expected in (
        (jnp.asarray(spikes, jnp.bfloat16), spikes),
        (jo.PackedSpikes(jo.pack_bits(spikes), 7), spikes),
        (spikes.astype(np.int64).tolist(), spikes),
        (FRAMES.astype(">f8").T[::-1], FRAMES.T[::-1]),
    ):
        write_spire(path, given_frames)
        assert path.read_bytes() == encoded(expected)
    assert read_spire(path).flags.writeable


@every_form
def test_a_file_cut_at_any_byte_gives_its_whole_frames(path, compress):
    whole, counts = compress(encoded(FRAMES[:6])), set()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        if compress is bytes and size % 28 == 4:
            assert_same(read_spire(path), FRAMES[: size // 28])
            continue
        if size == 4:  # Any four bytes are a header.
            continue
        with pytest.raises(ValueError, match=r"cut short|before its header") as error:
            read_spire(path)
        if found := re.search(r"in frame (\d+)", str(error.value)):
            frames = read_spire(path, allow_truncated=True)
            assert len(frames) == int(found[1])
            assert frames.tobytes() == FRAMES[: len(frames)].tobytes()
            assert compress is not bytes or len(frames) == (size - 4) // 28
            counts.add(len(frames))
    assert max(counts) == (5 if compress is bytes else 6)


def test_a_reader_reaches_the_cut_and_stays_there(path):
    path.write_bytes(encoded(FRAMES)[:-3])
    with SpireReader(path) as reader:
        assert_same(reader.read(30), FRAMES[:30])
        for _ in range(2):
            with pytest.raises(ValueError, match="in frame 39, which has 25 of its 28 bytes"):
                reader.read(30)
        assert_same(reader.read(9), FRAMES[30:39])


@every_codec
def test_a_changed_byte_never_changes_frames_unnoticed(path, codec):
    # Two streams that meet between frames, so that losing the second would leave a valid file.
    content = encoded(FRAMES[:4])
    whole = codec.compress(content[:60]) + codec.compress(content[60:])
    refused = 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            assert_same(read_spire(path), FRAMES[:4])
        except ValueError:
            refused += 1
    assert refused > 0.8 * len(whole)


@every_codec
def test_padded_streams_are_joined_and_other_trailing_bytes_refused(path, codec):
    content = encoded(FRAMES)
    joined = codec.compress(content[:2]) + bytes(1 << 17) + codec.compress(content[2:]) + bytes(4)
    path.write_bytes(joined)
    assert_same(read_spire(path), FRAMES)
    path.write_bytes(joined + b"and then some other words")
    with SpireReader(path, allow_truncated=True) as reader:
        for _ in range(2):
            with pytest.raises(ValueError, match="has damaged"):
                reader.read()


@every_form
def test_a_header_that_promises_gigabytes_takes_no_memory(path, compress):
    path.write_bytes(compress(b"\xff" * 100))

    def refuse():
        with pytest.raises(ValueError, match="in frame 0, which has 96 of its 17179869180 bytes"):
            read_spire(path)

    assert peak_bytes(refuse) < 2**24


def test_more_than_max_bytes_is_refused_before_it_is_held(path):
    def refuse(**options):
        with pytest.raises(ValueError, match="max_bytes"):
            read_spire(path, **options)

    path.write_bytes(struct.pack(">I", 1000))
    os.truncate(path, 4 + 4000 * 2_200_000)
    assert peak_bytes(refuse) < 2**23
    for neurons in 1000, 2**31:
        zeros = gzip.compress(bytes(4_000_000))
        path.write_bytes(gzip.compress(struct.pack(">I", neurons)) + zeros * 100)
        assert peak_bytes(lambda: refuse(max_bytes=2**21)) < 2**23
    path.write_bytes(encoded(FRAMES))
    assert_same(read_spire(path, max_bytes=FRAMES.nbytes), FRAMES)
    refuse(max_bytes=FRAMES.nbytes - 1)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_streaming_takes_little_memory_and_reading_whole_one_copy(tmp_path, suffix):
    path, spikes = tmp_path / f"a{suffix}", np.eye(4000, dtype=bool)

    def stream():
        with SpireReader(path) as reader:
            assert [frame.argmax() for frame in reader] == list(range(4000))

    assert peak_bytes(lambda: write_spire(path, spikes)) < 2**23
    assert peak_bytes(stream) < 2**23
    assert peak_bytes(lambda: read_spire(path)) < 1.25 * 4 * spikes.size


def test_reading_from_a_pipe(path):
    os.mkfifo(path)
    sender = threading.Thread(target=path.write_bytes, args=[gzip.compress(encoded(FRAMES))])
    sender.start()
    assert_same(read_spire(path), FRAMES)
    sender.join()


def test_a_full_disk_leaves_the_old_file(tmp_path, python):
    names = "a", "a.gz", "a.xz", "a.bz2"
    for name in names:
        (tmp_path / name).write_bytes(b"old")
    code = f"""
        import os, resource, numpy as np, pytest, jax_ops as jo
        os.chdir({str(tmp_path)!r})
        frames = np.random.default_rng(0).random((300, 1000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for name in {names}:
            before = set(os.listdir())
            with pytest.raises(OSError, match="too large"):
                jo.io.write_spire(name, frames)
            assert set(os.listdir()) == before
            writer = jo.io.SpireWriter(name, 1000)
            for step in lambda: writer.write(frames), lambda: writer.write([]), writer.close:
                with pytest.raises((OSError, ValueError), match="too large|failed"):
                    step()
    """
    result = python(code=code)
    assert result.returncode == 0, result.stderr
    assert {(tmp_path / name).read_bytes() for name in names} == {b"old"}


@every_suffix
def test_an_interrupted_writer_keeps_its_frames_and_the_old_file(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt) as error, SpireWriter(path, 7) as writer:
        writer.write(FRAMES)
        raise KeyboardInterrupt
    (partial,) = tmp_path.glob("*.partial")
    assert path.read_bytes() == b"old" and str(partial) in error.value.__notes__[0]
    assert_same(read_spire(partial), FRAMES)


def test_refused_frames_leave_no_trace(path):
    late = np.zeros((100_000, 7))
    late[-1, 2] = 1e39
    with SpireWriter(path, 7) as writer:
        for frames, message in (
            (late, r"frames\[99999, 2\] is 1e\+39"),
            (FRAMES.T, r"\(frames, 7\)"),
        ):
            with pytest.raises(ValueError, match=message):
                writer.write(frames)
        writer.write(FRAMES)
    with pytest.raises(ValueError, match="beyond float32"):
        write_spire(path, late)
    assert path.read_bytes() == encoded(FRAMES) and list(path.parent.iterdir()) == [path]
    with pytest.raises(ValueError, match="is closed"):
        writer.write(FRAMES)


def test_a_link_and_a_mode_are_kept(tmp_path):
    target, link = tmp_path / ("é" * 120), tmp_path / "link.gz"
    target.touch(0o600)
    link.symlink_to(target)
    write_spire(link, FRAMES)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert gzip.decompress(target.read_bytes()) == encoded(FRAMES)


def test_paths_and_files_that_cannot_be_recordings(tmp_path, path):
    os.mkfifo(tmp_path / "pipe")
    for place in tmp_path, tmp_path / "pipe":
        with pytest.raises(ValueError, match="must name a regular file"):
            write_spire(place, FRAMES)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        write_spire(tmp_path / "missing" / "a", FRAMES)
    with pytest.raises(ValueError, match="frames of no neurons"):
        write_spire(path, np.zeros((3, 0)))
    path.write_bytes(bytes(8))
    with pytest.raises(ValueError, match="header says there are no neurons"):
        read_spire(path)


def test_a_star_import_does_not_hide_the_standard_io():
    exec("from jax_ops import *", names := {})
    assert "CSR" in names and "io" not in names


test_errors = raises_each(
    {
        ValueError: {
            "shape (frames, neurons), got (3,)": lambda: write_spire("a", [1, 2, 3]),
            "neurons must be from 0 to 4294967295": lambda: SpireWriter("a", 2**32),
            "max_bytes must be from 0": lambda: read_spire("a", max_bytes=-1),
        },
        TypeError: {
            "path must be a string or a path, got int": lambda: read_spire(0),
            "got dtype complex": lambda: write_spire("a", [[1j]]),
            "frames must be concrete": lambda: jax.jit(lambda x: write_spire("a", x))(FRAMES),
        },
    }
)
