"""Loads and dumps graphs of the Neuromorphic Intermediate Representation. It needs `nir`."""

from jax_ops._nir.dumping import dump
from jax_ops._nir.loading import load
from jax_ops._nir.model import Model

__all__ = ["Model", "dump", "load"]

# Pickles name the class by its public path.
Model.__module__ = __name__
