"""The square matrices of the sparse benchmarks: normal f32 weights, and sorted columns."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

FLY = Path(os.environ.get("JAX_OPS_TEST_DATA", "../shared/data")) / "drosophila_larva.mtx.gz"


@dataclass(frozen=True)
class Matrix:
    scipy: Any
    _converted: dict[Callable, Any] = field(default_factory=dict)

    def converted(self, convert: Callable[[Any], Any]) -> Any:
        """Cases that follow each other share a matrix, and large ones take seconds to convert."""
        if convert not in self._converted:
            self._converted[convert] = convert(self.scipy)
        return self._converted[convert]


@dataclass(frozen=True)
class Spec:
    size: int
    row: int
    # How the lengths of the rows vary: "even", "power law" or "half in one row"; or "fly".
    kind: str = "even"

    def __str__(self) -> str:
        name = "fly connectome" if self.kind == "fly" else f"{self.size:,} x {self.row:,}"
        return name if self.kind in ("even", "fly") else f"{name}, {self.kind}"

    @property
    def exists(self) -> bool:
        return self.kind != "fly" or FLY.exists()


FLY_SPEC = Spec(2952, 37, "fly")


@lru_cache(1)
def build(spec: Spec) -> Matrix:
    rng = np.random.default_rng(0)
    if spec.kind == "fly":
        matrix = scipy.io.mmread(FLY, spmatrix=False).tocsr().astype(np.float32)
    else:
        lengths: np.ndarray = rng.poisson(spec.row, spec.size)
        if spec.kind == "power law":
            lengths = np.minimum(rng.pareto(1.5, spec.size) * spec.row / 2 + 1, spec.size)
        if spec.kind == "half in one row":
            lengths = rng.poisson(spec.row / 2, spec.size)
            lengths[spec.size // 3] = lengths.sum()
        indptr = np.concatenate([[0], np.cumsum(lengths.astype(int))]).astype(np.int32)
        indices = rng.integers(spec.size, size=indptr[-1], dtype=np.int32)
        for start, end in pairwise(indptr):
            indices[start:end].sort()
        data = rng.standard_normal(indptr[-1], np.float32)
        matrix = scipy.sparse.csr_array((data, indices, indptr), shape=(spec.size, spec.size))
    matrix.sort_indices()
    return Matrix(matrix)
