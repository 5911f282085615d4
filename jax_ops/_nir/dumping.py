"""From a `Model`, or from layers, to a NIR graph."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_ops._arrays import as_array
from jax_ops._layers import layers
from jax_ops._layers.neurons import Cell, decay_of
from jax_ops._nir.loading import as_step, package
from jax_ops._nir.model import Model
from jax_ops._nir.nodes import Node

_INEXPRESSIBLE = {
    layers.Delayed: "delays for each entry",
    layers.SpikeLinear: "the rounding of inputs to spike counts",
}


def dump(model: Any, dt: float, *, shape: tuple[int, ...] | None = None) -> Any:
    """The `nir.NIRGraph` that `load` runs as this model runs, for `nir.write`.

    What NIR cannot express raises a `ValueError` that names it.

    Args:
        model: A `Model`, a layer, or layers in a list or a framework's `Sequential`. Those may
            include the framework's `Linear`.
        dt: What a step is in the graph's unit of time.
        shape: Of one input, if the first layer has no weights to show it.
    """
    step = as_step(dt)
    nodes, edges = (
        _of_model(model, step) if isinstance(model, Model) else _of_layers(model, step, shape)
    )
    return package().NIRGraph(nodes, edges, metadata={}, type_check=False)


def _on_host(name: str, value: Any) -> np.ndarray:
    array = np.array(as_array(name, value))
    return array if array.dtype == np.float64 else array.astype(np.float32)


def _of_model(model: Model, dt: float) -> tuple[dict[str, Any], list[Any]]:
    nir, shapes = package(), model._shapes()

    def converted(node: Node) -> Any:
        shape = np.array(shapes[node.name], int)
        if node.name in (*model._inputs, *model._outputs):
            return getattr(nir, node.kind)(shape)
        if node.kind in ("Input", "Output"):  # Of a graph that was nested.
            return nir.Scale(np.ones(shapes[node.name], np.float32))
        fields: dict[str, Any] = {
            k: _on_host(k, x) for k, x in model.parameters.get(node.name, {}).items()
        }
        fields |= {k: np.array(x) if isinstance(x, tuple) else x for k, x in node.options}
        for key, values in node.values.items():
            # The same steps at another dt.
            is_time, is_rate = (
                key.startswith("tau") or key == "delay",
                node.kind in ("I", "IF") and key == "r",
            )
            fields[key] = np.broadcast_to(values, shape) * (dt / model.dt) ** (is_time - is_rate)
        given = np.array(shapes[(*node.sources, *node.late_sources)[0]], int)
        made = getattr(nir, node.kind)(
            **fields, **({"input_type": given} if node.kind == "Flatten" else {})
        )
        made.input_type, made.output_type = {"input": given}, {"output": shape}
        return made

    edges = [(a, node.name) for node in model._nodes for a in (*node.sources, *node.late_sources)]
    return {node.name: converted(node) for node in model._nodes}, edges


def _each_layer(model: Any) -> Iterator[Any]:
    if isinstance(model, list | tuple) or type(model).__name__ == "Sequential":
        for part in getattr(model, "layers", model):
            yield from _each_layer(part)
    else:
        yield model


def _of_layers(model: Any, dt: float, shape: Any) -> tuple[dict[str, Any], list[Any]]:
    nir, nodes, edges, last = package(), dict[str, Any](), list[Any](), "input"
    for number, layer in enumerate(_each_layer(model)):
        name, weights = f"{number}_{type(layer).__name__}", _weights_of(layer)
        shape = weights[0].shape[1:] if shape is None and weights else shape
        if shape is None:
            raise TypeError("the first layer has no weights, so give the shape of one input")
        if weights and tuple(shape) != weights[0].shape[1:]:
            raise ValueError(f"layer {number} takes shape {weights[0].shape[1:]}, but gets {shape}")
        if not nodes:
            nodes[last] = nir.Input(np.array(shape))
        connection = weights and (nir.Linear if len(weights) == 1 else nir.Affine)(*weights)
        nodes[name] = (
            _neurons(layer.cell, tuple(shape), dt) if hasattr(layer, "cell") else connection
        )
        if isinstance(layer, layers.Recurrent):
            nodes[feedback := f"{name}_feedback"] = connection
            edges += [(name, feedback), (feedback, name)]
        edges.append((last, name))
        last, shape = name, weights[0].shape[:1] if weights else shape
    if not nodes:
        raise ValueError("model has no layers")
    return nodes | {"output": nir.Output(np.array(shape))}, [*edges, (last, "output")]


def _weights_of(layer: Any) -> list[np.ndarray]:
    """Any matrix of outputs by inputs, and any bias."""
    kind, home = type(layer).__name__, type(layer).__module__.split(".")[0]
    for known, what in _INEXPRESSIBLE.items():
        if isinstance(layer, known):
            raise ValueError(f"NIR cannot express {what}, which a {kind} has")
    if isinstance(layer, layers.SparseLinear | layers.Recurrent):
        weight = (layer.W if layer.structure is None else layer.W.todense()).T
    elif isinstance(layer, layers.Layer) and hasattr(layer, "cell"):
        return []
    elif (home, kind) in (("flax", "Linear"), ("equinox", "Linear")):
        weight = layer.kernel[...].T if home == "flax" else layer.weight
    else:
        raise ValueError(
            f"dump takes a Model, our layers, and a Linear or a Sequential, not a {kind}"
        )
    bias = getattr(layer, "bias", None)
    return [_on_host("weight", weight), *([] if bias is None else [_on_host("bias", bias[...])])]


def _neurons(cell: Cell, shape: tuple[int, ...], dt: float) -> Any:
    for is_used, what in (cell.adaptation, "adaptation"), (cell.soft_reset, "reset by subtraction"):
        if is_used:
            raise ValueError(f"NIR cannot express {what}")
    nir, ones, leak = package(), np.ones(shape), 1 - decay_of(cell.tau)
    firing = [] if cell.threshold is None else [ones * cell.threshold.values, 0 * ones]
    if not np.any(leak):
        return (nir.IF if firing else nir.I)(ones / dt, *firing)
    # Beside others that leak, one that does not takes longer than any float32 can tell.
    steps = ones / np.maximum(leak, 1e-20)
    return (nir.LIF if firing else nir.LI)(dt * steps, steps, 0 * ones, *firing)
