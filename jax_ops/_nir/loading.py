"""From a NIR graph to a `Model`."""

import os
from collections import defaultdict, deque
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from jax_ops._arrays import as_array, as_floats, check_range
from jax_ops._extras import imported
from jax_ops._io.layout import as_path
from jax_ops._layers.constant import Constant, broadcasts
from jax_ops._nir.model import Model
from jax_ops._nir.nodes import FIELDS, Node, output_shape

Edge = tuple[str, str]


def package() -> Any:
    return imported("nir", "nir")


def as_step(dt: Any) -> float:
    if (step := Constant.of("dt", dt, 1e-30, 1e30, "must be positive and finite")).shape:
        raise TypeError(f"dt must be one number, got shape {step.shape}")
    return float(step.values)


def load(path_or_graph: Any, dt: float) -> Model:
    """A model that runs a graph on `jax_ops.scan`, and can be trained.

    Nodes advance by forward Euler, the current before the potential. A spike crosses a feed-forward
    edge in the same step, and the edge that leaves a neuron and closes a cycle takes one step.

    Args:
        path_or_graph: A `.nir` file, or a `nir.NIRGraph`.
        dt: The step, in the graph's unit of time. Delays round to the nearest step.
    """
    graph, step = path_or_graph, as_step(dt)
    if isinstance(graph, str | bytes | os.PathLike):
        graph = _read(as_path(graph))
    if not isinstance(graph, package().NIRGraph):
        raise TypeError(f"path_or_graph must be a path or a NIRGraph, got {type(graph).__name__}")
    given, edges = _flattened(graph, "")
    inputs, outputs = (tuple(sorted(_ports(graph, kind))) for kind in ("Input", "Output"))
    if not (inputs and outputs):
        raise ValueError("a graph must have an Input and an Output")
    nodes, parameters = {}, dict[str, Any]()
    for name, node in given.items():
        try:
            nodes[name], trained = _converted(name, node, name in inputs)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the {type(node).__name__} {name!r} is not valid: {error}") from None
        parameters |= {name: trained} if trained else {}
    nodes = _broadcast(nodes, edges, inputs, parameters)
    model = Model(parameters, step, _in_order(nodes, edges, inputs), inputs, outputs)
    model._shapes()
    return model


def _read(path: Any) -> Any:
    nir = package()
    path.open("rb").close()
    try:
        return nir.read(path, type_check=False)
    except Exception as error:  # HDF5 and `nir` raise a dozen kinds, assertions among them.
        raise ValueError(f"{path} is damaged, or is not a NIR graph: {error}") from error


def _ports(graph: Any, kind: str) -> list[str]:
    return [name for name, node in graph.nodes.items() if type(node).__name__ == kind]


def _flattened(graph: Any, prefix: str) -> tuple[dict[str, Any], list[Edge]]:
    """An edge names a nested graph, or one of its nodes after a dot."""
    nodes, edges = dict[str, Any](), list[Edge]()
    for name, node in graph.nodes.items():
        own, inner = (
            _flattened(node, f"{prefix}{name}.")
            if hasattr(node, "nodes")
            else ({prefix + name: node}, [])
        )
        if twice := own.keys() & nodes.keys():
            raise ValueError(f"two nodes are named {twice.pop()!r}")
        nodes, edges = nodes | own, edges + inner

    def end(name: str, kind: str) -> str:
        if hasattr(nested := graph.nodes.get(name), "nodes"):
            if len(ports := _ports(nested, kind)) != 1:
                raise ValueError(f"an edge must name one {kind} of {prefix + name!r}, of {ports}")
            name = f"{name}.{ports[0]}"
        if prefix + name not in nodes:
            raise ValueError(f"an edge names {prefix + name!r}, but there is no such node")
        return prefix + name

    return nodes, edges + [(end(a, "Output"), end(b, "Input")) for a, b in graph.edges]


def _converted(name: str, node: Any, is_input: bool) -> tuple[Node, dict[str, Any]]:
    if (kind := type(node).__name__) not in FIELDS:
        raise TypeError(f"NIR 1.0 has only {', '.join(FIELDS)}")
    (weights, constants, options), trained = FIELDS[kind], {}
    for key in weights:
        most = float(np.finfo(np.float32).max)
        check_range(key, array := as_array(key, getattr(node, key)), -most, most, "must be finite")
        trained[key] = as_floats(key, array)
    own = tuple((key, _constant(key, getattr(node, key))) for key in constants)
    shape = np.broadcast_shapes(*(x.shape for _, x in own)) if own else None
    shape = (
        tuple(np.atleast_1d(node.input_type["input"]).astype(int).tolist()) if is_input else shape
    )
    return Node(
        name, kind, own, tuple((key, _option(key, getattr(node, key))) for key in options), shape
    ), trained


def _constant(name: str, value: Any) -> Constant:
    if name == "delay":
        return Constant.of(name, value, 0, 1e30, "must be finite and not negative")
    return (Constant.positive if name.startswith("tau") else Constant.finite)(name, value)


def _option(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    numbers = np.asarray(value)
    if numbers.ndim > 1 or np.any(numbers % 1):
        raise ValueError(f"{name} must be whole numbers, got {value}")
    return tuple(numbers.astype(int).tolist()) if numbers.ndim else int(numbers)


def _in_order(
    nodes: dict[str, Node], edges: list[Edge], inputs: tuple[str, ...]
) -> tuple[Node, ...]:
    targets, fed = _targets(edges), {*inputs, *(b for _, b in edges)}
    if unfed := nodes.keys() - fed:
        raise ValueError(f"no edge leads to {min(unfed)!r}")
    late = list[Edge]()
    while cycle := _first_cycle(targets, [*inputs, *sorted(nodes)]):
        closing = [
            (a, b) for a, b in zip(cycle, [*cycle[1:], cycle[0]], strict=True) if nodes[a].is_neuron
        ]
        if not closing:
            raise ValueError(
                f"the cycle through {cycle} has no neuron, so no step comes first in it"
            )
        late.append(closing[-1])
        targets[late[-1][0]].remove(late[-1][1])
    sources, late_sources = ({name: list[str]() for name in sorted(nodes)} for _ in range(2))
    for a, b in sorted((a, b) for a, own in targets.items() for b in own):
        sources[b].append(a)
    for a, b in late:
        late_sources[b].append(a)
    return tuple(
        replace(nodes[name], sources=tuple(sources[name]), late_sources=tuple(late_sources[name]))
        for name in TopologicalSorter(sources).static_order()
    )


def _broadcast(
    nodes: dict[str, Node], edges: list[Edge], inputs: tuple[str, ...], parameters: dict[str, Any]
) -> dict[str, Node]:
    """Fields may be shared by a node's neurons, which then take the shape of their input."""
    targets, reached = _targets(edges), dict[str, Node]()
    waiting = deque((name, nodes[name].shape or ()) for name in inputs)
    while waiting:
        name, given = waiting.popleft()
        if name not in reached:
            is_shared = (node := nodes[name]).constants and broadcasts(node.shape or (), given)
            reached[name] = replace(node, shape=given) if is_shared else node
            shape = output_shape(reached[name], parameters.get(name, {}), given)
            waiting.extend((target, shape) for target in targets[name])
    return nodes | reached


def _targets(edges: list[Edge]) -> dict[str, list[str]]:
    targets = defaultdict(list)
    for a, b in sorted(edges):
        targets[a].append(b)
    return targets


def _first_cycle(targets: dict[str, list[str]], roots: list[str]) -> list[str]:
    """From the node at which a search from the roots enters it."""
    path, waiting, done = dict[str, None](), [iter(roots)], set[str]()
    while waiting:
        if (name := next(waiting[-1], None)) is None:
            waiting.pop()
            done.update(path.popitem()[:1] if path else ())
        elif name in path:
            return list(path)[list(path).index(name) :]
        elif name not in done:
            path[name] = None
            waiting.append(iter(targets.get(name, ())))
    return []
