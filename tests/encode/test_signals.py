"""The rate, latency and delta encoders."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.support import assert_equal, raises_each

KEY = jax.random.key(0)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_rate_code_fires_independently_at_its_rate(dtype):
    x, steps = np.array([[0, 2**-10, 0.25], [0.25, 0.75, 1]], dtype), 100_000
    train = np.asarray(jo.rate_code(KEY, x, steps))
    assert (train.shape, train.dtype) == ((steps, 2, 3), np.int8)
    p = x.astype(np.float64)
    assert (abs(train.mean(axis=0) - p) <= 4 * np.sqrt(p * (1 - p) / steps)).all()
    assert abs(np.corrcoef(train[:, 0, 2], train[:, 1, 0])[0, 1]) < 4 / np.sqrt(steps)
    assert_equal(jax.jit(jo.rate_code, static_argnums=2)(KEY, x, steps), train)


def test_latency_code_fires_once_and_sooner_for_more():
    train = jo.latency_code([[1.0, 0.7], [0.01, 0.0]], 11)
    assert train.dtype == np.int8
    assert np.argwhere(train).tolist() == [[0, 0, 0], [3, 0, 1], [10, 1, 0]]


def test_a_nan_among_millions_of_intensities_is_found():
    with pytest.raises(ValueError, match=r"x\[7\] is nan"):
        jo.latency_code(jnp.zeros(1 << 22).at[7].set(np.nan), 2)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((100,), np.float64), ((37, 3, 700), np.float32), ((20, 5), np.float16), ((0, 2), np.float32)],
)
def test_delta_code_equals_a_loop(rng, x64, lowering, shape, dtype):
    x = rng.normal(size=shape).cumsum(axis=0).astype(dtype)
    real = np.promote_types(dtype, np.float32)
    threshold = rng.uniform(0.5, 2, shape[1:][-1:]).astype(real)
    level, expected = x[:1].astype(real).sum(axis=0), np.zeros(shape, np.int8)
    for step, value in enumerate(x):
        expected[step] = np.sign(value - level) * (abs(value - level) >= threshold)
        level = level + expected[step] * threshold
    assert_equal(jo.delta_code(x, threshold), expected)


def test_delta_code_follows_a_slow_signal():
    x = np.sin(np.linspace(0, 20, 2000)) + 3
    assert abs(x[0] + 0.1 * np.cumsum(np.asarray(jo.delta_code(x, 0.1))) - x).max() < 0.1


test_errors = raises_each(
    {
        ValueError: {
            "x[1] is 255, but must be from 0 to 1": lambda: jo.rate_code(KEY, [0, 255], 5),
            "x[0] is nan, but must be from": lambda: jo.latency_code([np.nan], 5),
            "steps must be from 1": lambda: jo.latency_code([1.0], -1),
            "x must have time as its first axis": lambda: jo.delta_code(1.0, 1.0),
            "x[1] is inf, but must be finite": lambda: jo.delta_code([0, np.inf], 1.0),
            "threshold is 0.0, but must be positive": lambda: jo.delta_code([1.0], 0.0),
            "a step of x, (2,), got (3,)": lambda: jo.delta_code(np.ones((3, 2)), np.ones(3)),
        }
    }
)
