"""The arrays of a k2-tree, and walks over them on the host.

The side is padded to `k ** height`. A node has a bit for each of its `k * k` children, row by row,
and only those with an edge are stored, breadth first. So the child at the `n`-th set bit is node
`n`. The last level's bits are the edges.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jax_ops import _native
from jax_ops._arrays import MAX_AXIS
from jax_ops._sparse.structure import Shape

SUPERBLOCK, MOST_K = (_native.layout("k2", name) for name in ("SUPERBLOCK", "MOST_K"))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tree:
    # As uint32, least significant bit first: all levels but the last, and the last.
    upper: Any
    leaves: Any
    # The set bits of `upper` before each superblock, and as uint16 from there to each word.
    superblocks: Any
    ranks: Any
    shape: Shape = field(metadata={"static": True})
    k: int = field(metadata={"static": True})
    height: int = field(metadata={"static": True})
    upper_bits: int = field(metadata={"static": True})
    edges: int = field(metadata={"static": True})

    @property
    def width(self) -> int:
        """The bits of a node."""
        return self.k * self.k

    def attributes(self) -> dict[str, int]:
        """As the handlers take them."""
        sizes = {"rows": self.shape[0], "columns": self.shape[1]}
        return sizes | {"k": self.k, "height": self.height, "upper_bits": self.upper_bits}


def ones(words: np.ndarray) -> int:
    return int(np.bitwise_count(words).sum(dtype=np.int64))


def with_ranks(
    upper: np.ndarray, leaves: np.ndarray, shape: Shape, k: int, height: int, upper_bits: int
) -> Tree:
    counts = np.bitwise_count(upper)
    before = np.cumsum(counts, dtype=np.uint32) - counts
    superblocks = before[::SUPERBLOCK].copy()
    ranks = (before - np.repeat(superblocks, SUPERBLOCK)[: len(upper)]).astype(np.uint16)
    return Tree(upper, leaves, superblocks, ranks, shape, k, height, upper_bits, ones(leaves))


def built(rows: np.ndarray, columns: np.ndarray, shape: Shape, k: int) -> Tree:
    height = next(height for height in range(1, 32) if k**height >= max(shape))
    edges = np.stack([rows, columns], 1, dtype=np.uint32, casting="unsafe")
    upper, upper_bits, leaves = _native.build_k2_tree(edges, k, height)
    if upper_bits > MAX_AXIS:
        raise ValueError(f"a k2-tree's upper levels may have {MAX_AXIS} bits, not {upper_bits}")
    return with_ranks(
        np.frombuffer(upper, np.uint32),
        np.frombuffer(leaves, np.uint32),
        shape,
        k,
        height,
        upper_bits,
    )


def rank(tree: Tree, positions: Any, xp: Any = np) -> Any:
    """The set bits of `upper` before each position in it."""
    words, shifts = positions // 32, (positions % 32).astype(np.uint32)
    in_word = xp.bitwise_count(tree.upper[words] & ((np.uint32(1) << shifts) - 1))
    return (
        tree.superblocks[words // SUPERBLOCK]
        + tree.ranks[words].astype(np.uint32)
        + in_word.astype(np.uint32)
    )


def nodes_at(words: np.ndarray, positions: np.ndarray, width: int) -> np.ndarray:
    """The bits of those that start there."""
    low, high = (words.take(positions // 32 + k, mode="clip").astype(np.uint64) for k in (0, 1))
    return ((high << 32 | low) >> (positions % 32).astype(np.uint64)).astype(np.uint32) & (
        1 << width
    ) - 1


def edges_within(
    tree: Tree, rows: range | None = None, columns: range | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Their rows and columns. They are in the leaves' order, which sorts each row and column."""
    tree, numbers = jax.tree.map(np.asarray, tree), np.zeros(min(tree.edges, 1), np.int64)
    corners = [numbers, numbers]
    for below in reversed(range(tree.height if tree.edges else 0)):
        side, positions = tree.k**below, numbers * tree.width - tree.upper_bits * (not below)
        nodes = nodes_at(tree.upper if below else tree.leaves, positions, tree.width).astype("<u4")
        parents, children = np.nonzero(
            np.unpackbits(nodes[:, None].view(np.uint8), 1, tree.width, "little")
        )
        corners = [
            x[parents] + y * side for x, y in zip(corners, np.divmod(children, tree.k), strict=True)
        ]
        if below:
            numbers = rank(tree, positions[parents] + children).astype(np.int64) + 1
        for axis, wanted in enumerate((rows, columns)):
            if wanted is not None:
                is_kept = (corners[axis] + side > wanted.start) & (corners[axis] < wanted.stop)
                corners, numbers = (
                    [x[is_kept] for x in corners],
                    numbers[is_kept] if below else numbers,
                )
    return corners[0], corners[1]
