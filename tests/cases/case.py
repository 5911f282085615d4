"""What a case is, and the parts that every family builds its cases from."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np


@dataclass(frozen=True)
class Case:
    name: str
    op: Callable
    # The same in dense JAX, differentiable as the op should be.
    dense: Callable
    # From a generator to the arguments. Every draw has the same shapes.
    draw: Callable
    # False where the derivative is straight-through or the op computes in f32 alone, so
    # that finite differences disagree.
    has_exact_derivative: bool = True
    # Whether it raises at run time for bad values, and so is exported only for CPU and CUDA.
    has_checks: bool = False


def floats(*shape):
    return lambda rng: rng.normal(size=shape).astype(np.float32)


def scalar(low, high):
    return lambda rng: np.array(rng.uniform(low, high), np.float32)


def integers(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape, np.int32)


def words(*shape):
    return lambda rng: rng.integers(2**32, size=shape, dtype=np.uint32)


def draws(*each):
    return lambda rng: tuple(draw(rng) for draw in each)


def straight_through(value, x):
    return x + jax.lax.stop_gradient(value - x)


def scaled_case(name, op, dense, draw_operand, **options):
    """For an op of one array. A float factor on its result gives every case a gradient."""
    return Case(
        name,
        lambda gain, x: gain * op(x),
        lambda gain, x: gain * dense(x),
        draws(scalar(0.5, 1), draw_operand),
        **options,
    )
