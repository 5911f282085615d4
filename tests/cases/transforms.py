"""Batches and derivatives of a case."""

import jax
import jax.numpy as jnp
import numpy as np


def float_positions(args):
    return tuple(i for i, arg in enumerate(args) if jnp.issubdtype(arg.dtype, jnp.floating))


def of_floats(function, args):
    """The function of its float arguments alone, and those arguments."""
    positions = float_positions(args)

    def partial(*floats):
        given = dict(zip(positions, floats, strict=True))
        return function(*(given.get(i, arg) for i, arg in enumerate(args)))

    return partial, tuple(jnp.asarray(args[i]) for i in positions)


def value_and_gradients(function, args):
    loss = lambda *args: jnp.sin(function(*args)).sum()
    return jax.value_and_grad(loss, float_positions(args))


def stack(case, rng, count):
    return tuple(map(np.stack, zip(*(case.draw(rng) for _ in range(count)), strict=True)))
