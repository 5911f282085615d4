"""A loop whose gradient saves only the state between chunks of steps, and runs each again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._scan.loop import Arrays

# Shorter chunks would repay nothing.
LEAST_CHUNK = 4


def even_chunk(steps: int, most: int) -> int:
    """If it can, one that divides the steps, and so is compiled only once."""
    sizes = range(most, max(most // 2, LEAST_CHUNK - 1), -1)
    return next((size for size in sizes if steps % size == 0), most)


def in_chunks(
    advance: Callable[[int, Any, Arrays], Any],
    state: Any,
    xs: Arrays,
    steps: int,
    chunk: int,
    policy: Any = None,
) -> tuple[Any, Arrays]:
    """`advance` scans over so many steps. `policy` is that of `jax.checkpoint`."""
    chunks, rest = divmod(steps, chunk)
    whole = [x[: steps - rest].reshape(chunks, chunk, *x.shape[1:]) for x in xs]
    again = jax.checkpoint(partial(advance, chunk), prevent_cse=False, policy=policy)
    state, ys = lax.scan(again, state, whole, chunks)
    ys = [y.reshape(steps - rest, *y.shape[2:]) for y in ys]
    if rest:
        state, last = advance(rest, state, [x[steps - rest :] for x in xs])
        ys = [jnp.concatenate(pair) for pair in zip(ys, last, strict=True)]
    return state, ys
