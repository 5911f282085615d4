"""Meshes of CPU devices, since a machine with a GPU may have only one."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

each_axis_type = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def mesh_of(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(sizes)
    return Mesh(np.reshape(devices, list(sizes.values())), tuple(sizes), axis_types=kinds)


def placed(x, mesh, *names):
    return jax.device_put(x, NamedSharding(mesh, P(*names)))


def collectives(compiled):
    names = "all-gather|all-to-all|all-reduce|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({names})(?:-start)?\(", compiled.as_text()))
