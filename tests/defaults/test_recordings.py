"""A recording that is interrupted, killed or left open keeps its frames."""

import bz2
import pickle
import signal
import time

import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from jax_ops.io import SpireWriter, read_spire
from tests.defaults.networks import fan, row
from tests.sim.networks import assert_identical
from tests.support import assert_equal

SUFFIXES = "", ".gz", ".xz", ".bz2"
FRAMES = np.arange(200_000, dtype=np.float32).reshape(-1, 2)


def leave_open(python, folder, ending):
    code = f"""
        import os, signal, time, numpy as np, jax_ops as jo
        writers = [jo.io.SpireWriter({str(folder)!r} + "/a" + suffix, 2) for suffix in {SUFFIXES}]
        for part in np.arange(200_000).reshape(100, -1, 2):
            for writer in writers:
                writer.write(part)
        {ending}
    """
    return python(code=code)


def test_a_writer_that_is_left_open_is_closed_at_exit(python, tmp_path):
    assert leave_open(python, tmp_path, "").returncode == 0
    assert len(list(tmp_path.iterdir())) == len(SUFFIXES)
    for suffix in SUFFIXES:
        assert_equal(read_spire(tmp_path / f"a{suffix}"), FRAMES)


def test_a_program_that_fails_keeps_its_frames_and_the_old_file(python, tmp_path):
    (tmp_path / "a.gz").write_bytes(b"old")
    stderr = leave_open(python, tmp_path, "1 / 0").stderr
    (partial,) = tmp_path.glob("a.gz.*")
    assert (tmp_path / "a.gz").read_bytes() == b"old" and str(partial) in stderr
    assert_equal(read_spire(partial), FRAMES)


def test_a_killed_process_leaves_its_frames(python, tmp_path):
    result = leave_open(python, tmp_path, "time.sleep(2); os.kill(os.getpid(), signal.SIGKILL)")
    assert result.returncode == -signal.SIGKILL and len(list(tmp_path.iterdir())) == len(SUFFIXES)
    for path in tmp_path.iterdir():
        assert_equal(read_spire(path, allow_truncated=True), FRAMES)


def test_a_long_recording_still_ends_as_one_bzip2_stream(tmp_path):
    with SpireWriter(path := tmp_path / "a.bz2", 2) as writer:
        writer.write(FRAMES[:9])
        deadline = time.monotonic() + 30
        while not any(partial.stat().st_size for partial in tmp_path.iterdir()):
            assert time.monotonic() < deadline, "nothing was flushed"
            time.sleep(0.05)
        writer.write(FRAMES[9:])
    assert bz2.BZ2Decompressor().decompress(path.read_bytes())[4:] == FRAMES.tobytes()
    assert list(tmp_path.iterdir()) == [path]


def test_ctrl_c_leaves_a_streamed_run_under_its_name(tmp_path, on_ctrl_c):
    on_ctrl_c(signal.default_int_handler)
    network, path = fan(row([1.0, 2.0])), tmp_path / "v.spire.gz"
    probe = sim.Trace(network.populations[1])
    with pytest.raises(sim.Interrupted) as caught, jo.io.SpireWriter(path, 2) as writer:
        write = lambda state, v: (writer.write(v), signal.raise_signal(signal.SIGINT))
        network.simulate(network.init(), 10**6, probe, on_chunk=write, progress=False)
    assert_equal(read_spire(path), np.outer(np.arange(caught.value.steps), [1, 2]))


def test_an_interruption_can_be_pickled():
    state = fan(row([1.0])).init()
    loaded = pickle.loads(pickle.dumps(sim.Interrupted(state, [np.ones(2)], 7)))
    assert_identical((loaded.state, loaded.records, loaded.steps), (state, [np.ones(2)], 7))


def test_records_that_were_handed_over_are_not_returned():
    network = fan(row([1.0]))
    sources = network.populations[0]
    record = sim.Spikes(sources), sim.Trace(sources), sim.Counts(sources)
    _, kept = network.simulate(network.init(), 9, record, on_chunk=lambda *_: 0, progress=False)
    assert kept == (None, None, [9])
