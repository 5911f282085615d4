"""Imports point one way."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def module_of(path, top):
    parts = path.relative_to(top).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("__init__", "mod", "lib") else parts


def python_imports():
    """Each module's dotted names, also those imported inside functions or only for their types."""
    found = {}
    for path in (ROOT / "jax_ops").rglob("*.py"):
        names = found[module_of(path, ROOT)] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update((*(start + alias.name).split("."),) for alias in node.names)
    return found


def rust_paths(text):
    """With braces multiplied out."""
    while group := re.search(r"([\w:]+::)\{([^{}]*)\}", text):
        names = re.findall(r"[\w:*]+", group[2])
        text = text.replace(group[0], " ".join(group[1] + name for name in names))
    return [(*path.split("::"),) for path in re.findall(r"(?<![$\w:])\w+(?:::\w+)+", text)]


def rust_imports():
    """Each module's paths, followed through `pub use` to where they are defined."""
    found, exported = {}, {}
    for path in (ROOT / "src").rglob("*.rs"):
        module = module_of(path, ROOT / "src")
        text = re.sub("//.*", "", path.read_text().split("#[cfg(test)]")[0])
        starts = {"crate": (), "super": module[:-1]}
        starts |= {child: (*module, child) for child in re.findall(r"mod (\w+);", text)}
        for export in re.findall(r"pub(?:\(\w+\))? use [^;]+;", text):
            for first, *rest in rust_paths(export):
                exported[*module, rest[-1]] = (*starts.get(first, [first]), *rest)
            text = text.replace(export, "")
        paths = rust_paths(text)
        found[module] = {(*starts[first], *rest) for first, *rest in paths if first in starts}

    def defined(path):
        start = next((path[:k] for k in range(len(path) + 1) if path[:k] in exported), None)
        return defined(exported[start]) if start and start not in found else path

    return {module: set(map(defined, paths)) for module, paths in found.items()}


def graph(imports):
    def holder(path):
        return path if path in imports or not path else holder(path[:-1])

    # The extension is the one name in the package that has no source.
    own = {module: {x for x in paths if "_native" not in x} for module, paths in imports.items()}
    return {module: set(map(holder, paths)) - {module, ()} for module, paths in own.items()}


@pytest.mark.parametrize("imports", [python_imports, rust_imports])
def test_no_imports_form_a_cycle(imports):
    modules = graph(imports())
    assert sum(map(len, modules.values())) > 2 * len(modules)
    TopologicalSorter(modules).prepare()
