"""From importing a library to its first product, in a fresh process with nothing cached."""

import os
import subprocess
import sys
from collections.abc import Iterable
from importlib.util import find_spec

from benchmarks.harness import OURS, Timing

NAME = "import and first result"

_PROGRAM = """
import tempfile, time
import jax.numpy as jnp
arrays = jnp.array([2.0, 3.0]), jnp.array([1, 0]), jnp.array([0, 1, 2])
s = jnp.array([True, False])
(arrays[0] + s).block_until_ready()  # JAX's own start, and its compiler's.
with tempfile.TemporaryDirectory() as cache:
    start = time.perf_counter()
    {product}
    if y.tolist() != [0, 2]:
        raise SystemExit(f"wrong result: {{y}}")
    print(time.perf_counter() - start)
"""

_PRODUCTS = {
    OURS: "import jax_ops as jo; y = s @ jo.CSR(arrays, shape=(2, 2))",
    "brainevent": "import brainevent as be; be.set_cache_dir(cache); "
    "y = be.BinaryArray(s) @ be.CSR(arrays, shape=(2, 2))",
}


def measure(libraries: Iterable[str] | None) -> list[Timing]:
    """Call this before JAX takes the GPU's memory."""
    timings = []
    for library, product in _PRODUCTS.items():
        if (libraries is None or library in libraries) and find_spec(library.replace("-", "_")):
            command = [sys.executable, "-c", _PROGRAM.format(product=product)]
            # From 12.9, NVRTC shares the driver's cache on disk.
            output = subprocess.check_output(command, env=os.environ | {"CUDA_CACHE_DISABLE": "1"})
            microseconds = round(1e6 * float(output.split()[-1]), 0)
            timings.append(Timing(NAME, library, "s @ W", microseconds, microseconds, microseconds))
    return timings
