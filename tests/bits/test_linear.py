"""The layer on signs, and the example that trains with it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from examples import binary_net
from tests.support import assert_equal, raises_each, run_example


def sign(x):
    return np.where(np.float64(x) > 0, 1.0, -1.0)


def operands(rng, x_dtype=np.float32, w_dtype=np.float32):
    """With zeros, and with values on both sides of the derivative's edge and on it."""
    x, w = (rng.integers(-3, 4, shape) / 2 for shape in ((2, 3, 70), (5, 70)))
    return jnp.asarray(x.astype(x_dtype)), jnp.asarray(w.astype(w_dtype))


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "dtype"),
    [
        (np.float32, np.float32, np.float32),
        (jnp.bfloat16, jnp.bfloat16, jnp.bfloat16),
        (np.float16, np.float64, np.float64),
        (bool, np.float16, np.float16),
        (np.float32, np.int8, np.float32),
    ],
)
def test_values_and_straight_through_gradients(rng, x64, x_dtype, w_dtype, dtype):
    x, w = operands(rng, x_dtype, w_dtype)
    y, pull = jax.vjp(jo.binary_linear, x, w)
    assert y.dtype == dtype
    assert_equal(y, sign(x) @ sign(w).T)
    cotangent = rng.integers(-2, 3, y.shape)
    through = cotangent @ sign(w), np.einsum("abo,abi->oi", cotangent, sign(x))
    for value, got, expected in zip((x, w), pull(cotangent.astype(dtype)), through, strict=True):
        if jnp.issubdtype(value.dtype, jnp.floating):
            assert got.dtype == value.dtype
            assert_equal(got, expected * (abs(np.float64(value)) <= 1))


def test_integers_alone_give_int32_even_under_grad(rng):
    x, w = operands(rng, np.int8, bool)
    y, _ = jax.vjp(jo.binary_linear, x, w)
    assert y.dtype == np.int32
    assert_equal(y, sign(x) @ sign(w).T)


def test_infinity_has_a_sign_and_passes_no_gradient():
    layer = lambda x: jo.binary_linear(x, np.ones((1, 3)))[0]
    y, gradient = jax.value_and_grad(layer)(jnp.array([-np.inf, np.inf, 0.5]))
    assert y == 1
    assert_equal(gradient, [0, 0, 1])


def test_numpy_values_that_jax_would_narrow_keep_their_sign():
    assert_equal(jo.binary_linear([1e-300, -1e300], [[2**32, -(2**40)]]), [2])


@pytest.mark.parametrize(("x", "w"), [((0, 3), (2, 3)), ((2, 0), (3, 0)), ((2, 3), (0, 3))])
def test_empty_operands(x, w):
    assert_equal(jo.binary_linear(jnp.ones(x), jnp.ones(w)), np.ones(x) @ np.ones(w).T)


def test_the_forward_pass_holds_only_bits():
    x, w = (jax.ShapeDtypeStruct((rows, 8192), np.float32) for rows in (8, 4096))
    compiled = jax.jit(jo.binary_linear).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * w.size / 8


@pytest.mark.many_launches
def test_the_example_learns_the_digits_and_runs_from_bits(monkeypatch, capsys):
    printed = run_example(binary_net, monkeypatch, capsys)
    assert float(re.search(r"held-out accuracy: (\S+)%", printed)[1]) >= 95
    assert "the same prediction for 360 of 360" in printed


def test_its_packed_network_equals_a_numpy_twin(rng):
    layers = binary_net.initial_layers(50, rng)
    # Whole biases put sums exactly on their thresholds.
    layers = [layer._replace(bias=rng.integers(-8, 9, len(layer.bias)) / 2) for layer in layers]
    images = rng.integers(0, 17, (200, 64))
    x = np.asarray(binary_net.thermometer(images))
    for weights, bias in layers:
        x = sign(x) @ sign(weights).T + bias
    got = binary_net.predict_packed(binary_net.pack(layers), images)
    assert_equal(got, x.argmax(axis=1))


test_errors = raises_each(
    {
        ValueError: {
            "w must be (out, in)": lambda: jo.binary_linear([1.0], [1.0]),
            "x must have shape (..., 2), as w has, got (3,)": lambda: jo.binary_linear(
                np.ones(3), np.ones((3, 2))
            ),
            "got ()": lambda: jo.binary_linear(1.0, [[1.0]]),
            "x may have at most 1073741824 rows": lambda: jo.binary_linear(
                np.broadcast_to(1.0, (2**40, 1)), [[1.0]]
            ),
        },
        TypeError: {"w must be an array": lambda: jo.binary_linear([1.0], None)},
    }
)
