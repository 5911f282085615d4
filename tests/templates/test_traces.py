"""`spike_templates`, and its example."""

import re
import sys
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_ops as jo
from examples import templates
from tests.support import assert_close, assert_equal, raises_each, run_example
from tests.templates.reference import assert_moments, of_traces, two_pass


def recording(rng, width, dtype=np.float32, samples=3000, spikes=5000):
    """With spikes at and past both ends, and half of them in unit 1."""
    times = np.concatenate(
        [np.arange(-3, 20), samples - np.arange(-3, 20), rng.integers(samples, size=spikes)]
    )
    units = np.where(rng.random(len(times)) < 0.5, 1, rng.integers(-1, 7, len(times)))
    return rng.normal(5000, 30, (samples, width)).astype(dtype), times, units


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize(
    ("width", "columns"), [(1, None), (12, None), (12, 4), (700, None), (7, 3)]
)
def test_templates_equal_those_of_snippets(rng, dtype, width, columns):
    traces, times, units = recording(rng, width, dtype, spikes=5000 if width < 100 else 200)
    channels = columns and rng.integers(-1, width, (5, columns))
    moments = jo.spike_templates(traces, times, units, 5, 4, 9, channels)
    assert_moments(moments, of_traces(traces, times, units, 5, 4, 9, channels))


def test_lists_of_channels_may_differ_in_length(rng):
    traces, times, units = recording(rng, 5, spikes=50)
    moments = jo.spike_templates(traces, times, units, 3, 0, 2, [[4, 0], [2], []])
    assert_moments(
        moments, of_traces(traces, times, units, 3, 0, 2, np.array([[4, 0], [2, -1], [-1, -1]]))
    )


def test_traced_values_out_of_range_are_dropped():
    traces, huge = np.arange(12, dtype=np.float32).reshape(6, 2), 2**31 - 1
    run = jax.jit(lambda t, u, c: jo.spike_templates(traces, t, u, 1, 1, 1, c))
    times, units = np.int32([2, huge, -huge - 1, 6, 3, 3]), np.int32([0, 0, 0, 0, huge, -huge])
    moments = run(times, units, np.int32([[1, 2, -5, huge]]))
    assert_equal(moments.count, [1])
    assert_equal(moments.mean, [[[3, 0, 0, 0], [5, 0, 0, 0]]])


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize(
    ("samples", "times"), [(0, [0]), (3, [1, 2]), (50, []), (50, [2**32 + 20])]
)
def test_no_window_fits(samples, times, align):
    moments = jo.spike_templates(
        np.ones((samples, 3)), times, [0] * len(times), 2, 2, 2, align=align
    )
    assert_moments(moments, (np.zeros(2), *np.zeros((2, 2, 4, 3))))


def test_batch_axes_broadcast(rng):
    traces = rng.standard_normal((2, 1, 40, 3), np.float32)
    times, units = rng.integers(40, size=(3, 30)), rng.integers(2, size=(3, 30))
    moments = jo.spike_templates(traces, times, units, 2, 2, 3)
    for i, j in np.ndindex(2, 3):
        own = jax.tree.map(lambda x: np.asarray(x)[i, j], moments)  # noqa: B023
        assert_moments(own, of_traces(traces[i, 0], times[j], units[j], 2, 2, 3))


def test_snippets_are_never_held(rng):
    traces, times = (
        jax.ShapeDtypeStruct((10**6, 384), np.int16),
        jax.ShapeDtypeStruct((10**6,), np.int32),
    )
    run = jax.jit(lambda x, t: jo.spike_templates(x, t, t % 300, 300, 30, 60, align=True))
    snippet_bytes = 10**6 * 90 * 384 * 2
    assert (
        run.lower(traces, times).compile().memory_analysis().temp_size_in_bytes
        < snippet_bytes / 100
    )


def resampled(traces, time, channel, before, after):
    early, middle, late = traces[time - 1 : time + 2, channel]
    curve = np.polyfit([-1, 0, 1], [early, middle, late], 2)
    shift = np.clip(-curve[1] / (2 * curve[0]), -0.5, 0.5) if early + late != 2 * middle else 0
    distances = np.arange(-4, 5) - shift
    taps = np.sinc(distances) * np.cos(np.pi * distances / 9) ** 2
    return [taps @ traces[t - 4 : t + 5] / taps.sum() for t in range(time - before, time + after)]


@pytest.mark.parametrize(
    ("width", "dtype", "columns"), [(8, np.int16, None), (3, np.float32, None), (8, np.float32, 2)]
)
def test_aligned_templates_equal_numpy(rng, width, dtype, columns):
    traces, times, units = recording(rng, width, dtype, samples=300, spikes=200)
    peaks, channels = (
        rng.integers(width, size=5),
        columns and rng.integers(width, size=(5, columns)),
    )
    moments = jo.spike_templates(traces, times, units, 5, 2, 3, channels, align=peaks)
    is_kept = (times >= 6) & (times <= 293) & (units >= 0) & (units < 5)
    times, units = times[is_kept], units[is_kept]
    pairs = zip(times, peaks[units], strict=True)
    windows = np.array([resampled(np.float64(traces), *pair, 2, 3) for pair in pairs])
    if columns:
        windows = np.take_along_axis(windows, channels[units][:, None], axis=2)
    assert_moments(moments, two_pass(windows, units, 5))


@pytest.mark.parametrize("channels", [None, [[0, 2], [2, 1]]])
def test_alignment_finds_the_peak_channel_and_removes_jitter(rng, channels):
    times, units = 50 * np.arange(1, 201), np.arange(200) % 2
    wave, gains = lambda t: -100 * np.exp(-((t / 3) ** 2)), np.array([[0, 0, 1], [0, 1, 0]])
    waves = wave(np.arange(10_100)[:, None] - times - rng.uniform(-0.5, 0.5, 200))
    traces = waves @ gains[units] + [9000, 0, -300]
    plain, aligned = (
        jo.spike_templates(traces, times, units, 2, 8, 8, channels, align=x) for x in (False, True)
    )
    assert plain.std().max() > 7 and aligned.std().max() < 0.4
    np.testing.assert_allclose(aligned.mean[1, :, 1], wave(np.arange(-8, 8)), atol=0.3)


def test_aligned_templates_have_exact_derivatives(rng, x64):
    traces = rng.normal(0, 0.3, (40, 2))
    times, units = np.array([8, 15, 22, 30, 1]), np.array([0, 1, 0, 0, 1])
    traces[times] += 3
    moments = lambda x: jo.spike_templates(x, times, units, 2, 1, 2, align=[1, 0])
    check_grads(jax.jit(lambda x: moments(x).mean + moments(x).m2), [jnp.asarray(traces)], order=2)
    assert_close(jax.jit(jax.vmap(moments))(np.stack([-traces, traces])).m2[1], moments(traces).m2)


@pytest.mark.filterwarnings("ignore")
def test_centred_floats_agree_with_spikeinterface():
    core = pytest.importorskip("spikeinterface.core")
    recorded, sorting = core.generate_ground_truth_recording([3.0], 30_000.0, 8, 5, seed=1)
    spikes = sorting.to_spike_vector()
    spikes = spikes[(spikes["sample_index"] >= 30) & (spikes["sample_index"] < 90_000 - 60)]
    mean, deviation = core.estimate_templates_with_accumulator(
        recorded,
        spikes,
        sorting.unit_ids,
        30,
        60,
        return_in_uV=False,
        return_std=True,
        progress_bar=False,
    )
    moments = jo.spike_templates(
        recorded.get_traces(), spikes["sample_index"], spikes["unit_index"], 5, 30, 60
    )
    assert moments.count.min() > 20
    assert_close((moments.mean, moments.std()), (mean, deviation), 1e-3)


@pytest.mark.parametrize("peaks", [None, np.arange(5) % 3])
@pytest.mark.parametrize("length", [7, 333])
def test_streaming_loses_no_spike_at_the_edge_of_a_chunk(rng, tmp_path, peaks, length):
    traces = rng.integers(-2000, 2000, (20 * length // 7 + 40, 3), np.int16)
    traces.tofile(tmp_path / "a.bin")
    times = rng.permutation(np.arange(-5, len(traces) + 5))
    moments = templates.stream(
        tmp_path / "a.bin", 3, times, times % 5, 4, 9, peaks=peaks, chunk_samples=length
    )
    whole = jo.spike_templates(
        traces, times, times % 5, 5, 4, 9, align=False if peaks is None else peaks
    )
    assert moments.count.sum() == len(traces) - (12 if peaks is None else 20)
    assert_moments(moments, (whole.count, np.asarray(whole.mean), np.asarray(whole.std())))


def test_streaming_memory_does_not_grow_with_the_recording(python, tmp_path):
    code = f"""
        import pathlib, resource, numpy as np
        from examples.templates import stream
        path = pathlib.Path({str(tmp_path / "a.bin")!r})
        for chunks in 10, 200:
            with path.open("wb") as file:
                file.truncate(chunks * 2**22)
            times = np.arange(0, chunks * 2**15, 64)
            stream(path, 64, times, times % 3, chunk_samples=2**15)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    short, long = map(int, python(code=code).stdout.split())
    unit = 1 if sys.platform == "darwin" else 1000
    assert (long - short) * unit < 100e6  # bytes, of 800e6 more in the file


@pytest.mark.skipif(not find_spec("spikeinterface"), reason="needs spikeinterface")
def test_the_example_generates_a_recording(python, tmp_path):
    run = python(templates.__file__, "--align", "--plot", tmp_path / "a.png")
    assert re.search(r"5,\d+ spikes of 12 units", run.stdout), run.stderr
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Runs it on files as Kilosort saves them, once a test has changed any."""
    monkeypatch.chdir(tmp_path)
    np.arange(2000, dtype=np.int16).tofile("a.bin")
    np.save("times.npy", np.uint64([[500], [100], [999], [2**63 + 500]]))
    np.save("units.npy", np.int32([70, 3, 3, 3]))
    options = "a.bin --channels 2 --times times.npy --units units.npy"
    return lambda: run_example(templates, monkeypatch, capsys, *options.split())


def test_the_example_reads_a_sorters_files(example):
    assert "2 spikes of 2 units; 2 left the recording" in example()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", b"123456", "6 bytes are not whole samples of 2"),
        ("a.bin", b"", "0 bytes"),
        ("times.npy", b"100\n200\n", "cannot read times.npy"),
        ("times.npy", np.ones(4), "must hold a list of integers"),
        ("times.npy", np.array(3), "must hold a list of integers"),
        ("units.npy", np.arange(3), "4 times, but 3 units"),
    ],
)
def test_the_example_refuses_bad_files(example, tmp_path, capsys, name, content, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        np.save(name, content)
    with pytest.raises(SystemExit):
        example()
    assert message in capsys.readouterr().err


def call(traces=np.ones((9, 2)), times=(4,), after=1, **options):  # noqa: B008
    return jo.spike_templates(traces, times, [0], 1, 1, after, **options)


test_errors = raises_each(
    {
        ValueError: {
            "traces must have shape (..., samples, channels)": lambda: call(np.ones(9)),
            "units must have the shape of times": lambda: call(times=[1, 2]),
            "must broadcast": lambda: jo.spike_templates(
                np.ones((2, 9, 1)), *[[[0]] * 3] * 2, 1, 1, 1
            ),
            "after must be from 0": lambda: call(after=-1),
            "the mean may have": lambda: call(after=2**30),
            "channels[0, 1] is 2, but must be one of 2 channels": lambda: call(channels=[[0, 2]]),
            "a list of channels for each of 1 units": lambda: call(channels=[0]),
            "align[0] is 5": lambda: call(align=[5]),
            "after must be at least 1": lambda: call(after=0, align=True),
        },
        TypeError: {
            "times must be integers": lambda: call(times=[4.0]),
            "channels must be integers": lambda: call(channels=np.ones((1, 2), bool)),
        },
    }
)
