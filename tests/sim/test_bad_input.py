import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.support import raises_each

CELLS = sim.Population("cells", 3, sim.LIF())
TWO = CELLS.replace(synapses={"a": sim.Delta(), "b": sim.Current(tau=1)})
W = jo.CSR.fromdense(np.eye(3, dtype=np.float32))
RULE = sim.STDP(potentiation=1, depression=1, high=1)
NETWORK = sim.Network([CELLS])
RESERVOIR = sim.Reservoir(W)


def linked(cells=CELLS, *, max_delay=None, **options):
    return sim.Network([cells], [sim.Projection(cells, cells, W, **options)], max_delay=max_delay)


def run(steps=1, record=None, network=NETWORK):
    return network.run(network.init(), steps, record)


class Forgetful(sim.LIF):
    def update(self, state, drive, clock):
        return {"v": state["v"]}, False


class Endless(sim.LIF):
    def update(self, state, drive, clock):
        v = state["v"]
        for _ in range(2100):
            v = jax.lax.mul(jax.lax.sin(v), v)
        return state | {"v": v}, False


test_errors = raises_each(
    {
        ValueError: {
            "tau is 0.0, but must be positive": lambda: sim.LIF(tau=0),
            "rest is nan": lambda: sim.LIF(rest=np.nan),
            "refractory is -1.0": lambda: sim.LIF(refractory=-1),
            "cells.neuron.tau must have shape () or (3,)": lambda: CELLS.replace(
                neuron=sim.LIF(tau=[1, 2])
            ),
            "size must be": lambda: CELLS.replace(size=2**29 + 1),
            "method must be one of": lambda: CELLS.replace(method="rk4"),
            "has the name of a variable": lambda: CELLS.replace(synapses={"v": sim.Delta()}),
            "among 2 neurons": lambda: CELLS[:2][2:],
            "W must have shape (2, 3)": lambda: sim.Projection(CELLS[1:], CELLS, W),
            "W.data is inf": lambda: sim.Projection(CELLS, CELLS, W.with_data(np.inf)),
            "within the bounds of STDP": lambda: linked(plasticity=RULE.replace(high=0.5)),
            "synapse must be one of cells's ['a', 'b'], got None": lambda: linked(TWO),
            "delay is 0.0, but must be from 1 to 32767, at dt = 0.1": lambda: linked(delay=0.01),
            "delay[2] is 6.0, but must be from 1 to 5,": lambda: linked(
                delay=[0.1, 0.2, 0.6], max_delay=0.5
            ),
            "delay_steps is 32768": lambda: linked(delay_steps=2**15),
            "delay must have shape () or (3,)": lambda: linked(delay=[1, 2]),
            "split the population": lambda: sim.Network(
                [big := CELLS.replace(size=2**29)], [sim.Projection(big[:3], big[:3], W, delay=1)]
            ),
            "needs a population": lambda: sim.Network([]),
            "2 populations are named 'cells'": lambda: sim.Network([CELLS, TWO]),
            "2 plastic projections": lambda: sim.Network(
                [CELLS], linked(plasticity=RULE).projections * 2
            ),
            "at most 4096 items": lambda: sim.Network(
                [CELLS], inputs=[sim.Constant(CELLS, 1)] * 4097
            ),
            "dt is 0, but": lambda: sim.Network([CELLS], dt=0),
            "rate is -1.0": lambda: sim.Poisson(CELLS, -1),
            "at most 640000 Hz": lambda: sim.Network([CELLS], inputs=[sim.Poisson(CELLS, 7e5)]),
            "values must have shape (time,) or (time, 3)": lambda: sim.Timed(
                CELLS, np.ones((3, 4))
            ),
            "no variable 'u', only ['v', 'wait']": lambda: NETWORK.init(values={"cells": {"u": 1}}),
            "no population 'other'": lambda: run(1, sim.Counts(CELLS.replace(name="other"))),
            "reaches past": lambda: run(1, sim.Counts(CELLS.replace(size=4))),
            "no variable 'w'": lambda: run(1, sim.Trace(CELLS, "w")),
            "steps must be": lambda: run(-1),
            "use simulate with on_chunk": lambda: run(2**31 - 1, sim.Trace(CELLS)),
            "['delta'] is float32[2, 3], but this network needs float32[16, 3]": lambda: linked(
                delay=1
            ).run(linked().init(), 1),
            "state.step is int, but": lambda: NETWORK.step(NETWORK.init().replace(step=0)),
            "currents['cells'] must have shape": lambda: NETWORK.step(
                NETWORK.init(), {"cells": [1, 2]}
            ),
            "more than 4096 operations": lambda: run(
                network=sim.Network([CELLS.replace(neuron=Endless())])
            ),
            "must be square": lambda: sim.Reservoir(jo.CSR.fromdense(np.ones((2, 3)))),
            "leak is 2.0": lambda: sim.Reservoir(W, leak=2),
            "inputs must have shape (ticks, 3)": lambda: RESERVOIR.run(RESERVOIR.init(), [1, 2, 3]),
            "spectral radius of W is 0": lambda: sim.Reservoir(
                jo.CSR.fromdense(np.eye(3, k=1))
            ).scaled_to_radius(1),
            "spikes must have shape (steps, neurons)": lambda: sim.spike_times([1, 0], 1),
        },
        TypeError: {
            "got the class LIF": lambda: sim.Population("cells", 3, sim.LIF),
            "W must be a jax_ops.CSR": lambda: sim.Projection(CELLS, CELLS, np.ones(3)),
            "not both": lambda: linked(delay=1, delay_steps=1),
            "delay_steps must be integers": lambda: linked(delay_steps=1.5),
            "give the network a max_delay": lambda: jax.jit(lambda d: linked(delay=d))(1.0),
            "populations must be a list": lambda: sim.Network(CELLS),
            "jax_enable_x64": lambda: sim.Network([CELLS], dtype=np.float64),
            "needs a key": lambda: sim.Network([CELLS], inputs=[sim.Poisson(CELLS, 1)]).init(),
            "state must be a State": lambda: NETWORK.run(run(), 1),
            "a Spikes, Counts, Trace or Weights": lambda: run(1, CELLS),
            "steps must be concrete": lambda: jax.jit(lambda n: run(n, sim.Spikes(CELLS)))(1),
            "under jit or vmap, use run": lambda: jax.jit(lambda s: NETWORK.simulate(s, 1))(
                NETWORK.init()
            ),
            "Forgetful.update must return": lambda: run(
                network=sim.Network([CELLS.replace(neuron=Forgetful())])
            ),
        },
    }
)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("limits", [(1, 1 << 20), (1, 1)], ids=["on the host", "in place"])
@pytest.mark.parametrize("given_as", [jnp.asarray, np.asarray])
def test_one_bad_weight_among_many(monkeypatch, dtype, bad, limits, given_as):
    for name, size in zip(("_COPY_IS_KEPT_BELOW", "_REDUCE_IN_PLACE_FROM"), limits, strict=True):
        monkeypatch.setattr(f"jax_ops._arrays.{name}", size)
    cells = sim.Population("cells", 100, sim.Relay())
    W = jo.connect.fixed_outdegree(jax.random.key(0), (100, 100), 50)
    weights = jnp.ones(W.nnz, dtype)
    sim.Projection(cells, cells, W.with_data(given_as(weights)))
    with pytest.raises(ValueError, match=r"W.data\[4321\]"):
        sim.Projection(cells, cells, W.with_data(given_as(weights.at[4321].set(bad))))
