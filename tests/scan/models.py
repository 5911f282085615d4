"""Steps of spiking networks, each a function of its parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo

STEPS, BATCH, INPUTS, SIZE = 9, 4, 5, 7


class Model(NamedTuple):
    # From the parameters, the carry and an input.
    step: Callable
    parameters: dict
    init: object
    xs: object
    is_fused: bool = True

    def run(self, scan, parameters, init, xs, **options):
        length = None if jax.tree.leaves(xs) else STEPS
        return scan(lambda *x: self.step(parameters, *x), init, xs, length, **options)


def lif(v, current, decay=0.9, threshold=1.0):
    v = decay * v + current
    fired = jo.spike(v - threshold)
    return v - fired * threshold, fired


@jax.custom_vjp
def heaviside(x, width):
    return (x > 0).astype(x.dtype)


heaviside.defvjp(
    lambda x, width: (heaviside(x, width), (x, width)),
    lambda saved, d: (d * jax.nn.relu(1 - abs(saved[0]) / saved[1]), jnp.sum(d * saved[0])),
)


@jax.custom_vjp
def centred_gradient(x):
    return x


centred_gradient.defvjp(lambda x: (x, None), lambda _, d: (d - d.mean(-1, keepdims=True),))


def models(rng):
    drawn = lambda *shape, low=0.0, high=1.0: np.float32(rng.uniform(low, high, shape))
    v, xs, events = drawn(BATCH, SIZE), drawn(STEPS, BATCH, SIZE), drawn(STEPS, BATCH, INPUTS) < 0.5
    dense = {"A": drawn(INPUTS, SIZE), "B": drawn(SIZE, SIZE, low=-0.5), "bias": drawn(SIZE) / 9}
    W = jo.CSR.fromdense(drawn(INPUTS, SIZE) * (drawn(INPUTS, SIZE) < 0.6))

    R = jo.CSR.fromdense(drawn(SIZE, SIZE, low=-1) * (1 - np.eye(SIZE, dtype=np.float32)))

    def deep(p, carry, x):
        first, fired = lif(carry["first"], x @ p["A"] + p["bias"])
        current = 0.8 * carry["second"][0] + fired @ p["B"]
        second, fired = jax.jit(lif)(carry["second"][1], current)
        return {"first": first, "second": (current, second)}, {"rate": fired.mean(), "s": fired}

    def recurrent(p, carry, x):
        v, fired = lif(carry[0], x @ p["A"] + carry[1] @ p["B"])
        return (v, fired, 0.5 * carry[2] + fired), carry[2]

    def lstm(p, carry, x):
        i, f, g, o = jnp.split(jnp.concatenate([x, carry[0]], -1) @ p["W"] + p["bias"], 4, -1)
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (h := jax.nn.sigmoid(o) * jnp.tanh(c), c), h

    def gru(p, h, x):
        gates = jax.vmap(lambda h: p["W"][: 2 * SIZE] @ h)(h)
        reset, kept = jax.nn.sigmoid(gates[:, :SIZE] + x), jax.nn.sigmoid(gates[:, SIZE:])
        return (h := kept * h + (1 - kept) * jnp.tanh(x + (reset * h) @ p["W"][2 * SIZE :].T)), h

    def sparse_cycle(p, carry, x):
        v, fired = lif(carry[0], jo.accumulate(x, carry[1], R.with_data(p["w"])))
        return (v, fired), fired * p["w"][:SIZE]

    def sparse_loop(p, carry, x):
        return sparse_cycle(p, carry, x - carry[1].mean())

    def two_widths(p, carry, x):
        narrow, fired = lif(carry[0], carry[1] @ p["A"].T)
        return (narrow, wide := jnp.tanh(x + fired @ p["A"])), wide

    def inhibited(p, v, x):
        return lif(v - 0.1 * v.max(-1, keepdims=True), x @ p["A"])

    def adaptive(p, carry, x):
        (v, a, wait), (current, kept) = carry, x
        v = jnp.where(wait > 0, v, jnp.exp(-1 / p["tau"]) * v + current * kept * p["gain"])
        fired = jo.spike(v - 1 - p["coupling"] * a, "arctan")
        v, a = v * (1 - lax.stop_gradient(fired)), jnp.tanh(a) + fired
        return (v, a, jnp.where(fired > 0, 2, wait - 1)), (fired > 0, v)

    def custom(p, v, x):
        fired = heaviside((v := 0.9 * v + x) - 1, p["width"])
        return v * (1 - fired), fired

    def shifting(p, carry, x):
        older, old, same, count, _ = carry
        return (old, x * same, same, count + 1, 3.0), (older * count, same, 1, x)

    def noisy(p, carry, _):
        key, used = jax.random.split(carry[0])
        v, fired = lif(carry[1], p["gain"] * jax.random.uniform(used, v0.shape))
        return (key, v), lax.cond(fired.any(), jnp.sin, jnp.cos, v)

    v0, some = v, {"decay": drawn(SIZE), "threshold": np.float32(0.8)}
    each = {
        "tau": drawn(BATCH, 1, low=2, high=5),
        "gain": np.float32(2),
        "coupling": drawn(BATCH, SIZE),
    }
    gates = {"W": drawn(INPUTS + SIZE, 4 * SIZE, low=-1), "bias": drawn(4 * SIZE)}
    masked = xs, drawn(STEPS, 1, SIZE) < 0.8
    images, channels = (
        drawn(STEPS, 2, 3, 4, 4),
        {"decay": drawn(3, 1, 1), "kernel": drawn(3, 3, 2, 2) / 9},
    )
    convolved = lambda p, v, x: lif(v, lax.conv(x, p["kernel"], (1, 1), "SAME"), p["decay"])
    return {
        "lif": Model(lambda p, v, x: lif(v, x, **p), some, v, xs),
        "scalar": Model(lambda p, v, x: lif(v, x * p["a"]), {"a": 2.0}, 0.0, drawn(STEPS)),
        "deep": Model(deep, dense, {"first": v, "second": (v, v)}, events),
        "sparse": Model(lambda p, v, x: lif(v, x @ W.with_data(p["w"])), {"w": W.data}, v, events),
        "convolved": Model(jax.checkpoint(convolved), channels, images[0], images),
        "adaptive": Model(adaptive, each, (v, v, np.zeros(v.shape, np.int32)), masked),
        "shared input": Model(lambda p, v, x: lif(v, x, **p), some, v, drawn(STEPS, 1, SIZE)),
        "custom_vjp": Model(custom, {"width": np.float32(2)}, v, xs),
        "shifting": Model(shifting, {}, (v, 2 * v, v, 0.0, 0.0), xs),
        "recurrent": Model(recurrent, dense, (v, 0 * v, v), events),
        "lstm": Model(lstm, gates, (v, v), drawn(STEPS, BATCH, INPUTS)),
        "gru": Model(gru, {"W": drawn(3 * SIZE, SIZE, low=-1)}, v, xs),
        "sparse cycle": Model(sparse_cycle, {"w": R.data}, (v, 0 * v), xs),
        "sparse loop": Model(sparse_loop, {"w": R.data}, (v, 0 * v), xs, is_fused=False),
        "two widths": Model(two_widths, dense, (v[:, :INPUTS], v), xs, is_fused=False),
        "inhibited": Model(inhibited, dense, v, events, is_fused=False),
        "noisy": Model(noisy, {"gain": 1.5}, (jax.random.key(0), v), None, is_fused=False),
        "centred gradient": Model(
            lambda p, v, x: lif(centred_gradient(v), x), {}, v, xs, is_fused=False
        ),
    }


NAMES = list(models(np.random.default_rng(0)))


def random_model(rng):
    """A few states of several shapes, which read each other in any order."""
    rows, size = rng.integers(1, 6, 2)
    shapes = [(rows, size), (rows, size), (size,), (rows, 1), ()]
    drawn = lambda shape, *lead: np.float32(rng.uniform(-1, 1, (*lead, *shape)))
    some = lambda count, *lead: [drawn(shapes[k], *lead) for k in rng.integers(5, size=count)]
    operations = [jnp.add, jnp.multiply, jnp.maximum, lambda a, b: jo.spike(a - 0.1) * b]
    operations += [
        lambda a, b: jnp.tanh(a) - b,
        lambda a, b: a.mean() + b,
        lambda a, b: jnp.sin(b).T.T,
    ]
    operations.append(lambda a, b: jnp.tanh((a + b + jnp.zeros((rows, size))) @ W))
    W = drawn((size, size))
    choices, init = rng.integers(999, size=(rng.integers(2, 12), 3)), some(rng.integers(1, 5))
    results = rng.integers(999, size=len(init) + 2)

    def step(parameters, state, x):
        values = [*parameters, *x, *state]
        for kind, a, b in choices:
            values.append(operations[kind % 8](*(values[-1 - k % len(values)] for k in (a, b))))
        *after, y, z = (values[-1 - k % len(values)] for k in results)
        fit = lambda new, old: (
            new + 0.5 * old
            if np.broadcast_shapes(new.shape, old.shape) == old.shape
            else jnp.full_like(old, new.mean())
        )
        return list(map(fit, after, state)), (y, z)

    return Model(step, some(2), init, some(rng.integers(3), STEPS))
