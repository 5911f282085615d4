"""Cases of segmented moments and spike templates."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.cases.case import Case, draws, floats, integers


def dense_moments(snippets, ids):
    """Of three segments, as one array."""
    members = jax.nn.one_hot(ids, 3, dtype=snippets.dtype).T
    mean = members @ snippets / jnp.maximum(members.sum(1, keepdims=True), 1)
    return mean + members @ (snippets - members.T @ mean) ** 2 / 4


def dense_templates(channels, times, units, traces):
    windows = jax.nn.one_hot(times[:, None] + np.arange(-1, 2), 12, dtype=traces.dtype) @ traces
    chosen = windows @ jax.nn.one_hot(channels[units % 3], 4, dtype=traces.dtype).mT
    return dense_moments(chosen.reshape(7, -1), jnp.where((times >= 1) & (times <= 10), units, -1))


def as_one(moments):
    return (moments.mean + moments.m2 / 4).reshape(3, -1)


TEMPLATE_CASES = [
    Case(
        "segment_moments",
        lambda ids, snippets: as_one(jo.segment_moments(snippets, ids, 3)),
        lambda ids, snippets: dense_moments(snippets, ids),
        draws(integers(-1, 4, 9), floats(9, 2)),
    ),
    Case(
        "spike_templates",
        lambda channels, times, units, traces: as_one(
            jo.spike_templates(traces, times, units, 3, 1, 2, channels)
        ),
        dense_templates,
        draws(integers(-1, 4, 3, 2), integers(0, 12, 7), integers(0, 4, 7), floats(12, 4)),
    ),
]
