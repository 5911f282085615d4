"""Reads and writes `.spire` recordings: frames of one float32 for each neuron.

A file is a big-endian u32 count of neurons, and then frames of little-endian float32 to its end.
gzip, xz or bz2 may wrap the whole of it.
"""

from jax_ops._io.reader import SpireReader, read_spire
from jax_ops._io.writer import SpireWriter, write_spire

__all__ = ["SpireReader", "SpireWriter", "read_spire", "write_spire"]
