"""Writes `api.md` from the docstrings of all that is public. `make docs` runs it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax_ops as jo

PAGE = Path(__file__).with_name("api.md")
MODULES = jo, jo.connect, jo.sim, jo.parallel, jo.io
INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings, and the tests run its examples. They assume
`jax`, `jnp` and the public names."""


def public(module: ModuleType) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: thing for name, thing in found.items() if callable(thing)}


def _members(kind: type) -> dict[str, Any]:
    """Its methods and properties, with those that it has from private classes."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if base is kind or base.__module__.startswith("jax_ops._"):
            found |= {name: getattr(kind, name, None) for name in vars(base) if name[0] != "_"}
    return {n: x for n, x in found.items() if inspect.isroutine(x) or isinstance(x, property)}


def _call(name: str, thing: Any) -> str:
    if isinstance(thing, property):
        return name
    given = inspect.signature(thing).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])
    return name + re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(bare)).replace("<factory>", "...")


def _markdown(docstring: str | None) -> Iterator[str]:
    for block in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, rest = block.partition("\n")
        if block.startswith(">>>"):
            yield f"```pycon\n{block}\n```"
        elif title in ("Args:", "Attributes:"):
            items = re.sub(r"(?m)^(\w[\w, ]*): ", r"- `\1`: ", textwrap.dedent(rest))
            yield ("" if title == "Args:" else f"{title}\n\n") + items.replace("\n    ", "\n  ")
        elif block:
            yield block


def _class_blocks(name: str, kind: type, described: dict[Any, str]) -> Iterator[str]:
    """A member that classes share is described under the first."""
    members = {own: x for own, x in _members(kind).items() if not own.startswith("tree_")}
    new = {own: x for own, x in members.items() if x.__doc__ and x not in described}
    others = [
        f"[`{own}`](#{described[x].lower()})" if x.__doc__ else f"`{own}`"
        for own, x in members.items()
        if own not in new
    ]
    for own, member in new.items():
        described[member] = name
        yield f"**`{_call(f'{name}.{own}', member)}`**"
        yield from _markdown(member.__doc__)
    if others:
        yield f"`{name}` also has {', '.join(others)}."


def _blocks() -> Iterator[str]:
    described: dict[Any, str] = {}
    yield INTRODUCTION
    for module in MODULES:
        yield f"## `{module.__name__}`"
        yield from _markdown(module.__doc__)
        for name, thing in public(module).items():
            yield f"### {name}"
            yield f"`{_call(name, thing)}`"
            yield from _markdown(thing.__doc__)
            if inspect.isclass(thing):
                yield from _class_blocks(name, thing, described)


def reference() -> str:
    return "\n\n".join(_blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
