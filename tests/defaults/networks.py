"""Small networks whose results can be worked out by hand."""

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import sim
from tests.sim.networks import Summer
from tests.support import RUN_TIME_ERROR

# Which of the two depends on the version of JAX, and on when it learns of the failure.


def stepped(network, state, steps):
    return jax.lax.scan(lambda state, _: network.step(state), state, length=steps)[0]


def ran(network, state, steps):
    return network.run(state, steps)[0]


either_way = pytest.mark.parametrize("advance", [ran, stepped], ids=["run", "step"])


def fan(W, dt=1.0, max_delay=None, dtype=np.float32, **options):
    """Sources that fire in every step, and targets that add up what arrives."""
    sources = sim.Population("sources", W.shape[0], Summer(threshold=0))
    targets = sim.Population("targets", W.shape[1], Summer(threshold=np.inf))
    projection = sim.Projection(sources, targets, W, **options)
    return sim.Network([sources, targets], [projection], dt=dt, max_delay=max_delay, dtype=dtype)


def row(weights):
    return jo.CSR((weights, np.arange(len(weights)), [0, len(weights)]), shape=(1, len(weights)))


def received(network, steps, advance=ran):
    return advance(network, network.init(), steps).variables["targets"]["v"]


def delays_seen(network, advance=ran):
    """In steps, for weights of 1."""
    return (20 - np.asarray(received(network, 20, advance))).tolist()


def assert_nan_or_error(call, message):
    try:
        results = [np.asarray(x) for x in jax.tree.leaves(call())]
    except RUN_TIME_ERROR as error:
        assert message in str(error)
    else:
        assert all(np.isnan(x).any() for x in results)
