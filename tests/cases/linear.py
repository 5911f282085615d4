"""Cases of the INT8 linear layers."""

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.cases.case import Case, floats, integers, straight_through
from tests.cases.encoding import dense_threshold


def linear_case(name, op, dense, draw_input, *shapes, **options):
    """`op` takes weights, an array of each shape, and the input. `dense` takes them dequantized."""

    def draw(rng):
        scales, values = (
            rng.uniform(0.002, 0.004, (3, 2)),
            rng.integers(-127, 128, (3, 40), np.int8),
        )
        return np.float32(scales), values, *(floats(*s)(rng) for s in shapes), draw_input(rng)

    def quantized(scales, values):  # The constructor would turn f64 scales into f32.
        return jo.QuantizedInt8.tree_unflatten(32, (values, scales))

    return Case(
        name,
        lambda scales, values, *args: op(quantized(scales, values), *args),
        lambda scales, values, *args: dense(values * scales[:, np.arange(40) // 32], *args),
        draw,
        **options,
    )


def dense_layer(w, bias, x):
    threshold = dense_threshold(x, 3)
    return straight_through(jnp.round(x / threshold) * threshold, x) @ w.T + bias


def int8_matmul(Q, a):
    return jo.int8_matmul(a, Q)


LINEAR_CASES = [
    linear_case("int8_matmul of floats", int8_matmul, lambda w, a: a @ w.T, floats(2, 40)),
    linear_case(
        "int8_matmul of counts",
        int8_matmul,
        lambda w, a: a @ w.T,
        integers(-2, 3, 2, 40),
    ),
    linear_case(
        "spike_linear",
        lambda Q, bias, x: jo.spike_linear(x, Q, bias, max_count=5),
        dense_layer,
        floats(2, 40),
        (3,),
        has_exact_derivative=False,
    ),
]
