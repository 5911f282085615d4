"""Refuses an installation that cannot work, before anything is registered with JAX."""

from importlib.util import find_spec
from pathlib import Path

import jax

if jax.__version_info__ < (0, 9):
    raise ImportError(f"jax-ops needs jax 0.9 or later, got {jax.__version__}: pip install -U jax")
if not find_spec("jax_ops._native"):
    raise ImportError(
        f"{Path(__file__).parent} holds the source of jax-ops, which is not built. To use an "
        "installed jax-ops, leave this folder; to work in it, run `pip install -e .`"
    )
