"""Reads edge tables, and reads and writes `.spire` recordings: frames of a float32 for each neuron.

A recording is a big-endian u32 count of neurons, and then frames of little-endian float32 to its
end. gzip, xz or bz2 may wrap the whole of it.
"""

from jax_ops._io.edges import read_edges
from jax_ops._io.reader import SpireReader, read_spire
from jax_ops._io.writer import SpireWriter, write_spire

__all__ = ["SpireReader", "SpireWriter", "read_edges", "read_spire", "write_spire"]
