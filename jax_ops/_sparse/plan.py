"""Which kernels may run a product, as far as shapes decide. The handler decides the rest."""

from dataclasses import dataclass

import jax
import numpy as np

from jax_ops._sparse.index import Index

# `busy_from` for a product that always gathers, or never; also in src/ops/sparse/indexed.rs.
ALWAYS, NEVER = 0, 1001

# Up to this many entries, weights stay in the cache, and reading them out of order is cheap.
_CACHED_ENTRIES = {"cpu": 1 << 21, "cuda": 1 << 23}
# Thousandths of the sources from which gathering wins: for cached weights, and for others.
_BUSY_FROM = {"cpu": (300, 80), "cuda": (150, 45)}
# The same for a full slab of vectors: of values, and of bits.
_SLAB_BUSY_FROM = {"cpu": (35, 15), "cuda": (30, 30)}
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
# Without cuts nothing is known of the rows, and a long one would hold up a smaller batch.
_UNCUT_TILES_FROM_VECTORS = 16

# The most copies of the sums that CPU threads may use beside the result.
_SPARE_SUMS = 7
# The GPU holds the filter of `W @ s` in 32 KiB of shared memory.
_MOST_FILTER_WORDS = 8192
_FINDING_WORDS = 128 * 2


def tiles_from(vectors: int, entries: int, cuts: jax.Array | None) -> int:
    """The entries that a tile in a GPU's shared memory must have, or 0 for no tiles."""
    is_even = cuts is not None or vectors >= _UNCUT_TILES_FROM_VECTORS
    repays = vectors * entries >= _TILES_FROM_ENTRIES and entries >= _LEAST_TILE_ENTRIES
    return _LEAST_TILE_ENTRIES if is_even and repays else 0


def spare_sums(sources: int, targets: int, entries: int) -> int:
    """The copies of its sums that let CPU threads share the scatter of a lone vector."""
    return min(_SPARE_SUMS, min(_SPARE_SUMS * sources, entries // 8) // targets)


@dataclass(frozen=True)
class Plan:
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
    def tiles_from(self) -> int:
        cuts = self.index.cuts if self.scatter else self.index.view_cuts
        return tiles_from(self.vectors, self.entries, cuts) if self.platform == "cuda" else 0

    @property
    def busy_from(self) -> int:
        """The thousandths of active sources from which to gather, and below which to scatter."""
        plain = NEVER if self.scatter else ALWAYS
        if not self.index.has_view or (self.scatter and not self.is_batched):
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
        slab = _BITS_BUSY_FROM if self.has_bits else _SLAB_BUSY_FROM[self.platform]
        pair = _VIEW_BUSY_FROM[self.platform] if self.scatter else slab
        # A slab costs the same however few of its vectors exist.
        return min(pair[is_large] * 32 // min(max(self.vectors, 8), 32), NEVER)

    @property
    def is_plain(self) -> bool:
        """Whether the handlers that take no index do as well."""
        if self.is_exact or self.busy_from != (NEVER if self.scatter else ALWAYS):
            return False
        if self.scatter:
            return not self.tiles_from
        return not self.is_batched and (self.platform == "cpu" or self.index.short_indices is None)

    @property
    def scratch(self) -> jax.ShapeDtypeStruct:
        """At most a few values for each source of each vector. `_ordering` needs at least one."""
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
            words = min(1 << (self.sources // 32).bit_length(), _MOST_FILTER_WORDS)
            return jax.ShapeDtypeStruct((self.vectors, words), np.uint32)
        is_lone = self.platform == "cpu" and self.busy_from > ALWAYS and self.vectors == 1
        copies = spare_sums(self.sources, self.targets, self.entries) if is_lone else 0
        return jax.ShapeDtypeStruct((copies, self.targets) if copies else (1,), self.dtype)

    @property
    def exact_scratch(self) -> list[jax.ShapeDtypeStruct]:
        """The findings of the survey, and the digits."""
        sizes = (_FINDING_WORDS,), (self.vectors, self.targets, 4)
        return [jax.ShapeDtypeStruct(size if self.is_exact else (0,), np.uint32) for size in sizes]
