"""Chooses the kernels of a product. The handler only looks at activity, and at what fits a GPU."""

from dataclasses import dataclass

import jax
import numpy as np

from jax_ops._bridge import call_by_name
from jax_ops._native import layout
from jax_ops._sparse.index import Index, Structure

# `busy_from` for a product that always gathers, or never.
ALWAYS, NEVER = 0, layout("product", "NEVER")

# Up to this many entries, weights stay in the cache, and reading them out of order is cheap.
_CACHED_ENTRIES = {"cpu": 1 << 21, "cuda": 1 << 23}
# Thousandths of the sources from which gathering wins: for cached weights, and for others.
_BUSY_FROM = {"cpu": (300, 80), "cuda": (150, 45)}
# The same for a full panel of vectors: of values, and of bits.
_PANEL_BUSY_FROM = {"cpu": (35, 15), "cuda": (30, 30)}
_BITS_BUSY_FROM = 10, 5
# The same where it is the gathering that goes through the view. A GPU does that only with bits.
_VIEW_BUSY_FROM = {"cpu": (200, 400), "cuda": (75, 75)}
# Below this many entries over a whole batch, a GPU loses more by launching both than it can save.
_CHOICE_FROM_ENTRIES = {"gather": 1 << 22, "scatter": 1 << 26}
# Vectors from which gathering takes a whole batch at once. A GPU's filter skips most weights of a
# single vector, unless that is dense.
_BATCH_FROM = {"cpu": 3, "cuda": 16}
_DENSE_BATCH_FROM = {"cpu": 3, "cuda": 4}
# Below this many entries over a whole batch, atomics on the result are as quick as tiles.
_TILES_FROM_ENTRIES = 1 << 22
# Fewer in one tile do not repay starting a block for it.
_LEAST_TILE_ENTRIES = 1 << 16
# Unless rows have tile starts or are searched, a long one would hold up a smaller batch.
_PLAIN_TILES_FROM_VECTORS = 16
# So many columns fit one tile, where the order within a row does not matter.
_REGROUPS_FROM_TARGETS = 20_000
# The copy costs about what atomics on the result do for one vector.
_REGROUPS_FROM_VECTORS = 4

# The most copies of the sums that CPU threads may use beside the result.
_SPARE_SUMS = 7
# The GPU holds the filter of `W @ s` in 32 KiB of shared memory.
_MOST_FILTER_WORDS = 8192
_BOUND_WORDS = 128 * 2
# A matrix that fits shared memory, with a batch that repays copying it there.
_SMALL_SIDES, _SMALL_ENTRIES, _SMALL_FROM_VECTORS = 1024, 8192, 1024


def tiles_from(vectors: int, entries: int, are_rows_cut: bool) -> int:
    """The entries that a tile in a GPU's shared memory must have, or 0 for no tiles."""
    is_even = are_rows_cut or vectors >= _PLAIN_TILES_FROM_VECTORS
    repays = vectors * entries >= _TILES_FROM_ENTRIES and entries >= _LEAST_TILE_ENTRIES
    return _LEAST_TILE_ENTRIES if is_even and repays else 0


def is_small(platform: str, vectors: int, structure_size: tuple[int, int], dtype: np.dtype) -> bool:
    """Whether blocks take whole vectors. The size is rows plus columns, and entries."""
    fits = structure_size[0] <= _SMALL_SIDES and structure_size[1] <= _SMALL_ENTRIES
    return platform == "cuda" and dtype == np.float32 and fits and vectors >= _SMALL_FROM_VECTORS


def members_take_turns(platform: str, vectors: int, entries: int, index: Index) -> bool:
    """For a batch of weights with so many vectors each: whether the kernels of a batch, in a loop,
    beat one kernel for all. Only they have exact sums."""
    is_large = vectors >= _DENSE_BATCH_FROM[platform] and vectors * entries >= _TILES_FROM_ENTRIES
    return is_large or (index.deterministic and platform == "cuda")


def filters(vectors: int, sources: int) -> jax.ShapeDtypeStruct:
    """The scratch of a GPU's gather."""
    words = min(1 << (sources // 32).bit_length(), _MOST_FILTER_WORDS)
    return jax.ShapeDtypeStruct((vectors, words), np.uint32)


def spare_sums(sources: int, targets: int, entries: int) -> int:
    """The copies of its sums that let CPU threads share the scatter of a lone vector."""
    return min(_SPARE_SUMS, min(_SPARE_SUMS * sources, entries // 8) // targets)


@dataclass(frozen=True)
class Dispatch:
    platform: str
    vectors: int
    sources: int
    targets: int
    entries: int
    dtype: np.dtype
    # Whether the rows are the sources.
    scatter: bool
    # Whether the spikes are a tangent or a cotangent, which has few zeros.
    is_dense: bool
    is_graded: bool
    index: Index

    @property
    def is_exact(self) -> bool:
        """Other sums have the same bits every time as they are."""
        # They fall back on the matrix by target, which only a derivative of delays can lack.
        is_wanted = self.index.deterministic and (self.index.has_view or not self.scatter)
        return is_wanted and self.platform == "cuda" and self.dtype != np.int32

    @property
    def is_batched(self) -> bool:
        """Whether gathering, if it comes to that, takes all vectors at once."""
        return self.vectors >= (_DENSE_BATCH_FROM if self.is_dense else _BATCH_FROM)[self.platform]

    @property
    def has_bits(self) -> bool:
        """Whether a batch is gathered as bits, and not as values."""
        return self.platform == "cuda" and not self.is_graded and self.dtype != np.float64

    @property
    def is_small(self) -> bool:
        size = self.sources + self.targets, self.entries
        return is_small(self.platform, self.vectors, size, self.dtype) and not self.is_exact

    @property
    def searches(self) -> bool:
        """Whether tiles find their entries by bisection, for want of tile starts."""
        is_needed = (
            self.targets >= _REGROUPS_FROM_TARGETS or self.vectors < _PLAIN_TILES_FROM_VECTORS
        )
        return self.scatter and self.index.cuts is None and is_needed and not self.is_exact

    @property
    def tiles_from(self) -> int:
        tile_starts = self.index.cuts if self.scatter else self.index.view_cuts
        are_cut = self.searches or tile_starts is not None
        return tiles_from(self.vectors, self.entries, are_cut) if self.platform == "cuda" else 0

    @property
    def regroups(self) -> bool:
        """Whether active rows are first copied in the order of the tiles."""
        is_wanted = self.scatter and self.index.has_unsorted_rows and not self.is_exact
        is_wide = self.targets >= _REGROUPS_FROM_TARGETS and self.dtype != np.float64
        repays = self.vectors >= _REGROUPS_FROM_VECTORS and self.tiles_from > 0
        return is_wanted and is_wide and repays

    @property
    def tile_starts(self) -> jax.Array | None:
        if not self.scatter:
            return self.index.view_cuts
        return self.index.cuts if self.regroups or not self.index.has_unsorted_rows else None

    @property
    def busy_from(self) -> int:
        """The thousandths of active sources from which to gather, and below which to scatter."""
        plain = NEVER if self.scatter else ALWAYS
        is_fixed = self.regroups or self.is_small or (self.scatter and not self.is_batched)
        if is_fixed or not self.index.has_view:
            return plain
        is_large = self.entries > _CACHED_ENTRIES[self.platform]
        if self.platform == "cuda":
            if self.scatter and is_large and self.tiles_from:
                return NEVER
            if self.is_dense:
                return ALWAYS
            least = _CHOICE_FROM_ENTRIES["scatter" if self.scatter else "gather"]
            if self.vectors * self.entries < least or (self.scatter and not self.has_bits):
                return plain
        if not self.is_batched:
            return _BUSY_FROM[self.platform][is_large]
        panel = _BITS_BUSY_FROM if self.has_bits else _PANEL_BUSY_FROM[self.platform]
        pair = _VIEW_BUSY_FROM[self.platform] if self.scatter else panel
        # A panel costs the same however few of its vectors exist.
        return min(pair[is_large] * 32 // min(max(self.vectors, 8), 32), NEVER)

    def scratch(self, weight_bytes: int) -> jax.ShapeDtypeStruct:
        """A few values for each source of a vector, unless it regroups. `_ordering` needs one."""
        if self.regroups:
            return jax.ShapeDtypeStruct(((2 * self.entries + weight_bytes) // 4 + 5,), np.uint32)
        if self.is_batched and self.busy_from < NEVER:
            if self.has_bits:
                return jax.ShapeDtypeStruct((self.sources, -(-self.vectors // 32)), np.uint32)
            if self.platform == "cpu":
                width = 8 if self.vectors <= 16 else 32
            else:
                fits = (size for size in (32, 64) if self.vectors * self.dtype.itemsize <= size)
                width = next(fits, 128) // self.dtype.itemsize
            return jax.ShapeDtypeStruct(
                (-(-self.vectors // width), self.sources, width), self.dtype
            )
        if self.platform == "cuda" and self.busy_from < NEVER:
            return filters(self.vectors, self.sources)
        is_lone = self.platform == "cpu" and self.busy_from > ALWAYS and self.vectors == 1
        copies = spare_sums(self.sources, self.targets, self.entries) if is_lone else 0
        return jax.ShapeDtypeStruct((copies, self.targets) if copies else (1,), self.dtype)

    def call(
        self, data: jax.Array, structure: Structure, spikes: jax.Array, sums: jax.Array
    ) -> jax.Array:
        """The handler gets just what the chosen kernels read."""
        index, inputs = self.index, dict[str, jax.Array | None](data=data, spikes=spikes)
        rows = {"indices": structure.indices, "indptr": structure.indptr}
        view = {x: getattr(index, f"view_{x}") for x in ("indices", "indptr", "positions")}
        by_source, by_target = (rows, view) if self.scatter else (view, rows)
        if self.platform == "cuda" and (self.tiles_from or not self.scatter) and not self.searches:
            inputs |= {"short_indices": index.short_indices, "high_bits": index.high_bits}
        if self.busy_from > ALWAYS:
            inputs["tile_starts"] = self.tile_starts if self.tiles_from else None
            inputs |= {f"source_{name}": x for name, x in by_source.items()}
        if self.busy_from < NEVER or self.is_exact:
            inputs |= {f"target_{name}": x for name, x in by_target.items()}

        outputs = {"sums": sums, "scratch": self.scratch(data.size * data.dtype.itemsize)}
        if self.is_exact:
            outputs["bounds"] = jax.ShapeDtypeStruct((_BOUND_WORDS,), np.uint32)
            outputs["digits"] = jax.ShapeDtypeStruct((self.vectors, self.targets, 4), np.uint32)
        names = "sources", "busy_from", "is_batched", "tiles_from", "searches", "is_small"
        choices = {name: getattr(self, name) for name in names}
        return call_by_name("csr_product", inputs, outputs, **choices)
