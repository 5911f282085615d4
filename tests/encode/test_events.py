"""`bin_events` against NumPy."""

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.support import RUN_TIME_ERROR, assert_equal, raises_each

jitted = jax.jit(jo.bin_events, static_argnums=(2, 3, 4))


@pytest.mark.parametrize("bin_events", [jo.bin_events, jitted])
def test_a_padded_batch(rng, bin_events):
    ticks, units = rng.integers(1200, size=(3, 5000)), rng.integers(-2, 7, (3, 5000))
    times, expected = np.float32(np.where(units < 0, np.nan, ticks * 1e-3)), np.zeros((3, 300, 7))
    rows, _ = real = np.nonzero(units >= 0)
    np.add.at(expected, (rows, ticks[real] // 4, units[real]), 1)
    assert_equal(bin_events(times, units, 250, 7, 4e-3), expected[:, :250])


def test_the_types_of_the_heidelberg_digits_and_no_events():
    got = jo.bin_events(np.float16([0.5, 0.999]), np.uint16([699, 0]), 1000, 700, 1e-3)
    assert np.argwhere(got).tolist() == [[500, 699], [999, 0]]
    assert_equal(jo.bin_events([], [], 2, 3, 1), np.zeros((2, 3)))
    assert jitted(np.zeros(1), np.uint32([0]), 2, 0, 1.0).shape == (2, 0)


def test_a_traced_event_outside_the_grid_is_an_error():
    for time, unit, message in (-1.0, 0, "must not be negative"), (0.0, 2, "must be below 2"):
        with pytest.raises(RUN_TIME_ERROR, match=message):
            np.asarray(jitted(np.array([time]), np.array([unit]), 2, 2, 1.0))


test_errors = raises_each(
    {
        ValueError: {
            "must be below 2": lambda: jo.bin_events([0.0], [2], 2, 2, 1),
            "must not be negative": lambda: jo.bin_events([np.nan], [0], 2, 2, 1),
            "must share a shape": lambda: jo.bin_events([0.0], [0, 1], 2, 2, 1),
            "must be positive": lambda: jo.bin_events([0.0], [0], 2, 2, 0),
            "may be at most": lambda: jo.bin_events([0.0], [0], 2**20, 2**20, 1),
        },
        TypeError: {"units must be": lambda: jo.bin_events([0.0], [0.5], 2, 2, 1)},
    }
)
