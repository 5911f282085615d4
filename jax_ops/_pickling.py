"""Pickles that every later release loads. One holds a public class name and a dict of fields."""

import dataclasses
import pickle
from typing import Any

# The first release wrote none, and is 1.
VERSION = 2
_KEY = "pickle version"


class Pickled:
    """By default its fields are those of a dataclass, which may gain some that have defaults."""

    def _saved(self) -> dict[str, Any]:
        """Nothing that can be worked out again."""
        return vars(self)

    def _load(self, saved: dict[str, Any]) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if field.name in saved or not field.init:
                continue
            if field.default_factory is not dataclasses.MISSING:
                saved[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                saved[field.name] = field.default
            else:
                raise pickle.UnpicklingError(
                    f"this {type(self).__name__} was saved without {field.name!r}; give that field "
                    "a default"
                )
        vars(self).update(saved)

    def __getstate__(self) -> dict[str, Any]:
        return self._saved() | {_KEY: VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = dict(state)
        if (version := saved.pop(_KEY, 1)) > VERSION:
            raise pickle.UnpicklingError(
                f"this {type(self).__name__} was saved in format {version}, and this release reads "
                f"up to {VERSION}; upgrade jax-ops"
            )
        self._load(saved)
