"""Two passes in NumPy float64."""

import numpy as np

from tests.support import assert_equal


def two_pass(snippets, ids, segments):
    """The count, the mean and the deviation."""
    snippets, ids = np.asarray(snippets).astype(np.float64), np.asarray(ids)
    is_kept = (ids >= 0) & (ids < segments)
    snippets, ids = snippets[is_kept], ids[is_kept].astype(int)
    count = np.bincount(ids, minlength=segments)
    mean, m2 = np.zeros((2, segments, *snippets.shape[1:]))
    divisor = np.maximum(count, 1).reshape(-1, *[1] * (snippets.ndim - 1))
    np.add.at(mean, ids, snippets)
    np.add.at(m2, ids, (snippets - (mean / divisor)[ids]) ** 2)
    return count, mean / divisor, np.sqrt(m2 / divisor)


def of_traces(traces, times, units, segments, before, after, channels=None):
    is_kept = (times >= before) & (times + after <= len(traces)) & (units >= 0) & (units < segments)
    times, units = times[is_kept], units[is_kept]
    windows = np.asarray(traces).astype(np.float64)[times[:, None] + np.arange(-before, after)]
    if channels is not None:
        own = channels[units][:, None]
        windows = np.where(own < 0, 0, np.take_along_axis(windows, own, axis=2))
    return two_pass(windows, units, segments)


def assert_moments(moments, expected, tolerance=1e-5):
    count, mean, deviation = expected
    assert_equal(moments.count, count)
    assert moments.mean.shape == moments.m2.shape == mean.shape
    np.testing.assert_allclose(
        moments.mean, mean, rtol=tolerance, atol=tolerance * deviation.max(initial=0)
    )
    np.testing.assert_allclose(moments.std(), deviation, rtol=tolerance, atol=tolerance * 0.1)
