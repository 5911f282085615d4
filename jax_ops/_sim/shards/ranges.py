"""Which neurons each device has."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._arrays import with_new_empties


@dataclass(frozen=True)
class Ranges:
    """Devices take equal ranges of a population in turn. Those past its end are padding."""

    mesh: Mesh
    axis: str

    @property
    def devices(self) -> int:
        return self.mesh.shape[self.axis]

    def width(self, size: int) -> int:
        """Even, since two neighbours share a draw of random numbers."""
        return min(-(-size // (2 * self.devices)) * 2, size)

    def is_even(self, size: int) -> bool:
        return self.width(size) * self.devices == size

    def spec(self, array: Any) -> P:
        """Of an array whose last axis is a population. JAX can only shard evenly."""
        is_even = self.is_even(array.shape[-1])
        return P(*[None] * (array.ndim - 1), self.axis) if is_even else P()

    def placed(self, tree: Any, specs: Any) -> Any:
        return jax.device_put(tree, jax.tree.map(lambda x: NamedSharding(self.mesh, x), specs))

    def on_each(self, function: Any, in_specs: Any, out_specs: Any) -> Any:
        def on_device(*given: Any) -> Any:
            # Without the jit, empty constants would become operands.
            return jax.jit(function)(*with_new_empties(given))

        return jax.shard_map(
            on_device, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    # The rest is for the function that runs on each device.

    def place(self) -> jax.Array:
        return lax.axis_index(self.axis)

    def ids(self, size: int) -> jax.Array:
        return self.place() * (width := self.width(size)) + jnp.arange(width, dtype=np.int32)

    def own(self, whole: jax.Array, size: int) -> jax.Array:
        """Padding is like the last neuron."""
        return whole.at[..., self.ids(size)].get(mode="clip") if whole.ndim else whole

    def gathered(self, own: jax.Array) -> jax.Array:
        return lax.all_gather(own, self.axis)

    def whole(self, own: jax.Array, size: int) -> jax.Array:
        return side_by_side(self.gathered(own))[..., :size]


def side_by_side(gathered: jax.Array) -> jax.Array:
    """From `[devices, ..., width]` to `[..., devices * width]`."""
    devices, *leading, width = gathered.shape
    return jnp.moveaxis(gathered, 0, -2).reshape(*leading, devices * width)
