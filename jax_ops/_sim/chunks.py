"""Long runs, cut into chunks between which the host can report, store and stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jax_ops._sim.model.probes import (
    Counts,
    Probe,
    bytes_of,
    layout_of,
    recorded,
    rows_of,
    stride_of,
)
from jax_ops._sim.model.state import State
from jax_ops._sim.runner import Advancing

CHUNK_SECONDS = 0.5
CHUNK_BYTES = 2**25
MAX_CHUNK_STEPS = 2**20

# From the state in which some steps started, and each probe's array, to what the user gets.
Presenter = Callable[[State, list[Any]], Any]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `simulate`. `state` and `records` are what it reached, in `steps` steps."""

    def __init__(self, state: State, records: Any, steps: int) -> None:
        super().__init__(f"the simulation was stopped after {steps} steps")
        self.state, self.records, self.steps = state, records, steps

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.state, self.records, self.steps), vars(self)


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

    def __init__(self, probe: Probe, steps: int, state: State) -> None:
        layout = layout_of(probe, rows_of(probe, steps, state.steps_run) * stride_of(probe), state)
        self._is_total, self._dtype = isinstance(probe, Counts), layout.dtype
        # A narrower float would stop counting.
        self._array, self._rows = (
            np.zeros(layout.shape, np.float64 if self._is_total else self._dtype),
            0,
        )

    def add(self, piece: np.ndarray) -> None:
        if self._is_total:
            self._array += piece.astype(np.float64)
        elif len(self._array):
            self._array[self._rows : self._rows + len(piece)] = piece
            self._rows += len(piece)

    def filled(self) -> np.ndarray:
        if not self._is_total:
            return self._array[: self._rows]
        most = np.iinfo(np.int32).max if self._dtype == np.int32 else np.inf
        return np.minimum(self._array, most).astype(self._dtype)


def simulate(
    runner: Advancing,
    state: State,
    steps: int,
    probes: tuple[Probe, ...],
    present: Presenter,
    on_chunk: Callable[[State, Any], object] | None,
    progress: bool,
) -> tuple[State, Any]:
    from tqdm import tqdm  # Here, to keep the import of the package quick.

    capacity = min(1 << steps.bit_length(), MAX_CHUNK_STEPS)
    # One row of each record is needed for any chunk, however large it is.
    while bytes_of(probes, capacity, state) > bytes_of(probes, 1, state) + CHUNK_BYTES:
        capacity //= 2
    is_sized = bytes_of(probes, capacity, state) > 0
    stores = [_Store(probe, 0 if on_chunk else steps, state) for probe in probes]
    first, done, length = state, 0, 8
    bar = tqdm(total=steps, unit="step", unit_scale=True, disable=not progress)
    with bar, _deferred_interrupt() as pressed:
        while done < steps and length:
            length, start = min(length, capacity, steps - done), time.perf_counter()
            before, chunk = state, runner.run(state, length, probes, capacity * is_sized)
            state, arrays = jax.block_until_ready(chunk)
            seconds = time.perf_counter() - start
            pairs = zip(probes, map(np.asarray, arrays), strict=True)
            pieces = [recorded(probe, x, length, before.steps_run).copy() for probe, x in pairs]
            for store, piece in zip(stores, pieces, strict=True):
                store.add(piece)
            if on_chunk:
                on_chunk(state, present(before, pieces))
            bar.update(length)
            done += length
            wanted = max(int(length * min(CHUNK_SECONDS / seconds, 64)), 1)
            # Processes would otherwise wait for ever on each other's spikes.
            length = runner.least_of_all(0 if pressed.is_set() else wanted)
    are_kept = [not on_chunk or isinstance(probe, Counts) for probe in probes]
    records = present(
        first,
        [x.filled() if is_kept else None for x, is_kept in zip(stores, are_kept, strict=True)],
    )
    if pressed.is_set() or not length:
        raise Interrupted(state, records, done)
    return state, records
