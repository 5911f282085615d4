"""What each kind of node does in a step. Arrays have a first axis over the batch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._layers.constant import Constant, beside
from jax_ops._pickling import Pickled
from jax_ops._sparse.matrix import CSR
from jax_ops._surrogate import spike
from jax_ops._synapse.delivery import deliver_delayed
from jax_ops._synapse.ring import take_arrivals

Arrays = dict[str, jax.Array]

_CONVOLUTION, _POOL = "input_shape stride padding dilation groups", "kernel_size stride padding"
# For each kind, its fields: those that are trained, those for each neuron, and its options.
FIELDS = {
    kind: tuple(names.split() for names in groups)
    for kind, groups in {
        "Input": ("", "", ""),
        "Output": ("", "", ""),
        "Affine": ("weight bias", "", ""),
        "Linear": ("weight", "", ""),
        "Scale": ("scale", "", ""),
        "Conv1d": ("weight bias", "", _CONVOLUTION),
        "Conv2d": ("weight bias", "", _CONVOLUTION),
        "SumPool2d": ("", "", _POOL),
        "AvgPool2d": ("", "", _POOL),
        "Flatten": ("", "", "start_dim end_dim"),
        "Delay": ("", "delay", ""),
        "Threshold": ("", "threshold", ""),
        "I": ("", "r", ""),
        "IF": ("", "r v_threshold v_reset", ""),
        "LI": ("", "tau r v_leak", ""),
        "LIF": ("", "tau r v_leak v_threshold v_reset", ""),
        "CubaLI": ("", "tau_syn tau_mem r v_leak w_in", ""),
        "CubaLIF": ("", "tau_syn tau_mem r v_leak v_threshold v_reset w_in", ""),
    }.items()
}
MAX_DELAY_STEPS = 2**20


@dataclass(frozen=True)
class Node(Pickled):
    name: str
    kind: str
    constants: tuple[tuple[str, Constant], ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    # Of its output, without the batch, if its fields say.
    shape: tuple[int, ...] | None = None
    # The nodes that feed it in the same step, and those that do a step later.
    sources: tuple[str, ...] = ()
    late_sources: tuple[str, ...] = ()

    @property
    def is_neuron(self) -> bool:
        return bool(self.constants) and self.kind != "Delay"

    @property
    def values(self) -> dict[str, np.ndarray]:
        return {name: constant.values for name, constant in self.constants}

    def delay_steps(self, dt: float) -> np.ndarray:
        steps = np.floor(np.broadcast_to(self.values["delay"], self.shape or ()) / dt + 0.5).ravel()
        if (longest := steps.max(initial=0)) > MAX_DELAY_STEPS:
            raise ValueError(f"a delay may be {MAX_DELAY_STEPS} steps, not {longest:.0f}")
        return steps.astype(np.int32)


@contextmanager
def blamed(node: Node) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"the {node.kind} {node.name!r} does not fit its graph: {error}") from None


def output_shape(node: Node, trained: Arrays, given: tuple[int, ...]) -> tuple[int, ...]:
    if node.shape is not None:
        return node.shape
    with blamed(node):
        return jax.eval_shape(lambda: _stateless(node, trained, jnp.zeros((1, *given)))).shape[1:]


def start(node: Node, batch: int, dtype: np.dtype, dt: float) -> Arrays:
    if node.kind == "Delay":
        steps = node.delay_steps(dt)
        return {"ring": jnp.zeros((batch, steps.max(initial=0) + 1, len(steps)), dtype)}
    if "r" not in (own := node.values):
        return {}
    zeros = jnp.zeros((batch, *(node.shape or ())), dtype)
    return {"v": zeros + beside(own.get("v_leak", 0), zeros)} | (
        {"i": zeros} if "tau_syn" in own else {}
    )


def step(
    node: Node, trained: Arrays, state: Arrays, x: jax.Array, now: jax.Array, dt: float
) -> tuple[Arrays, jax.Array]:
    if node.shape is not None and x.shape[1:] != node.shape:
        raise ValueError(f"it takes shape {node.shape}, but gets {x.shape[1:]}")
    if node.kind == "Delay":
        size = len(steps := node.delay_steps(dt))
        identity = CSR(
            (np.ones((), x.dtype), np.arange(size), np.arange(size + 1)), shape=(size, size)
        )
        ring = deliver_delayed(state["ring"], now, x.reshape(len(x), size), identity, steps)
        arrived, ring = take_arrivals(ring, now)
        return {"ring": ring}, arrived.reshape(x.shape)
    if node.kind == "Threshold":
        return {}, spike(x - beside(node.values["threshold"], x))
    if node.is_neuron:
        return _neuron(node.values, state, x, dt)
    return {}, _stateless(node, trained, x)


def _stateless(node: Node, trained: Arrays, x: jax.Array) -> jax.Array:
    weights = {name: array.astype(x.dtype) for name, array in trained.items()}
    return _STATELESS[node.kind](x, **weights, **dict(node.options))


def _neuron(
    own: dict[str, np.ndarray], state: Arrays, x: jax.Array, dt: float
) -> tuple[Arrays, jax.Array]:
    """Forward Euler, with the current before the potential."""
    v, after = state["v"], {}
    if "tau_syn" in own:
        share = dt / own["tau_syn"]
        after["i"] = x = beside(1 - share, v) * state["i"] + beside(share * own["w_in"], v) * x
    if "v_leak" in own:
        share = dt / own["tau" if "tau" in own else "tau_mem"]
        v = (
            beside(1 - share, v) * v
            + beside(share * own["r"], v) * x
            + beside(share * own["v_leak"], v)
        )
    else:
        v = v + beside(dt * own["r"], v) * x
    if "v_threshold" not in own:
        return after | {"v": v}, v
    climb = own["v_threshold"] - own["v_reset"]
    fired = spike(
        (v - beside(own["v_threshold"], v)) * beside(1 / np.where(climb > 0, climb, 1), v)
    )
    return after | {"v": v * (1 - fired) + beside(own["v_reset"], v) * fired}, fired


def _affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    if x.shape[1:][-1:] != weight.shape[-1:]:
        raise ValueError(f"its weight has shape {weight.shape}, but it gets {x.shape[1:]}")
    y = x @ weight.T if weight.ndim == 2 else jnp.einsum("...oi,b...i->b...o", weight, x)
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape)


def _each(value: Any, axes: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(value, axes).tolist())


def _convolved(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    **_: Any,
) -> jax.Array:
    axes = weight.ndim - 2
    ends = padding.upper() if isinstance(padding, str) else [(n, n) for n in _each(padding, axes)]
    y = lax.conv_general_dilated(
        x,
        weight,
        _each(stride, axes),
        ends,
        rhs_dilation=_each(dilation, axes),
        feature_group_count=groups,
    )
    return y + bias.reshape(1, -1, *[1] * axes)


def _summed(x: jax.Array, kernel_size: Any, stride: Any, padding: Any) -> jax.Array:
    window, strides = ((1,) * (x.ndim - 2) + _each(sizes, 2) for sizes in (kernel_size, stride))
    ends = [(0, 0)] * (x.ndim - 2) + [(n, n) for n in _each(padding, 2)]
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, window, strides, ends)


def _flattened(x: jax.Array, start_dim: int, end_dim: int) -> jax.Array:
    first, last = (
        np.lib.array_utils.normalize_axis_index(k, x.ndim - 1) for k in (start_dim, end_dim)
    )
    return lax.collapse(x, first + 1, last + 2)


_STATELESS: dict[str, Any] = {
    "Input": lambda x: x,
    "Output": lambda x: x,
    "Affine": _affine,
    "Linear": _affine,
    "Scale": lambda x, scale: x * jnp.broadcast_to(scale, x.shape),
    "Conv1d": _convolved,
    "Conv2d": _convolved,
    "SumPool2d": _summed,
    "AvgPool2d": lambda x, **pool: _summed(x, **pool) / math.prod(_each(pool["kernel_size"], 2)),
    "Flatten": _flattened,
}
