"""Rules that are refused, and what their errors say."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from jax_ops import sim
from tests.support import raises_each

CELLS, W = sim.Population("cells", 3, sim.LIF()), jo.CSR.fromdense(np.eye(3, dtype=np.float32))


def using(parameter=1.0, synapse=None, **methods):
    kind = type("Own", (sim.Rule,), {"__annotations__": {"p": float}, **methods})
    link = sim.Projection(CELLS, CELLS, W, synapse, plasticity=kind(p=parameter))
    network = sim.Network([CELLS], [link])
    return network.run(network.init(), 1)


def shared(self, edge, pre, post):
    pre.x = post.x = 0.0


def takes_the_weight(self, edge, pre, post):
    pre.x += edge.w
    return edge.w


def drifts(self, edge, pre, post):
    pre.x += edge.clock.normal()
    return edge.w


def jumps(self, edge, pre, post):
    post.v += edge.w


def sorts(self, edge, pre, post):
    return jnp.sort(jnp.stack([edge.w, post.v]))[0]


def delayed(delay):
    link = sim.Projection(
        CELLS, CELLS, W, delay=delay, plasticity=sim.TsodyksMarkram(release=1, tau_recovery=1)
    )
    network = sim.Network([CELLS], [link], max_delay=1)
    return network.run(network.init(), 3, sim.Trace(CELLS))[1].sum()


SHUFFLED = jo.CSR.from_edges([1, 0, 2], [0, 1, 2], np.ones(3), shape=(3, 3))
SORTS = f"sort at test_bad_rules.py:{sorts.__code__.co_firstlineno + 1}"
SUMS = lambda self, edge, pre, post: edge.w

test_errors = raises_each(
    {
        TypeError: {
            "Own.on_pre must return what is delivered": lambda: using(on_pre=lambda *_: None),
            "Own.on_post must return nothing": lambda: using(on_post=SUMS),
            "Own.on_pre cannot assign post.v": lambda: using(on_pre=jumps),
            "pre.x depends on edge.w": lambda: using(initial=shared, on_pre=takes_the_weight),
            "its result must be one number": lambda: using(on_pre=lambda *_: jnp.ones(2)),
            "Own.drive must return a Drive": lambda: using(on_step=SUMS, drive=lambda *_: 1.0),
            "uses what differs by entry": lambda: using(
                np.ones(3), on_step=SUMS, drive=lambda self, total, post: sim.Drive(self.p * total)
            ),
            "pre.x depends on a random number": lambda: using(initial=shared, on_pre=drifts),
            "Own.on_spike is none of the hooks": lambda: using(on_spike=SUMS),
            "needs a key": lambda: using(on_pre=lambda self, edge, *_: edge.clock.normal()),
            "has no derivative": lambda: jax.grad(delayed)(0.5),
        },
        AttributeError: {
            "Own.on_pre reads post.u, but there it has only ['spike', 'v', 'wait']": lambda: using(
                on_pre=lambda self, edge, pre, post: post.u
            ),
        },
        ValueError: {
            "takes no synapse": lambda: using(synapse="delta", on_step=SUMS),
            "one for each of the 3 entries": lambda: using(np.ones(4)),
            "release is a bare array": lambda: sim.Projection(
                CELLS,
                CELLS,
                SHUFFLED,
                plasticity=sim.TsodyksMarkram(release=np.ones(3), tau_recovery=1),
            ),
            "timing must be one of": lambda: sim.STDP(
                potentiation=1, depression=1, high=1, timing="x"
            ),
            "must be in order": lambda: sim.TripletSTDP(low=2, high=1),
            "has no plasticity": lambda: sim.Weights(sim.Projection(CELLS, CELLS, W)),
        },
        NotImplementedError: {SORTS: lambda: using(on_pre=sorts)},
    }
)
