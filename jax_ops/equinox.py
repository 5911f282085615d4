"""Spiking layers for Equinox. Time is the first axis, and only weights are float leaves."""

from typing import Any

import equinox as eqx

from jax_ops._layers import layers
from jax_ops._layers.neurons import Cell

__all__ = ["LI", "LIF", "AdaptiveLIF", "Delayed", "Recurrent", "SparseLinear", "SpikeLinear"]


class LI(eqx.Module, layers.LI):
    __doc__, __init__ = layers.LI.__doc__, layers.LI.__init__
    cell: Cell = eqx.field(static=True)


class LIF(eqx.Module, layers.LIF):
    __doc__, __init__ = layers.LIF.__doc__, layers.LIF.__init__
    cell: Cell = eqx.field(static=True)


class AdaptiveLIF(eqx.Module, layers.AdaptiveLIF):
    __doc__, __init__ = layers.AdaptiveLIF.__doc__, layers.AdaptiveLIF.__init__
    cell: Cell = eqx.field(static=True)


class SparseLinear(eqx.Module, layers.SparseLinear):
    __doc__, __init__ = layers.SparseLinear.__doc__, layers.SparseLinear.__init__
    weight: Any
    bias: Any
    structure: Any


class Recurrent(eqx.Module, layers.Recurrent):
    __doc__, __init__ = layers.Recurrent.__doc__, layers.Recurrent.__init__
    weight: Any
    structure: Any
    cell: Cell = eqx.field(static=True)


class Delayed(eqx.Module, layers.Delayed):
    __doc__, __init__ = layers.Delayed.__doc__, layers.Delayed.__init__
    weight: Any
    delay: Any
    structure: Any
    max_delay: int = eqx.field(static=True)
    width: float = eqx.field(static=True)


class SpikeLinear(eqx.Module, layers.SpikeLinear):
    __doc__, __init__ = layers.SpikeLinear.__doc__, layers.SpikeLinear.__init__
    weight: Any
    bias: Any
    k: float = eqx.field(static=True)
    group_size: int | None = eqx.field(static=True)
