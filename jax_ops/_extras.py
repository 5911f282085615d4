"""Packages that only some functions need."""

from importlib import import_module
from typing import Any


def imported(module: str, extra: str | None = None) -> Any:
    """`extra` is the one of ours that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        wanted = f"'jax-ops[{extra}]'" if extra else module.split(".")[0]
        raise ModuleNotFoundError(f"this needs `pip install {wanted}`", name=error.name) from error
