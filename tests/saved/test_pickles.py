"""What today's pickles hold, and what loads them later."""

import pickle

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import _pickling, sim
from tests.saved import objects
from tests.sim.networks import assert_identical
from tests.support import saved_as


def everything():
    network = objects.network()
    return [
        *objects.matrices().values(),
        *(network, network.init(jax.random.key(0)), sim.Trace(network.populations[0])),
        *(jo.PackedSpikes(np.uint32([5]), 9), jo.Moments(1, 2.0, 0.0), sim.Clock(0.1, "exact")),
    ]


def test_a_pickle_of_a_later_release_says_to_upgrade(monkeypatch):
    monkeypatch.setattr(_pickling, "VERSION", 3)
    pickles = list(map(pickle.dumps, everything()))
    monkeypatch.undo()
    for saved in pickles:
        assert b"jax_ops._" not in saved
        with pytest.raises(pickle.UnpicklingError, match=r"format 3.* upgrade jax-ops"):
            pickle.loads(saved)


def test_indexes_are_built_again_and_not_saved():
    matrices = objects.matrices()
    for name in "prepared", "scatter", "deterministic":
        saved = pickle.dumps(matrices[name])
        assert len(saved) < len(pickle.dumps(matrices["plain"])) + 100
        assert_identical(pickle.loads(saved), matrices[name])


def test_a_tree_that_is_only_shaped_like_a_prepared_matrix_comes_back():
    mask = jax.tree.map(lambda leaf: leaf.dtype.kind == "f", objects.matrices()["prepared"])
    assert_identical(pickle.loads(pickle.dumps(mask)), mask)


def test_a_field_that_came_later_takes_its_default():
    load = lambda name, **fields: pickle.loads(saved_as(name, fields, "jax_ops.sim"))
    assert jax.tree.leaves(load("Izhikevich", d=3.0)) == [0.02, 0.2, -65, 3, 30]
    with pytest.raises(pickle.UnpicklingError, match="without 'reversal'; give that field"):
        load("Conductance", tau=3.0)
