from collections.abc import Sequence
from pathlib import Path

VERSION: str
# A hash of the native sources.
RELEASE: str

def layout(group: str, name: str) -> int:
    """A constant of `src/cuda/layout.rs`."""

def operations(platform: str) -> list[str]:
    """Those of the IR on "cpu" or "cuda", like "lt f32 f32 bool"."""

def build_k2_tree(edges: object, k: int, height: int) -> tuple[bytes, int, bytes]:
    """From uint32 `[edges, 2]` to the upper levels' words, their bits, and the last level's."""

def handlers() -> list[tuple[str, object, object]]:
    """Each op's name, and capsules of its CPU and CUDA handlers."""

def set_nvrtc_candidates(paths: Sequence[Path | str]) -> None:
    """Lists the libraries to try, best first, when NVRTC is first needed."""

def nvrtc() -> tuple[Path, tuple[int, int]]:
    """Loads NVRTC, and returns its path and version."""

def driver_version() -> int:
    """Opens the CUDA driver, and returns its version: 12030 for 12.3."""

def kernel_names(capability: int) -> list[tuple[str, str]]:
    """The file and the name of every kernel variant that a GPU can run, such as 90 for sm_90."""

def compile_kernel(capability: int, index: int) -> bytes:
    """The cubin of one of those."""
