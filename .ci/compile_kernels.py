"""Compiles CUDA kernels with no GPU, which also checks their structs against Rust's."""

import argparse

from jax_ops import _native, _nvrtc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("major", type=int, help="of NVRTC: 12 or 13")
parser.add_argument("capability", type=int, help="90 for sm_90")
parser.add_argument("--only", default="", help="a part of a file's path")
parser.add_argument(
    "--share",
    nargs=2,
    type=int,
    default=(0, 1),
    metavar=("I", "N"),
    help="every N-th variant from the I-th, and at least one of each kernel",
)
options = parser.parse_args()
_native.set_nvrtc_candidates(list(_nvrtc.places(options.major)))
(part, parts), variants = options.share, dict[tuple[str, str], list[int]]()
for index, (file, name) in enumerate(_native.kernel_names(options.capability)):
    if options.only in file:
        variants.setdefault((file, name.split("<")[0]), []).append(index)
chosen = [index for each in variants.values() for index in each[part::parts] or each[:1]]
cubins = [_native.compile_kernel(options.capability, index) for index in chosen]
if not cubins or not all(cubin.startswith(b"\x7fELF") for cubin in cubins):
    raise SystemExit("NVRTC gave no machine code")
major, minor = _native.nvrtc()[1]
print(f"NVRTC {major}.{minor}, sm_{options.capability}: {len(cubins)} kernels compiled")
