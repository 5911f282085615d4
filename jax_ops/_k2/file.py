"""The file of a k2-tree, which docs/sparse.md describes."""

import struct
from pathlib import Path

import numpy as np

from jax_ops._arrays import MAX_AXIS
from jax_ops._io.partial import write_whole
from jax_ops._k2.tree import (
    MOST_K,
    SUPERBLOCK,
    Tree,
    edges_within,
    nodes_at,
    ones,
    rank,
    with_ranks,
)

_MAGIC, _HEADER = 0x4B325452, struct.Struct("<I6i4Q")
_TYPES = "<u4", "<u4", "<u4", "<u2"
# Nodes that are checked at once.
_CHUNK = 1 << 20


def save(tree: Tree, path: Path) -> None:
    (size, columns), padded = tree.shape, tree.k**tree.height
    if size != columns or padded > MAX_AXIS:
        raise ValueError(
            f"the file holds a square graph whose side, padded to a power of k, is at most "
            f"{MAX_AXIS}; this one has shape {tree.shape}, so pickle it"
        )
    arrays = list(map(np.asarray, (tree.upper, tree.leaves, tree.superblocks, tree.ranks), _TYPES))
    sizes = tree.k, SUPERBLOCK, size, padded, tree.height, tree.upper_bits, *map(len, arrays)
    write_whole(path, None, [_HEADER.pack(_MAGIC, *sizes), *(x.view(np.uint8) for x in arrays)])


def load(path: Path) -> Tree:
    def check(holds: object, fault: str) -> None:
        if not holds:
            raise ValueError(f"{path} is a damaged k2-tree: {fault}")

    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if header[:4] != _MAGIC.to_bytes(4, "little"):
            raise ValueError(f"{path} is not a k2-tree: it starts with {header[:4]!r}")
        check(len(header) == _HEADER.size, "it ends within its header")
        _, k, superblock, size, padded, height, upper_bits, *lengths = _HEADER.unpack(header)
        check(2 <= k <= MOST_K, f"k is {k}, and must be from 2 to {MOST_K}")
        check(superblock == SUPERBLOCK, f"a superblock has {superblock} words, not {SUPERBLOCK}")
        is_power = 1 <= height < 32 and k**height == padded
        check(
            is_power and 0 <= size <= padded,
            f"a side of {size}, padded to {padded}, is not {k}^{height}",
        )
        expected = _HEADER.size + sum(
            n * np.dtype(x).itemsize for n, x in zip(lengths, _TYPES, strict=True)
        )
        check((found := path.stat().st_size) == expected, f"it has {found} bytes, not {expected}")
        upper, leaves, *tables = (
            np.fromfile(file, x, n) for n, x in zip(lengths, _TYPES, strict=True)
        )

    check(
        upper_bits >= 0 and len(upper) == -(-upper_bits // 32), "its upper levels have another size"
    )
    tree = with_ranks(upper, leaves, (size, size), k, height, upper_bits)
    for given, own in zip(tables, (tree.superblocks, tree.ranks), strict=True):
        # A writer may end a table with the total.
        check(
            len(given) <= len(own) + 1 and np.array_equal(given[: len(own)], own),
            "its ranks do not count its bits",
        )
    end = tree.width
    for _ in range(height - 1):
        check(end <= upper_bits, "a level is missing")
        start, end = end, tree.width * (1 + _ones_before(tree, end))
    check(upper_bits == (start if height > 1 else 0), "its levels do not end with its bits")
    check(len(leaves) == -(-(end - upper_bits) // 32), "its last level has another size")
    for words, bits in (upper, upper_bits), (leaves, end - upper_bits):
        check(not (bits % 32 and words[-1] >> bits % 32), "there are bits past its end")
        for first in range(0, bits * (end > tree.width), _CHUNK * tree.width):
            positions = np.arange(first, min(first + _CHUNK * tree.width, bits), tree.width)
            check(nodes_at(words, positions, tree.width).all(), "a node is empty")
    outside = range(size, padded)
    strays = edges_within(tree, rows=outside)[0], edges_within(tree, columns=outside)[0]
    check(not any(map(len, strays)), f"an edge lies outside its {size} neurons")
    return tree


def _ones_before(tree: Tree, position: int) -> int:
    is_past = position >= 32 * len(tree.upper)
    return ones(tree.upper) if is_past else int(rank(tree, np.array([position]))[0])
