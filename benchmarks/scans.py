"""A forward and a backward pass through a whole sequence. A "step" here is one such pair."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, Trial, WrongResult, check_close
from examples import spoken_digits

Shape = tuple[int, int, int]
# From a scan, a matrix and the inputs to the outputs.
Model = Callable[[Any, Any, jax.Array], jax.Array]

# A few potentials round to the other side of the threshold, and a GPU multiplies in TF32.
TOLERANCE = 0.02
CHECKED = 1 << 16
# The entries of a sparse matrix's row.
ROW = 128
UNROLLS = 1, 4, 16


def _lif(state: Any, current: jax.Array, surrogate: str = "sigmoid") -> Any:
    """As SpikingJelly's `LIFNode`."""
    v = 0.9 * state[0] * (1 - state[1]) + current
    return (v, fired := jo.spike(v - 1, surrogate)), fired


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


def sparse_triangle(scan: Any, W: jo.CSR, xs: jax.Array) -> jax.Array:
    return scan(lambda state, x: _lif(state, x + state[1] @ W, "triangle"), _rest(xs), xs)[1]


def _delayed(longest: int, scan: Any, W: tuple[jo.CSR, jax.Array], xs: jax.Array) -> jax.Array:
    """`W` is the matrix, and its delays as shares of the longest."""

    def step(state: Any, x: Any) -> Any:
        ring = jo.deliver_delayed(state[1], x[0], state[0][1], W[0], longest * W[1])
        arrived, ring = jo.take_arrivals(ring, x[0])
        cells, fired = _lif(state[0], x[1] + arrived)
        return (cells, ring), fired

    steps, batch, neurons = xs.shape
    ring = jnp.zeros((batch, longest + 1, neurons))
    return scan(step, (_rest(xs), ring), (jnp.arange(steps), xs))[1]


def sparse_delays_to_32(scan: Any, W: Any, xs: jax.Array) -> jax.Array:
    return _delayed(32, scan, W, xs)


def sparse_delays_to_256(scan: Any, W: Any, xs: jax.Array) -> jax.Array:
    return _delayed(256, scan, W, xs)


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


def _currents(shape: Shape, seed: int) -> tuple[jax.Array, jax.Array]:
    """Also the cotangents of the outputs."""
    xs, d = (jax.random.normal(key, shape) for key in jax.random.split(jax.random.key(seed)))
    return 0.3 * xs + 0.05, d


def sparse_inputs(shape: Shape, seed: int) -> tuple[jo.CSR, jax.Array, jax.Array]:
    key = jax.random.key(seed + 100)
    W = jo.connect.fixed_outdegree(key, (shape[-1],) * 2, ROW).prepare()
    return W.with_data(_weights(key, (W.nnz,), ROW)), *_currents(shape, seed)


def in_turn(function: Callable[..., Any], inputs: list[Any]) -> Callable[[], Any]:
    jitted = jax.jit(function)

    def run() -> Any:
        for arguments in inputs:
            results = jitted(*arguments)
        return results

    return run


def samples(results: Any) -> list[np.ndarray]:
    arrays = [x.ravel() for x in jax.tree.leaves(results) if x.ndim]
    return [np.asarray(x[:: -(-x.size // CHECKED) | 1], np.float64) for x in arrays]


def check_samples(expected: list[np.ndarray], results: Any) -> None:
    for got, own in zip(samples(results), expected, strict=True):
        check_close(got, own, TOLERANCE)


def _in_brainevent(scan: Any, W: jo.CSR, xs: jax.Array) -> jax.Array:
    import brainevent

    own = brainevent.CSR((W.data, W.indices, W.indptr), shape=W.shape)
    return scan(
        lambda state, x: _lif(state, x + brainevent.BinaryArray(state[1]) @ own), _rest(xs), xs
    )[1]


def trial(model: Model, shape: Shape, width: int | None, _: int) -> Trial:
    is_sparse, has_delays = (x in model.__name__ for x in ("sparse", "delays"))

    def drawn(seed: int) -> Any:
        key, size = jax.random.key(seed + 200), width or shape[-1]
        if not is_sparse:
            return _weights(key, () if model is layer else (size, size), size), *_currents(
                shape, seed
            )
        W, *arrays = sparse_inputs(shape, seed)
        # The shares of such delays are exact too.
        delays = (2 * jax.random.randint(key, (W.nnz,), 0, 1024) + 1) / 2048
        return (W, delays) if has_delays else W, *arrays

    def both_ways(model: Model, scan: Any, W: Any, xs: jax.Array, d: jax.Array) -> Any:
        def of_floats(floats: Any, xs: jax.Array) -> jax.Array:
            if has_delays:
                return model(scan, (W[0].with_data(floats[0]), floats[1]), xs)
            return model(scan, W.with_data(floats) if is_sparse else floats, xs)

        ys, pull = jax.vjp(
            of_floats, (W[0].data, W[1]) if has_delays else W.data if is_sparse else W, xs
        )
        return ys, pull(d)

    def contender(library: str, route: str, scan: Any, model: Model = model) -> Contender:
        return Contender(library, route, partial(in_turn, partial(both_ways, model, scan), inputs))

    inputs = [drawn(seed) for seed in range(3)] * (1 if np.prod(shape) > 10**5 else 10)
    contenders = [contender(OURS, "jo.scan", jo.scan)]
    if model is reduced:
        contenders.append(contender(OURS, "checkpoint=None", partial(jo.scan, checkpoint=None)))
    contenders += [
        contender("lax.scan", f"unroll {k}", partial(lax.scan, unroll=k)) for k in UNROLLS
    ]
    if model is layer and jax.default_backend() == "gpu":
        contenders.append(Contender("SpikingJelly", "LIFNode", partial(_spikingjelly, inputs)))
    if model is sparse and find_spec("brainevent"):
        contenders.append(
            contender("brainevent", "unroll 4", partial(lax.scan, unroll=4), _in_brainevent)
        )
    if model is sparse and shape[-1] <= 4096:
        densified = lambda scan, W, xs: recurrent(scan, W.todense(), xs)  # noqa: E731
        contenders.append(contender("dense", "unroll 4", partial(lax.scan, unroll=4), densified))
    expected = samples(contender("", "", lax.scan).prepare()())
    return Trial(len(inputs), contenders, partial(check_samples, expected))


def _digits(has_delays: bool, _: int) -> Trial:
    """The example's step, on random events that are as many as in its recordings."""
    import optax

    rng, (inputs, neurons, events) = np.random.default_rng(0), (128, 256, 3675)
    shape = 8 * spoken_digits.BATCH, events
    arrays = (
        rng.uniform(0, 0.6, shape),
        rng.integers(inputs, size=shape),
        rng.integers(10, size=shape[0]),
    )
    arrays[1][:, events // 3 :] = -1
    train, design = jax.device_put(spoken_digits.Recordings(*arrays)), spoken_digits.Design()
    if has_delays:
        graph = jo.connect.fixed_outdegree(jax.random.key(0), (neurons, neurons), neurons // 10)
        design = design._replace(graph=graph.prepare(), longest_delay=16)
    network, optimizer = spoken_digits.connect(design, inputs, neurons, 10, rng), optax.adam(1e-4)
    order = jax.device_put(list(spoken_digits.batches(train, rng)))

    def prepare(scan: Any) -> Callable[[], Any]:
        update, first = (
            spoken_digits.trainer(design._replace(scan=scan), optimizer),
            optimizer.init(network),
        )

        def run() -> Any:
            own, state = network, first
            for chosen in order:
                own, state, loss = update(own, state, train, chosen)
            return loss

        return run

    def check(loss: Any) -> None:
        if not abs(loss / expected - 1) < TOLERANCE:
            raise WrongResult(f"the loss is {loss}, not {expected}")

    expected, contenders = (
        prepare(lax.scan)(),
        [Contender(OURS, "jo.scan", partial(prepare, jo.scan))],
    )
    for unroll in spoken_digits.UNROLLS:
        contenders.append(
            Contender(
                "lax.scan", f"unroll {unroll}", partial(prepare, partial(lax.scan, unroll=unroll))
            )
        )
    return Trial(len(order), contenders, check)


def _cases(platform: str, model: Model, *shapes: Shape, width: int | None = None) -> list[Case]:
    name = f"scan: {model.__name__.replace('_', ' ')}, {{:,}} x {{:,}} x {{:,}}"
    return [Case(name.format(*x), (platform,), partial(trial, model, x, width)) for x in shapes]


CASES = [
    *_cases("gpu", layer, (500, 16, 16_384), (16, 16, 1 << 20), (4, 64, 401_408)),
    *_cases("gpu", layer, (250, 256, 512), (1000, 32, 1024)),
    *_cases("gpu", recurrent, (250, 128, 512), (1000, 32, 256), (250, 256, 512), (1000, 32, 1024)),
    *_cases("gpu", sparse, (500, 32, 4096), (500, 8, 65_536)),
    *_cases("gpu", sparse_triangle, (500, 32, 4096), (500, 8, 65_536)),
    *_cases("gpu", sparse_delays_to_32, (500, 32, 4096)),
    *_cases("gpu", sparse_delays_to_256, (500, 32, 4096)),
    *_cases("gpu", gated, (250, 128, 256)),
    *_cases("gpu", reduced, (10_000, 32, 4), width=512),
    *_cases("cpu", layer, (100, 32, 512), (4, 64, 16_384), (1000, 1, 16), (1000, 1, 100)),
    *_cases("cpu", dense_layer, (100, 32, 512)),
    *_cases("cpu", recurrent, (100, 32, 256), (100, 32, 1024), (1000, 1, 16), (1000, 1, 256)),
    *_cases("cpu", sparse, (100, 8, 4096)),
    *_cases("cpu", sparse_delays_to_32, (100, 8, 4096)),
    *_cases("cpu", gated, (100, 32, 256)),
    *_cases("cpu", reduced, (10_000, 32, 4), width=512),
    *_cases("cpu", thin, (1000, 32, 4), width=512),
    Case("scan: digits, a training step", ("cpu", "gpu"), partial(_digits, False)),
    Case("scan: digits with delays, a training step", ("cpu", "gpu"), partial(_digits, True)),
]
