"""Prints the bytes by which 100,000 calls of all ops grow the process or its device.

It then prints the same with 100 bytes leaked in each call, which the measure must show.
"""

import ctypes
import os
from itertools import cycle, islice
from pathlib import Path

import jax
import numpy as np

import jax_ops as jo
from jax_ops import sim
from tests.cases import CASES
from tests.cases.transforms import value_and_gradients


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("sizes", ctypes.c_size_t * 10),)


def bytes_in_use():
    """Resident, allocated, and on the device. A leak into freed memory is not in the first."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    heap = ctypes.CDLL(None).mallinfo2
    heap.restype = Heap
    _, _, _, _, mapped, _, _, used, _, _ = heap().sizes
    on_device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
    return np.array([resident, mapped + used, on_device])


def calls():
    rng = np.random.default_rng(0)
    for case in CASES:
        args = case.draw(rng)
        yield jax.jit(value_and_gradients(case.op, args)), jax.device_put(args)
    W, cells = jo.CSR.fromdense(np.ones((9, 9))), sim.Population("cells", 9, sim.LIF())
    network = sim.Network([cells], [sim.Projection(cells, cells, W)], [sim.Constant(cells, 900)])
    yield jax.jit(lambda state: network.run(state, 3)), [network.init()]
    yield W.__rmatmul__, [np.ones(9, bool)]


def main():
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    turns, leaked = cycle(calls()), []

    def after(count, leak=0):
        for _ in range(count // 100):
            jax.block_until_ready([function(*args) for function, args in islice(turns, 100)])
            leaked.append(os.urandom(100 * leak))
        return bytes_in_use()

    # A leak grows in every stretch, while the pools of jax 0.9 grow once.
    growth = np.diff([after(10_000), after(100_000), after(100_000), after(100_000, 100)], axis=0)
    print(growth[:2].max(axis=1).min(), growth[2].max())


if __name__ == "__main__":
    main()
