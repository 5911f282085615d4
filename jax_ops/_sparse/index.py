"""What `prepare` adds to a row-compressed matrix. It depends on the structure alone."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._sparse.structure import Shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Index:
    """What was not built is None. Saved matrices hold these arrays, so their meaning is fixed.

    An axis is cut into pieces whose width is a power of two. Tile starts, which checkpoints name
    `cuts`, are `[pieces - 1, lines]`: the entry at which each row, or each column of the view,
    reaches each piece after the first. Unsorted rows have the complements of those of sorted ones.
    """

    # The low 16 bits of `indices`, and the next two bits of every whole eight of them.
    short_indices: Any = None
    high_bits: Any = None
    cuts: Any = None
    # The column-major view, with the place of each entry's weight in `data`.
    view_indices: Any = None
    view_indptr: Any = None
    view_positions: Any = None
    view_cuts: Any = None
    deterministic: bool = field(default=False, metadata={"static": True})
    # Only a hint, since a checkpoint's leaves may be loaded into a matrix of the other kind.
    has_unsorted_rows: bool = field(default=False, metadata={"static": True})

    @property
    def has_view(self) -> bool:
        return self.view_indptr is not None

    def options(self) -> dict[str, bool]:
        """Those of `prepare` that build it."""
        return {
            "tiles": self.cuts is not None,
            "view": self.has_view,
            "deterministic": self.deterministic,
        }

    def to_dict(self) -> dict[str, Any]:
        return {member.name: getattr(self, member.name) for member in fields(self)}

    def conformed(self, entries: int, shape: Shape) -> "Index":
        """With JAX arrays. Raises if `jax.tree.map` or the like has changed a shape or a dtype."""
        rows, columns = shape
        expected = {
            "short_indices": (entries,),
            "high_bits": (entries // 8,),
            "cuts": (*np.shape(self.cuts)[:1], rows),
            "view_indices": (entries,),
            "view_indptr": (columns + 1,),
            "view_positions": (entries,),
            "view_cuts": (*np.shape(self.view_cuts)[:1], columns),
        }
        arrays: dict[str, Any] = {}
        for name, sizes in expected.items():
            if (array := getattr(self, name)) is None:
                continue
            dtype = np.dtype(np.uint16 if name in ("short_indices", "high_bits") else np.int32)
            got = getattr(array, "dtype", type(array).__name__), np.shape(array)
            if got != (dtype, sizes):
                raise ValueError(
                    f"a prepared matrix's {name} must be {dtype} of shape {sizes}, got {got[0]} of "
                    f"shape {got[1]}; change only its data, with with_data"
                )
            arrays[name] = array if isinstance(array, jax.Array) else jnp.array(array)
        return replace(self, **arrays)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structure:
    """All of a row-compressed matrix but its weights, as the primitives take it."""

    indices: Any
    indptr: Any
    shape: Shape = field(metadata={"static": True})
    index: Index = field(default_factory=Index)
