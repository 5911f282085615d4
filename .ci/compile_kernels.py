"""`compile_kernels.py MAJOR [CAPABILITY...]`: compiles every CUDA kernel variant, with no GPU."""

import sys
from concurrent.futures import ThreadPoolExecutor

from jax_ops import _native, _nvrtc

major, *capabilities = map(int, sys.argv[1:])
capabilities = capabilities or [75, 80, 90, 120]
_native.set_nvrtc_candidates(list(_nvrtc.places(major)))
_, version = _native.nvrtc()
with ThreadPoolExecutor() as threads:
    compiled = threads.map(_native.compile_kernels, capabilities)
    for capability, kernels in zip(capabilities, compiled, strict=True):
        if not kernels or not all(cubin.startswith(b"\x7fELF") for _, cubin in kernels):
            sys.exit(f"NVRTC {version} gave no machine code for sm_{capability}")
        print(f"NVRTC {version[0]}.{version[1]}, sm_{capability}: {len(kernels)} kernels compiled")
