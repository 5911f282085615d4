"""An array that is no leaf, so that no optimiser or cast can reach it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jax_ops._arrays import as_array, check_range, is_traced
from jax_ops._pickling import Pickled


@dataclass(frozen=True, repr=False)
class Constant(Pickled):
    shape: tuple[int, ...]
    # As float64. There is only one where all are equal.
    data: bytes

    @classmethod
    def of(cls, name: str, value: Any, low: float, high: float, rule: str) -> Self:
        if is_traced(array := as_array(name, value)):
            raise TypeError(
                f"{name} is not trained, and must be concrete; write such a neuron on jo.scan"
            )
        check_range(name, array, low, high, rule)
        flat = np.asarray(array, "<f8").ravel()
        return cls(array.shape, (flat[:1] if np.all(flat == flat[:1]) else flat).tobytes())

    @classmethod
    def finite(cls, name: str, value: Any) -> Self:
        most = float(np.finfo(np.float32).max)
        return cls.of(name, value, -most, most, "must be finite")

    @classmethod
    def positive(cls, name: str, value: Any) -> Self:
        return cls.of(name, value, float(np.finfo(np.float32).tiny), np.inf, "must be positive")

    @property
    def values(self) -> np.ndarray:
        """They broadcast to its shape."""
        flat = np.frombuffer(self.data, "<f8")
        return flat.reshape(() if len(flat) == 1 else self.shape)

    def __repr__(self) -> str:
        return np.array2string(self.values, threshold=6)


def beside(values: Any, like: Any) -> np.ndarray:
    """In the dtype of an array, and with as many axes."""
    array = np.asarray(values, like.dtype)
    return array.reshape((1,) * (like.ndim - array.ndim) + array.shape) if array.ndim else array


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(
        a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False)
    )
