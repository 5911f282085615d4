"""A forward and a backward pass through a whole sequence. A "step" here is one such pair."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, Trial, check_close

Shape = tuple[int, int, int]
# From a scan, a matrix and the inputs to the outputs.
Model = Callable[[Any, Any, jax.Array], jax.Array]

# A few potentials round to the other side of the threshold, and a GPU multiplies in TF32.
TOLERANCE = 0.02
CHECKED = 1 << 16
# The entries of a sparse matrix's row.
ROW = 128


def _lif(state: Any, current: jax.Array) -> Any:
    """As SpikingJelly's `LIFNode`."""
    v = 0.9 * state[0] * (1 - state[1]) + current
    return (v, fired := jo.spike(v - 1, "sigmoid")), fired


def _rest(xs: jax.Array) -> Any:
    return (jnp.zeros_like(xs[0]),) * 2


def layer(scan: Any, W: jax.Array, xs: jax.Array) -> jax.Array:
    return scan(_lif, _rest(xs), xs)[1]


def dense_layer(scan: Any, W: jax.Array, xs: jax.Array) -> jax.Array:
    return scan(lambda state, x: _lif(state, 3 * x @ W), _rest(xs), xs)[1]


def recurrent(scan: Any, W: Any, xs: jax.Array) -> jax.Array:
    return scan(lambda state, x: _lif(state, x + state[1] @ W), _rest(xs), xs)[1]


def sparse(scan: Any, W: jo.CSR, xs: jax.Array) -> jax.Array:
    return recurrent(scan, W, xs)


def gated(scan: Any, W: jax.Array, xs: jax.Array) -> jax.Array:
    def step(state: Any, x: jax.Array) -> Any:
        i, f, g, o = jnp.split(state[0] @ wide, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g + x)
        return (h := jax.nn.sigmoid(o) * jnp.tanh(c), c), h

    wide = jnp.concatenate([W, W.T, -W, W[::-1]], 1)
    return scan(step, _rest(xs), xs)[1]


def reduced(scan: Any, W: jax.Array, xs: jax.Array) -> jax.Array:
    """Each step's input is spread over all neurons, and its spikes are reduced to a loss."""

    def step(state: Any, x: jax.Array) -> Any:
        state, fired = _lif(state, 30 * x @ W[: len(x.T)])
        return state, jnp.broadcast_to(fired.mean(), x.shape)

    return scan(step, (jnp.zeros((xs.shape[1], len(W))),) * 2, xs)[1]


def thin(scan: Any, W: jax.Array, xs: jax.Array) -> jax.Array:
    """`reduced` with the least neuron there is, whose whole step XLA fuses on a CPU."""

    def step(v: jax.Array, x: jax.Array) -> Any:
        fired = jo.spike((v := 0.9 * v + 30 * x @ W[: len(x.T)]) - 1)
        return v - fired, jnp.broadcast_to(fired.mean(), x.shape)

    return scan(step, jnp.zeros((xs.shape[1], len(W))), xs)[1]


def _spikingjelly(inputs: list[Any]) -> Callable[[], Any]:
    import torch
    from spikingjelly.activation_based import functional, neuron

    cell = neuron.LIFNode(tau=10.0, decay_input=False, step_mode="m").cuda()
    given = [(torch.from_dlpack(xs).requires_grad_(), torch.from_dlpack(d)) for _, xs, d in inputs]

    def run() -> Any:
        for xs, d in given:
            functional.reset_net(cell)
            (gradient,) = torch.autograd.grad(fired := cell(xs), xs, d)
        torch.cuda.synchronize()
        return jnp.from_dlpack(fired.detach()), (inputs[0][0], jnp.from_dlpack(gradient))

    return run


def _weights(key: jax.Array, shape: tuple[int, ...], inputs: int) -> jax.Array:
    """Their sums are exact, so that all contenders fire alike."""
    return jnp.round(jax.random.normal(key, shape) * 0.3 / inputs**0.5 * 4096) / 4096


def trial(model: Model, shape: Shape, width: int | None, _: int) -> Trial:
    def drawn(seed: int) -> Any:
        keys, size = jax.random.split(jax.random.key(seed), 3), width or shape[-1]
        xs, d = (jax.random.normal(key, shape) for key in keys[1:])
        if model is sparse:
            W = jo.connect.fixed_outdegree(keys[0], (size, size), ROW).prepare()
            return W.with_data(_weights(keys[0], (W.nnz,), ROW)), 0.3 * xs + 0.05, d
        return _weights(keys[0], () if model is layer else (size, size), size), 0.3 * xs + 0.05, d

    def both_ways(scan: Any, W: Any, xs: jax.Array, d: jax.Array) -> Any:
        data, matrix = (W.data, W.with_data) if model is sparse else (W, jnp.asarray)
        ys, pull = jax.vjp(lambda data, xs: model(scan, matrix(data), xs), data, xs)
        return ys, pull(d)

    def prepare(scan: Any) -> Callable[[], Any]:
        function = jax.jit(partial(both_ways, scan))

        def run() -> Any:
            for arguments in inputs * repeats:
                results = function(*arguments)
            return results

        return run

    def samples(results: Any) -> list[np.ndarray]:
        arrays = [x.ravel() for x in jax.tree.leaves(results) if x.ndim]
        return [np.asarray(x[:: -(-x.size // CHECKED) | 1], np.float64) for x in arrays]

    def check(results: Any) -> None:
        for got, own in zip(samples(results), expected, strict=True):
            check_close(got, own, TOLERANCE)

    inputs, repeats = [drawn(seed) for seed in range(3)], 1 if np.prod(shape) > 10**5 else 10
    expected = samples(prepare(lax.scan)())
    contenders = [Contender(OURS, "jo.scan", partial(prepare, jo.scan))]
    if model is reduced:
        whole = partial(jo.scan, checkpoint=None)
        contenders.append(Contender(OURS, "checkpoint=None", partial(prepare, whole)))
    for unroll in 1, 4, 16:
        scan = partial(lax.scan, unroll=unroll)
        contenders.append(Contender("lax.scan", f"unroll {unroll}", partial(prepare, scan)))
    if model is layer and jax.default_backend() == "gpu":
        contenders.append(Contender("SpikingJelly", "LIFNode", partial(_spikingjelly, inputs)))
    return Trial(len(inputs) * repeats, contenders, check)


def _cases(platform: str, model: Model, *shapes: Shape, width: int | None = None) -> list[Case]:
    name = f"scan: {model.__name__.replace('_', ' ')}, {{:,}} x {{:,}} x {{:,}}"
    return [Case(name.format(*x), (platform,), partial(trial, model, x, width)) for x in shapes]


CASES = [
    *_cases("gpu", layer, (500, 16, 16_384), (16, 16, 1 << 20), (4, 64, 401_408)),
    *_cases("gpu", layer, (250, 256, 512), (1000, 32, 1024)),
    *_cases("gpu", recurrent, (250, 128, 512), (1000, 32, 256), (250, 256, 512), (1000, 32, 1024)),
    *_cases("gpu", sparse, (500, 32, 4096), (500, 8, 65_536)),
    *_cases("gpu", gated, (250, 128, 256)),
    *_cases("gpu", reduced, (10_000, 32, 4), width=512),
    *_cases("cpu", layer, (100, 32, 512), (4, 64, 16_384), (1000, 1, 16), (1000, 1, 100)),
    *_cases("cpu", dense_layer, (100, 32, 512)),
    *_cases("cpu", recurrent, (100, 32, 256), (100, 32, 1024), (1000, 1, 16), (1000, 1, 256)),
    *_cases("cpu", sparse, (100, 8, 4096)),
    *_cases("cpu", gated, (100, 32, 256)),
    *_cases("cpu", reduced, (10_000, 32, 4), width=512),
    *_cases("cpu", thin, (1000, 32, 4), width=512),
]
