"""What each layer does. `jax_ops.nnx` and `jax_ops.equinox` say how its arrays are held."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._arrays import MAX_AXIS, as_flag, as_floats, as_size, check_range, real_dtype
from jax_ops._encode.counts import dynamic_spikes
from jax_ops._layers.constant import Constant
from jax_ops._layers.neurons import Cell
from jax_ops._quant.functions import spike_linear
from jax_ops._quant.int8 import QuantizedInt8, quantize_int8
from jax_ops._scan.functions import scan
from jax_ops._sparse.dense import as_entries
from jax_ops._sparse.matrix import CSC, CSR
from jax_ops._surrogate import Surrogate, with_slope
from jax_ops._synapse.delivery import deliver_delayed
from jax_ops._synapse.ring import take_arrivals

Weights = CSR | CSC | ArrayLike
MAX_DELAY = 2**15


class Layer:
    def _trained(self, value: jax.Array) -> Any:
        return value

    def _held(self, structure: CSR) -> Any:
        return structure

    def _value(self, held: Any) -> Any:
        return held

    def start(self, x: ArrayLike) -> Any:
        """The state before a first step, whose input is like `x`."""
        return ()

    def step(self, state: Any, x: ArrayLike) -> tuple[Any, jax.Array]:
        """One step, as `scan` and `explain_scan` take it: the next state, and the output."""
        raise NotImplementedError

    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        """All steps, which run along the first axis of `x`, from the state of `start`.

        Args:
            key: It is not used. `equinox.nn.Sequential` passes one.
        """
        xs = _as_steps(x)
        return scan(self.step, self.start(jnp.zeros_like(xs, shape=xs.shape[1:])), xs)[1]


def _as_steps(x: Any) -> jax.Array:
    if not (xs := as_floats("x", x)).ndim:
        raise ValueError("x must have a first axis of steps, but is a scalar")
    return xs


class _Connected(Layer):
    weight: Any
    structure: Any

    def _connect(self, W: Weights) -> None:
        if isinstance(W, CSR | CSC):
            W = W if isinstance(W, CSR) else W.tocsr()
            self.weight = self._trained(jnp.broadcast_to(as_floats("W", W.data), W.nnz))
            self.structure = self._held(W.with_data(np.int8(1)))
        elif (dense := as_floats("W", W)).ndim == 2:
            self.weight, self.structure = self._trained(dense), None
        else:
            raise ValueError(f"W must be a matrix of inputs by outputs, got shape {dense.shape}")

    @property
    def W(self) -> Any:
        """Its matrix of inputs by outputs, with its present weights."""
        weight = self._value(self.weight)
        return weight if self.structure is None else self._value(self.structure).with_data(weight)


class SparseLinear(_Connected):
    """`x @ W`, plus any bias, in time that follows the spikes of `x`.

    Args:
        W: A `CSR` of inputs by outputs, as from `jax_ops.connect`. Its weights are the first ones.
        use_bias: Whether to add a bias, which starts at 0.
    """

    bias: Any

    def __init__(self, W: CSR | CSC, *, use_bias: bool = False) -> None:
        if not isinstance(W, CSR | CSC):
            raise TypeError(f"W must be a jax_ops.CSR or CSC, got {type(W).__name__}")
        self._connect(W)
        zeros = jnp.zeros(W.shape[1], self.W.dtype)
        self.bias = self._trained(zeros) if as_flag("use_bias", use_bias) else None

    def step(self, state: Any, x: ArrayLike) -> tuple[Any, jax.Array]:
        return state, self(x)

    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        y = self.W.__rmatmul__(x)
        return y if self.bias is None else y + jnp.broadcast_to(self._value(self.bias), y.shape)


class _Neurons(Layer):
    cell: Cell

    def start(self, x: ArrayLike) -> Any:
        return self.cell.start(as_floats("x", x))

    def step(self, state: Any, x: ArrayLike) -> tuple[Any, jax.Array]:
        return self.cell.step(state, as_floats("x", x))


class LI(_Neurons):
    """A leaky readout, which never fires: `v = exp(-1 / tau) * v + x`. Its output is `v`.

    Args:
        tau: In steps: a number, or an array that broadcasts to a step. `inf` is no leak.
    """

    def __init__(self, tau: ArrayLike = 10.0) -> None:
        self.cell = Cell(Constant.positive("tau", tau))


class LIF(_Neurons):
    """Leaky integrate-and-fire neurons: `v = exp(-1 / tau) * v + x`, which fire where
    `v > threshold`, and then return to 0. The output is the spikes, as floats.

    Args:
        tau: In steps: a number, or an array that broadcasts to a step. `inf` is no leak.
        threshold: Likewise a number or an array.
        surrogate: As for `jax_ops.spike`.
        soft_reset: Whether a spike takes `threshold` off `v`, and so keeps the excess.
    """

    def __init__(
        self,
        tau: ArrayLike = 10.0,
        threshold: ArrayLike = 1.0,
        *,
        surrogate: str | Surrogate = "superspike",
        soft_reset: bool = False,
    ) -> None:
        self.cell = _firing(tau, threshold, surrogate, soft_reset)


class AdaptiveLIF(_Neurons):
    """An `LIF` whose threshold rises at each spike, and then sinks back.

    Args:
        tau_adaptation: In steps, the time constant of that sinking.
        adaptation: What a spike adds to the threshold.
    """

    def __init__(
        self,
        tau: ArrayLike = 10.0,
        threshold: ArrayLike = 1.0,
        *,
        tau_adaptation: ArrayLike = 100.0,
        adaptation: ArrayLike = 0.2,
        surrogate: str | Surrogate = "superspike",
        soft_reset: bool = False,
    ) -> None:
        more = (
            Constant.positive("tau_adaptation", tau_adaptation),
            Constant.finite("adaptation", adaptation),
        )
        self.cell = _firing(tau, threshold, surrogate, soft_reset, *more)


def _firing(tau: Any, threshold: Any, surrogate: Any, soft_reset: Any, *more: Constant) -> Cell:
    constants = Constant.positive("tau", tau), Constant.finite("threshold", threshold)
    return Cell(*constants, surrogate, as_flag("soft_reset", soft_reset), *more)


class Recurrent(_Connected):
    """Neurons that also take their own last output, through `W`.

    Args:
        neurons: An `LIF`, an `AdaptiveLIF` or an `LI`.
        W: The first weights, sources by targets: a square array, or a `CSR`.
    """

    cell: Cell

    def __init__(self, neurons: LIF | AdaptiveLIF | LI, W: Weights) -> None:
        if not isinstance(neurons, _Neurons):
            raise TypeError(
                f"neurons must be an LIF, AdaptiveLIF or LI, got {type(neurons).__name__}"
            )
        self.cell = neurons.cell
        self._connect(W)
        if self.W.shape[0] != self.W.shape[1]:
            raise ValueError(f"W must be square, got shape {self.W.shape}")

    def start(self, x: ArrayLike) -> Any:
        _check_inputs(own := as_floats("x", x), self.W.shape[0])
        state = self.cell.start(own)
        return state, state[0]

    def step(self, state: Any, x: ArrayLike) -> tuple[Any, jax.Array]:
        (cells, last), own = state, as_floats("x", x)
        cells, y = self.cell.step(cells, own.astype(last.dtype) + last @ self.W.astype(last.dtype))
        return (cells, y), y.astype(own.dtype)


def _check_inputs(x: jax.Array, inputs: int) -> None:
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"a step of x must have shape (..., {inputs}), got {x.shape}")


class Delayed(_Connected):
    """`x @ W`, where each entry acts after a delay of its own, which is learnt.

    A delay that an update takes past 0 or `max_delay` is reflected back, so it keeps its gradient.

    Args:
        W: The first weights, inputs by outputs: an array, or a `CSR`.
        max_delay: In steps.
        delays: The first ones, in steps, as for `jax_ops.deliver_delayed`. By default they are
            spread evenly from 0 to `max_delay`.
        width: As for `jax_ops.deliver_delayed`. To anneal it, pass it in each call.
    """

    delay: Any
    max_delay: int
    width: float

    def __init__(
        self, W: Weights, max_delay: int, delays: Any = None, *, width: float = 1.0
    ) -> None:
        self._connect(W)
        self.max_delay = as_size("max_delay", max_delay, 1, MAX_DELAY)
        self.width = float(
            Constant.of("width", width, 0.501, MAX_DELAY, "must be above 0.5").values
        )
        shape = self._value(self.weight).shape
        if delays is None:
            # Multiples of the golden ratio spread evenly in any stretch.
            delays = (
                np.arange(1, np.prod(shape) + 1) * 0.6180339887498949 % 1 * max_delay
            ).reshape(shape)
        elif isinstance(W, CSR | CSC):
            if not isinstance(delays := as_entries("delays", delays, W), CSR | CSC):
                W._check_bare("delays", as_floats("delays", delays))
            given = W.with_data(delays)
            delays = (given if isinstance(given, CSR) else given.tocsr()).data
        delays = as_floats("delays", delays)
        check_range("delays", delays, 0, max_delay, f"must be from 0 to {max_delay}")
        self.delay = self._trained(jnp.broadcast_to(delays, shape))

    @property
    def delays(self) -> jax.Array:
        """Those that act, in steps, in the shape of the weights."""
        delay = self._value(self.delay)
        folded = delay.astype(real_dtype(delay.dtype)) % (2 * self.max_delay)
        return jnp.where(folded > self.max_delay, 2 * self.max_delay - folded, folded)

    def start(self, x: ArrayLike) -> Any:
        _check_inputs(own := as_floats("x", x), self.W.shape[0])
        shape = *own.shape[:-1], self.max_delay + 1, self.W.shape[1]
        return jnp.zeros(shape, real_dtype(own.dtype)), jnp.zeros((), np.int32)

    def step(
        self, state: Any, x: ArrayLike, width: ArrayLike | None = None
    ) -> tuple[Any, jax.Array]:
        (ring, now), W, own = state, self.W.astype(state[0].dtype), as_floats("x", x)
        delays = self.delays.astype(ring.dtype)
        delays = delays if self.structure is None else W.with_data(delays)
        ring = deliver_delayed(
            ring, now, own.astype(ring.dtype), W, delays, self.width if width is None else width
        )
        arrived, ring = take_arrivals(ring, now)
        return (ring, (now + 1) % (self.max_delay + 1)), arrived.astype(own.dtype)

    def __call__(
        self, x: ArrayLike, *, width: ArrayLike | None = None, key: Any = None
    ) -> jax.Array:
        xs = _as_steps(x)
        first = self.start(jnp.zeros(xs.shape[1:], xs.dtype))
        return scan(lambda state, x: self.step(state, x, width), first, xs)[1]


class SpikeLinear(Layer):
    """`jax_ops.spike_linear`, on float weights that are rounded to INT8 in each call.

    Gradients pass straight through both roundings.

    Args:
        W: The first weights, inputs by outputs.
        use_bias: Whether to add a bias, which starts at 0.
        k: As for `jax_ops.spike_linear`.
        group_size: As for `jax_ops.quantize_int8`.
    """

    weight: Any
    bias: Any
    k: float
    group_size: int | None

    def __init__(
        self, W: ArrayLike, *, use_bias: bool = False, k: float = 3.0, group_size: int | None = 128
    ) -> None:
        if (dense := as_floats("W", W)).ndim != 2:
            raise ValueError(f"W must be a matrix of inputs by outputs, got shape {dense.shape}")
        self.weight, self.k = self._trained(dense), float(Constant.positive("k", k).values)
        self.group_size = (
            None if group_size is None else as_size("group_size", group_size, 1, MAX_AXIS)
        )
        zeros = jnp.zeros(dense.shape[1], dense.dtype)
        self.bias = self._trained(zeros) if as_flag("use_bias", use_bias) else None

    def quantized(self) -> QuantizedInt8:
        """Its weights as `jax_ops.spike_linear` takes them, for inference."""
        return quantize_int8(lax.stop_gradient(self._value(self.weight)).T, self.group_size)

    def step(self, state: Any, x: ArrayLike) -> tuple[Any, jax.Array]:
        return state, self(x)

    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        own, bias = as_floats("x", x), None if self.bias is None else self._value(self.bias)
        y = spike_linear(own, self.quantized(), bias, self.k)
        counts, threshold = dynamic_spikes(lax.stop_gradient(own), self.k)
        in_floats = (counts.astype(threshold.dtype) * threshold).astype(y.dtype) @ self._value(
            self.weight
        ).astype(y.dtype)
        return y + with_slope(jnp.zeros_like(y), in_floats, 1.0)
