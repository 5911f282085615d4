"""Long runs, cut into chunks between which the host can report, store and stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_ops._sim import engine
from jax_ops._sim.probes import Counts, Probe, bytes_of, layout_of, presented, recorded, stride_of
from jax_ops._sim.state import State

if TYPE_CHECKING:
    from jax_ops._sim.network import Network

CHUNK_SECONDS = 0.5
CHUNK_BYTES = 2**25
MAX_CHUNK_STEPS = 2**20


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `simulate`. `state` and `records` are what it reached, in `steps` steps."""

    def __init__(self, state: State, records: Any, steps: int) -> None:
        super().__init__(f"the simulation was stopped after {steps} steps")
        self.state, self.records, self.steps = state, records, steps


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that no chunk is half kept. A second one raises."""
    pressed = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def defer(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Store:
    """One probe's record on the host. Its memory is touched only as it fills."""

    def __init__(self, probe: Probe, steps: int, dtype: np.dtype) -> None:
        layout = layout_of(probe, steps - steps % stride_of(probe), dtype)
        self._array, self._rows = np.zeros(layout.shape, layout.dtype), 0
        self._is_total = isinstance(probe, Counts)

    def add(self, piece: np.ndarray) -> None:
        if self._is_total:
            self._array += piece
        elif len(self._array):
            self._array[self._rows : self._rows + len(piece)] = piece
            self._rows += len(piece)

    def filled(self) -> np.ndarray:
        return self._array if self._is_total else self._array[: self._rows]


def simulate(
    network: "Network",
    state: State,
    steps: int,
    probes: tuple[Probe, ...],
    tree: Any,
    on_chunk: Callable[[State, Any], object] | None,
    progress: bool,
) -> tuple[State, Any]:
    from tqdm import tqdm  # Here, to keep the import of the package quick.

    def as_records(arrays: list[np.ndarray]) -> Any:
        return tree.unflatten(list(map(presented, probes, arrays)))

    room = min(1 << steps.bit_length(), MAX_CHUNK_STEPS)
    while room > 1 and bytes_of(probes, room, network.dtype) > CHUNK_BYTES:
        room //= 2
    is_sized = bytes_of(probes, room, network.dtype) > 0
    stores = [_Store(probe, 0 if on_chunk else steps, network.dtype) for probe in probes]
    done, length = 0, 8
    bar = tqdm(total=steps, unit="step", unit_scale=True, disable=not progress)
    with bar, _deferred_interrupt() as pressed:
        while done < steps and not pressed.is_set():
            length, start = min(length, room, steps - done), time.perf_counter()
            chunk = engine.run(network, state, length, done, probes=probes, room=room * is_sized)
            state, arrays = jax.block_until_ready(chunk)
            seconds = time.perf_counter() - start
            pairs = zip(probes, arrays, strict=True)
            pieces = [recorded(probe, np.asarray(x), length, done).copy() for probe, x in pairs]
            for store, piece in zip(stores, pieces, strict=True):
                store.add(piece)
            if on_chunk:
                on_chunk(state, as_records(pieces))
            bar.update(length)
            done += length
            length = max(int(length * min(CHUNK_SECONDS / seconds, 64)), 1)
    records = as_records([store.filled() for store in stores])
    if pressed.is_set():
        raise Interrupted(state, records, done)
    return state, records
