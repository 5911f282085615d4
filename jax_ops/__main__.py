"""`python -m jax_ops`: prints the set-up, and checks the kernels on every local device."""

import platform
import sys
from importlib.metadata import PackageNotFoundError, version

import jax
import numpy as np

import jax_ops as jo
from jax_ops import _native

_PACKAGES = ["jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "numpy"]


def _print_setup() -> None:
    print(f"jax-ops {jo.__version__}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        try:
            print(package, version(package))
        except PackageNotFoundError:
            continue
    try:
        path, (major, minor) = _native.nvrtc()
        print(f"NVRTC {major}.{minor} at {path}")
    except RuntimeError:
        print("NVRTC not found (only a GPU needs it)")
    try:
        major, minor = divmod(_native.driver_version() // 10, 100)
        print(f"Driver for CUDA {major}.{minor}")
    except RuntimeError:
        print("No CUDA driver (only a GPU needs one)")


def _wrong_results() -> list[str]:
    """Runs each kernel on small integers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    dense = (rng.integers(1, 9, (64, 64)) * (rng.random((64, 64)) < 0.2)).astype(np.float32)
    s = rng.random(64) < 0.3
    W = jo.CSR.fromdense(dense)
    gradient = jax.grad(lambda data: (s @ W.with_data(data)).sum())(W.data)
    results = {
        "s @ W": (s @ W, s @ dense),
        "W @ s": (W @ s, dense @ s),
        "the weight gradient": (gradient, s[np.nonzero(dense)[0]]),
    }
    # Fetching the results first lets an error in a kernel surface; `array_equal` would hide it.
    return [name for name, pair in jax.device_get(results).items() if not np.array_equal(*pair)]


def _main() -> int:
    _print_setup()
    failed = False
    for device in dict.fromkeys([*jax.local_devices(), *_cpu_device()]):
        try:
            with jax.default_device(device):
                problem = ", ".join(f"{name} is wrong" for name in _wrong_results())
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            problem = str(error)
        print(
            f"{device} ({device.device_kind}): self-check",
            f"FAILED: {problem}" if problem else "passed",
        )
        failed |= bool(problem)
    return int(failed)


def _cpu_device() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cpu")[:1]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return []


if __name__ == "__main__":
    sys.exit(_main())
