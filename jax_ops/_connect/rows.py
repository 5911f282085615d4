"""Fills rows of given lengths with random columns, on the host."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

# A block of rows has a random stream of its own. Changing this changes every matrix.
_BLOCK_ENTRIES = 1 << 17

# From a block's row numbers to the places that they must leave empty, as sorted keys.
Forbidden = Callable[[np.ndarray], np.ndarray]


def in_threads(work: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """NumPy and SciPy release the interpreter while they sort and draw."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(work, *arguments))


def keys_of(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Numbers that sort by row and then by column. `rows` must be int64."""
    return rows << 32 | columns


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def fill_rows(
    rng: np.random.Generator, indptr: np.ndarray, columns: int, forbidden: Forbidden, repeats: bool
) -> np.ndarray:
    """Indices that are uniform over the places allowed, and sorted within each row."""
    indices = np.empty(indptr[-1], np.int32)
    starts = np.searchsorted(indptr, np.arange(0, len(indices), _BLOCK_ENTRIES))
    cuts = np.unique(np.append(starts, len(indptr) - 1))

    def fill(block: tuple[int, int], rng: np.random.Generator) -> None:
        first, end = block
        rows, lengths = np.arange(first, end, dtype=np.int64), np.diff(indptr[first : end + 1])
        taken, own = forbidden(rows), indices[indptr[first] : indptr[end]]
        if not repeats:
            own[:] = _distinct(rng, rows, lengths, columns, taken) & 0xFFFFFFFF
        elif taken.size or len(rows) * columns > np.iinfo(np.int32).max:
            own[:] = _drawn(rng, np.repeat(rows, lengths), columns, taken, repeats) & 0xFFFFFFFF
        else:  # The same, with keys of half the width.
            starts = np.repeat(np.arange(len(rows), dtype=np.int32) * columns, lengths)
            np.add(starts, rng.integers(columns, size=len(own), dtype=np.int32), own)
            own.sort()
            own -= starts

    in_threads(fill, pairwise(cuts), rng.spawn(len(cuts) - 1))
    return indices


def _drawn(
    rng: np.random.Generator, rows: np.ndarray, columns: int, forbidden: np.ndarray, repeats: bool
) -> np.ndarray:
    """Sorted keys, one in each of `rows`. A place that is taken is drawn again."""
    rounds = [rows[:0]]
    while rows.size:
        keys = np.sort(keys_of(rows, rng.integers(columns, size=rows.size, dtype=np.int32)))
        is_free = ~_are_among(keys, forbidden)
        if not repeats:
            is_free[1:] &= keys[1:] != keys[:-1]
            for earlier in rounds:
                is_free &= ~_are_among(keys, earlier)
        rounds.append(keys[is_free])
        rows = keys[~is_free] >> 32
    return np.sort(np.concatenate(rounds), kind="stable")  # This sort merges runs.


def _are_among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    if others.size == 0:
        return np.zeros(keys.shape, bool)
    return others.take(np.searchsorted(others, keys), mode="clip") == keys


def _distinct(
    rng: np.random.Generator,
    rows: np.ndarray,
    lengths: np.ndarray,
    columns: int,
    forbidden: np.ndarray,
) -> np.ndarray:
    """A row that is more than half full draws its gaps, so that few draws are ever wasted."""
    gaps = columns - np.bincount((forbidden >> 32) - rows[0], minlength=len(rows)) - lengths
    is_full = gaps < lengths
    keys = _drawn(rng, np.repeat(rows, np.minimum(gaps, lengths)), columns, forbidden, False)
    if not is_full.any():
        return keys
    places = keys_of(rows[is_full, None], np.arange(columns)).ravel()
    filled = places[~(_are_among(places, keys) | _are_among(places, forbidden))]
    return np.sort(np.concatenate([keys[~is_full[(keys >> 32) - rows[0]]], filled]), kind="stable")
