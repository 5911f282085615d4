"""The COBA network with a delay for each synapse, and with STDP on its excitatory synapses."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks.harness import OURS, Case, Contender, Trial, check_close
from benchmarks.networks import EXACT_STEPS, check_rate
from examples import coba

# Delays are from 1 to 50 steps.
SLOTS = 51
TRACE_DECAY = 1 - coba.DT / 20
POTENTIATION, DEPRESSION = 1e-3, -1.05e-3
BOUNDS = 0.0, 2 * coba.EXCITATORY_WEIGHT

# `(neurons, synapses, spikes, step, constants)` to the neurons and the synapses afterwards. The
# synapses are whatever else changes from step to step.
Transmit = Callable[..., tuple[coba.State, Any]]


def _simulation(transmit: Transmit, unroll: int) -> Callable[..., Any]:
    @partial(jax.jit, static_argnums=0)
    def run(steps: int, start: coba.State, synapses: Any, constants: Any) -> Any:
        def advance(step: jax.Array, carry: Any) -> Any:
            state, spikes = coba.fire(carry[0])
            return *transmit(state, carry[1], spikes, step, constants), carry[2] + spikes

        carry = start, synapses, jnp.zeros(start.v.size, np.int32)
        return lax.fori_loop(0, steps, advance, carry, unroll=unroll)

    return run


def _of_peer(W: jo.CSR) -> Any:
    import brainevent

    return brainevent.CSR((W.data.ravel(), W.indices, W.indptr), shape=W.shape)


def _installed(contenders: list[Contender]) -> list[Contender]:
    return [c for c in contenders if c.library == OURS or find_spec(c.library)]


def _take_in_jax(ring: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    return ring[step % SLOTS], ring.at[step % SLOTS].set(0)


def _delayed(deliver: Callable, take: Callable, takes_first: bool = False) -> Transmit:
    """No delay is zero, so the two may come in either order."""

    def transmit(state: coba.State, rings: Any, spikes: jax.Array, step: Any, links: Any) -> Any:
        def one(ring: jax.Array, s: jax.Array, link: Any) -> tuple[jax.Array, jax.Array]:
            if not takes_first:
                return take(deliver(ring, step, s, *link), step)
            arrived, ring = take(ring, step)
            return arrived, deliver(ring, step, s, *link)

        populations = jnp.split(spikes, [spikes.size * 4 // 5]) if len(rings) > 1 else [spikes]
        arrivals, rings = zip(*map(one, rings, populations, links), strict=True)
        ge, gi = arrivals if len(rings) > 1 else jnp.split(arrivals[0], 2)
        return state._replace(ge=state.ge + ge, gi=state.gi + gi), rings

    return transmit


def _delayed_in_numpy(state: coba.State, matrices: Any, delays: Any) -> np.ndarray:
    future = np.zeros((2, EXACT_STEPS + SLOTS, state.v.size))
    edges = [W.to_scipy_sparse().tocoo() for W in matrices]
    for step in range(EXACT_STEPS):
        state, spikes = coba.fire(state)
        populations = np.split(np.asarray(spikes), [matrices[0].shape[0]])
        for arrivals, s, W, delay in zip(future, populations, edges, delays, strict=True):
            sent = np.flatnonzero(s[W.row])
            np.add.at(arrivals, (step + delay[sent].astype(int), W.col[sent]), W.data[sent])
        state = state._replace(ge=state.ge + future[0, step], gi=state.gi + future[1, step])
    return np.stack([state.ge, state.gi])


def _with_delays(neurons: int, steps: int, unroll: int) -> Trial:
    rng = np.random.default_rng(0)
    matrices, start = coba.connect(neurons, rng), coba.initial_state(neurons, rng)
    delays = [rng.integers(1, SLOTS, W.nnz, np.uint8) for W in matrices]
    expected = _delayed_in_numpy(start, matrices, delays)

    joined = jo.connect.blocks([[matrices[0], None], [None, matrices[1]]])
    layouts = {"2 rings": (matrices, delays), "1 ring": ([joined], [np.concatenate(delays)])}

    def prepare(transmit: Transmit, link: Callable, layout: Any) -> Callable[[], Any]:
        run, links = _simulation(transmit, unroll), list(map(link, *layout))
        rings = tuple(jnp.zeros((SLOTS, W.shape[1])) for W in layout[0])
        early = run(EXACT_STEPS, start, rings, links)[0]
        check_close(np.stack([early.ge, early.gi]), expected, 1e-2)
        return partial(run, steps, start, rings, links)

    ours = _delayed(jo.deliver_delayed, jo.take_arrivals), lambda W, d: (W, jnp.asarray(d))
    contenders = [
        Contender(OURS, name, partial(prepare, *ours, layout)) for name, layout in layouts.items()
    ]
    peers: dict[str, tuple[Callable, Callable]] = {
        "CSR": (
            lambda ring, step, s, W, delays: W.delay_deliver(ring, s, delays, step),
            lambda W, delays: (_of_peer(W), jnp.asarray(delays, np.int32)),
        ),
        "layout": (
            lambda ring, step, s, layout: layout.deliver(ring, s, step),
            lambda W, delays: (_of_peer(W).delay_layout(delays.astype(np.int32), SLOTS),),
        ),
    }
    for kind, order, name in product(peers, ("after", "first"), layouts):
        deliver, link = peers[kind]
        transmit = _delayed(deliver, _take_in_jax, takes_first=order == "first")
        peer = partial(prepare, transmit, link, layouts[name])
        contenders.append(Contender("brainevent", f"{name}, {kind}, {order}", peer))
    return Trial(steps, _installed(contenders), partial(check_rate, steps))


def _plastic(add: Callable, on_pre: Callable, on_post: Callable) -> Transmit:
    def transmit(state: coba.State, synapses: Any, spikes: jax.Array, _: Any, fixed: Any) -> Any:
        (weights, pre_trace, post_trace), (excitatory, inhibitory) = synapses, fixed
        W, split = excitatory.with_data(weights), pre_trace.size
        state = state._replace(
            ge=add(state.ge, spikes[:split], W), gi=add(state.gi, spikes[split:], inhibitory)
        )
        pre_trace = pre_trace * TRACE_DECAY + POTENTIATION * spikes[:split]
        post_trace = post_trace * TRACE_DECAY + DEPRESSION * spikes
        W = on_post(on_pre(W, spikes[:split], post_trace), spikes, pre_trace)
        return state, (W.data, pre_trace, post_trace)

    return transmit


def _changes_in_numpy(state: coba.State, matrices: Any) -> np.ndarray:
    """Of the weights. So soon, none has reached a bound."""
    W, inhibitory = (W.to_scipy_sparse().astype(np.float64) for W in matrices)
    edges, trace = W.tocoo(copy=True), np.zeros(state.v.size)
    for _ in range(EXACT_STEPS):
        state, fired = coba.fire(state)
        spikes = np.asarray(fired)
        excited, inhibited = (np.flatnonzero(s) for s in np.split(spikes, [W.shape[0]]))
        ge, gi = state.ge + W[excited].sum(axis=0), state.gi + inhibitory[inhibited].sum(axis=0)
        state, trace = state._replace(ge=ge, gi=gi), trace * TRACE_DECAY + spikes
        for own, other, gain in (
            (edges.row, edges.col, DEPRESSION),
            (edges.col, edges.row, POTENTIATION),
        ):
            touched = np.flatnonzero(spikes[own])
            W.data[touched] += gain * trace[other[touched]]
    return W.data - edges.data


def _with_stdp(neurons: int, steps: int, unroll: int) -> Trial:
    rng = np.random.default_rng(0)
    (excitatory, inhibitory), start = coba.connect(neurons, rng), coba.initial_state(neurons, rng)
    weights = jnp.full(excitatory.nnz, excitatory.data)
    excitatory = excitatory.with_data(weights)
    synapses = weights, jnp.zeros(excitatory.shape[0]), jnp.zeros(neurons)
    expected = _changes_in_numpy(start, (excitatory, inhibitory))

    def prepare(transmit: Transmit, convert: Callable[[], Any]) -> Callable[[], Any]:
        run, fixed = _simulation(transmit, unroll), convert()
        check_close(run(EXACT_STEPS, start, synapses, fixed)[1][0] - weights, expected, 5e-2)
        return partial(run, steps, start, synapses, fixed)

    def peer() -> Callable[[], Any]:
        from brainevent import BinaryArray

        transmit = _plastic(
            lambda g, s, W: g + BinaryArray(s) @ W,
            lambda W, s, trace: W.update_on_pre(s, trace, *BOUNDS),
            lambda W, s, trace: W.update_on_post(trace, s, *BOUNDS),
        )
        indexed = _of_peer(excitatory).build_weight_indices()
        return prepare(transmit, lambda: (indexed, _of_peer(inhibitory)))

    updates = (partial(update, bounds=BOUNDS) for update in (jo.update_on_pre, jo.update_on_post))
    ours = partial(prepare, _plastic(jo.accumulate, *updates))
    contenders = [
        Contender(OURS, "plain", partial(ours, lambda: (excitatory, inhibitory))),
        Contender(OURS, "prepared", partial(ours, lambda: (excitatory.prepare(), inhibitory))),
        Contender("brainevent", "CSR", peer),
    ]
    return Trial(steps, _installed(contenders), partial(check_rate, steps))


CASES = [
    Case(f"COBA with {name}, {neurons:,} neurons", platforms, partial(trial, neurons, steps))
    for name, trial in (("delays", _with_delays), ("STDP", _with_stdp))
    for neurons, steps, platforms in ((4000, 2000, ("cpu", "gpu")), (400_000, 1000, ("gpu",)))
]
