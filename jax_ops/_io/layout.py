"""The layout of a `.spire` file. Other programs share it, so it must not change."""

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np

HEADER = struct.Struct(">I")
MAX_NEURONS = 2**32 - 1
VALUE = np.dtype("<f4")

PathLike = str | os.PathLike[str]


def as_path(value: Any) -> Path:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(value).__name__}")
    return Path(os.fsdecode(value))
