"""Which kernels may run a product, as far as shapes decide. The handler decides the rest."""

from dataclasses import dataclass

import jax
import numpy as np

from jax_ops._sparse.index import Index

# `busy_from` for a product that always gathers, or never; also in src/ops/sparse/indexed.rs.
ALWAYS, NEVER = 0, 1001

# Up to this many entries, weights stay in the cache, and reading them out of order is cheap.
_CACHED_ENTRIES = {"cpu": 1 << 21, "cuda": 1 << 23}
# Thousandths of the sources at which gathering wins: for cached weights, and for others.
_BUSY_FROM = {"cpu": (300, 80), "cuda": (150, 60)}
_BATCH_BUSY_FROM = {"cpu": (25, 10), "cuda": (25, 25)}
# On CPU, a batch that could scatter along its rows gathers from the view beyond these.
_VIEW_BUSY_FROM = 80, 300
# Below this many entries over a whole batch, a GPU's survey takes longer than it can save.
_SURVEY_FROM_ENTRIES = 1 << 22
# Vectors from which gathering takes a whole batch at once. A GPU's filter skips most weights of a
# single vector, unless that is dense.
_BATCH_FROM = {"cpu": 3, "cuda": 16}
_DENSE_BATCH_FROM = {"cpu": 3, "cuda": 4}
# Below this many entries over a whole batch, atomics on the result are as quick as tiles.
_TILES_FROM_ENTRIES = 1 << 22
# Without cuts nothing is known of the rows, and a long one would hold up a smaller batch.
_UNCUT_TILES_FROM_VECTORS = 16

# The most copies of the sums that CPU threads may use beside the result.
_SPARE_SUMS = 7
# The GPU holds the filter of `W @ s` in 32 KiB of shared memory.
_MOST_FILTER_WORDS = 8192
_FINDING_WORDS = 128 * 4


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
    index: Index

    @property
    def is_exact(self) -> bool:
        """Other sums have the same bits every time as they are."""
        return self.index.deterministic and self.platform == "cuda" and self.dtype != np.int32

    @property
    def is_batched(self) -> bool:
        """Whether gathering, if it comes to that, takes all vectors at once."""
        return self.vectors >= (_DENSE_BATCH_FROM if self.is_dense else _BATCH_FROM)[self.platform]

    @property
    def may_tile(self) -> bool:
        """Whether scattering may sum in shared memory, if the handler finds tiles that fit."""
        is_cut = (self.index.short_indices if self.scatter else self.index.view_cuts) is not None
        return (
            self.platform == "cuda"
            and self.vectors * self.entries >= _TILES_FROM_ENTRIES
            and (is_cut or self.vectors >= _UNCUT_TILES_FROM_VECTORS)
        )

    @property
    def busy_from(self) -> int:
        """The thousandths of active sources from which to gather, and below which to scatter."""
        is_large = self.entries > _CACHED_ENTRIES[self.platform]
        if not self.index.has_view:
            return NEVER if self.scatter else ALWAYS
        if self.scatter:
            if not self.is_batched:
                return NEVER
            if self.platform == "cpu":
                return _VIEW_BUSY_FROM[is_large] * 32 // min(max(self.vectors, 10), 32)
            has_tiles = self.index.short_indices is not None
            return ALWAYS if self.is_dense and not (is_large and has_tiles) else NEVER
        if self.platform == "cuda" and (
            self.is_dense or self.vectors * self.entries < _SURVEY_FROM_ENTRIES
        ):
            return ALWAYS
        if not self.is_batched:
            return _BUSY_FROM[self.platform][is_large]
        return _BATCH_BUSY_FROM[self.platform][is_large] * 32 // min(max(self.vectors, 8), 32)

    @property
    def is_plain(self) -> bool:
        """Whether the handlers that take no index do as well."""
        if self.is_exact or self.busy_from != (NEVER if self.scatter else ALWAYS):
            return False
        return not (self.may_tile if self.scatter else self.is_batched)

    @property
    def scratch(self) -> jax.ShapeDtypeStruct:
        """Never more than a few values for each source of each vector."""
        if self.is_batched and self.busy_from < NEVER:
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
        if self.platform == "cpu" and self.busy_from > ALWAYS and self.vectors == 1:
            most = min(_SPARE_SUMS * self.sources, self.entries // 8) // self.targets
            return jax.ShapeDtypeStruct((min(_SPARE_SUMS, most), self.targets), self.dtype)
        return jax.ShapeDtypeStruct((0,), self.dtype)

    @property
    def survey_scratch(self) -> list[jax.ShapeDtypeStruct]:
        """The findings, and the digits of exact sums."""
        has_survey = self.is_exact or (self.platform == "cuda" and ALWAYS < self.busy_from < NEVER)
        sizes = (has_survey * _FINDING_WORDS,), (self.is_exact * self.vectors, self.targets, 4)
        return [jax.ShapeDtypeStruct(size, np.uint32) for size in sizes]
