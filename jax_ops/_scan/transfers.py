"""What joins the neurons of a cycle, and that in plain JAX.

A transfer takes operands from the step, and may give it a result.

| Kind | Operands | Result | Arrays |
| --- | --- | --- | --- |
| multiply | A vector | Its product | A square matrix |
| deliver | Spikes, whose rows are added to a ring | | The slots, and a matrix |
| take | | The ring's current slot, which is cleared | The slots |
| put | What the current slot is set to | | The slots |
| pull | Where the result matters | The ring, summed along each row | The slots, and a matrix |
| learn | The same, and spikes | The same. It also sums the weights' gradient. | The same |

The last three are the transposes of `take` and `deliver`. The slots are the current one in each
step. A sparse matrix is its weights, its places and its `indptr`. An entry's place is its delay
times the ring's targets plus its target, or -1.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._sparse.index import Structure
from jax_ops._synapse.delay import Timing, deliver_as
from jax_ops._synapse.ring import take_arrivals

_OPERANDS = {"take": 0, "learn": 2}


class Transfer(NamedTuple):
    kind: str
    # Of its operands and its result.
    width: int
    ring: int = 0

    @property
    def operands(self) -> int:
        return _OPERANDS.get(self.kind, 1)

    @property
    def results(self) -> int:
        return int(self.kind not in ("deliver", "put"))

    @property
    def arrays(self) -> int:
        return 4 if self.kind in ("deliver", "pull", "learn") else 1

    def transposed(self, learns: bool) -> "Transfer":
        kinds = {"take": "put", "deliver": "learn" if learns else "pull"}
        return self._replace(kind=kinds.get(self.kind, self.kind))


class Ring(NamedTuple):
    slots: int
    targets: int
    # A private one stands for a product: it is neither an operand nor a result, its entries have no
    # delay, and its two slots alternate.
    is_private: bool = False
    # Whether a step takes one slot, and delivers only to others.
    spares_current: bool = False
    # Whether neighbouring entries are the taps of one delay, and so reach neighbouring slots.
    has_taps: bool = False


def grouped(values: Iterable[Any], transfers: Sequence[Transfer], count: str) -> list[list[Any]]:
    """Their "operands", "results" or "arrays", in a list for each."""
    others = iter(values)
    return [[next(others) for _ in range(getattr(each, count))] for each in transfers]


def through_ring(
    transfer: Transfer, arrays: Sequence[Any], row: Any, ring: jax.Array, operands: Sequence[Any]
) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
    """The ring afterwards, any result, and any term of the weights' gradient."""
    now, (*batch, slots, targets) = arrays[0][row], ring.shape
    if transfer.kind == "take":
        arrived, ring = take_arrivals(ring, now)
        return ring, [arrived], []
    if transfer.kind == "put":
        return lax.dynamic_update_index_in_dim(ring, operands[0], now, len(batch)), [], []
    _, weights, places, indptr = arrays
    delays, columns = jnp.divmod(jnp.maximum(places, 0), targets)
    structure = Structure(jnp.where(places < 0, -1, columns), indptr, (transfer.width, targets))

    def delivered(spikes: jax.Array, weights: jax.Array) -> jax.Array:
        given = ring, spikes, now, weights, delays, (structure, None)
        return deliver_as(*given, dtype=ring.dtype, timing=Timing(0, slots - 1))

    if transfer.kind == "deliver":
        return delivered(operands[0], weights), [], []
    pulled, gradient = jax.vjp(delivered, operands[-1], weights)[1](ring)
    return ring, [pulled], [gradient] * (transfer.kind == "learn")
