"""The five ways to write a count as spikes, and the shapes of their trains."""

from dataclasses import dataclass
from typing import Any

from jax_ops._bits.pack import WORD

MOST_STEPS = 2**24


@dataclass(frozen=True)
class Coding:
    name: str
    # A spike counts 1. Otherwise the steps are bits, the most significant first.
    is_unary: bool = False
    # Spikes carry the count's sign.
    is_signed: bool = False
    is_twos_complement: bool = False

    @property
    def takes_negative_counts(self) -> bool:
        return self.is_signed or self.is_twos_complement

    def range(self, steps: int) -> tuple[int, int]:
        """The least and the greatest count in this many steps, as far as int32 goes."""
        bits = min(steps - self.is_twos_complement, WORD)
        high = steps if self.is_unary else 2**bits - 1
        low = -high - self.is_twos_complement if self.takes_negative_counts else 0
        return max(low, -(2**31)), min(high, 2**31 - 1)

    def train_shape(self, counts: tuple[int, ...], steps: int, packed: bool) -> tuple[int, ...]:
        if not packed:
            return steps, *counts
        return steps, *[2] * self.is_signed, *counts[:-1], -(-counts[-1] // WORD)

    def axes_before_counts(self, packed: bool) -> int:
        return 1 + (packed and self.is_signed)

    def attributes(self) -> dict[str, bool]:
        """What the handlers are told."""
        return {flag: value for flag, value in vars(self).items() if flag != "name"}


_CODINGS = {
    coding.name: coding
    for coding in [
        Coding("binary", is_unary=True),
        Coding("ternary", is_unary=True, is_signed=True),
        Coding("bitwise"),
        Coding("signed_bitwise", is_signed=True),
        Coding("twos_complement", is_twos_complement=True),
    ]
}


def as_coding(name: Any) -> Coding:
    if not isinstance(name, str) or name not in _CODINGS:
        raise ValueError(f"coding must be one of {list(_CODINGS)}, got {name!r}")
    return _CODINGS[name]
