"""Builds a `CSR` from a rule of connection. Rows are sources, and each is sorted by column.

A key always gives the same matrix, on any device and with any number of threads, for one version
of NumPy, whose generators draw the structure on the host. `weights` is a scalar, which all entries
share, or an initializer such as `jax.nn.initializers.normal(0.1)`, called with a key and `(nnz,)`.
One that needs two axes, such as `lecun_normal()`, gets the mean fan-in and the mean fan-out.
"""

from jax_ops._connect.blocks import blocks
from jax_ops._connect.rules import (
    fixed_indegree,
    fixed_outdegree,
    fixed_probability,
    fixed_total,
    small_world_torus,
    torus,
)

__all__ = [
    "blocks",
    "fixed_indegree",
    "fixed_outdegree",
    "fixed_probability",
    "fixed_total",
    "small_world_torus",
    "torus",
]
