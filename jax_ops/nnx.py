"""Spiking layers for Flax NNX. Time is the first axis, and only weights are `nnx.Param`."""

from typing import Any

from flax import nnx

from jax_ops._layers import layers

__all__ = [
    "LI",
    "LIF",
    "AdaptiveLIF",
    "Delayed",
    "Recurrent",
    "SparseLinear",
    "SpikeLinear",
    "Structure",
]


class Structure(nnx.Variable):
    """Where a sparse layer has entries. Checkpoints hold it, and optimisers do not see it."""


class _Module(nnx.Module):
    def _trained(self, value: Any) -> Any:
        return nnx.Param(value)

    def _held(self, structure: Any) -> Any:
        return Structure(structure)

    def _value(self, held: Any) -> Any:
        return held.get_value()


class LI(_Module, layers.LI):
    __doc__ = layers.LI.__doc__


class LIF(_Module, layers.LIF):
    __doc__ = layers.LIF.__doc__


class AdaptiveLIF(_Module, layers.AdaptiveLIF):
    __doc__ = layers.AdaptiveLIF.__doc__


class SparseLinear(_Module, layers.SparseLinear):
    __doc__ = layers.SparseLinear.__doc__


class Recurrent(_Module, layers.Recurrent):
    __doc__ = layers.Recurrent.__doc__


class Delayed(_Module, layers.Delayed):
    __doc__ = layers.Delayed.__doc__


class SpikeLinear(_Module, layers.SpikeLinear):
    __doc__ = layers.SpikeLinear.__doc__
