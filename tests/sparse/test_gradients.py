"""Derivatives on inputs that the table of cases does not reach."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from tests.support import assert_equal

pytestmark = pytest.mark.usefixtures("preparation")


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2))
)
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("entries", [1, 2], ids=["shared", "each"])
def test_hessian_at_a_silent_source(outer, inner, transpose, entries):
    def product(ws):
        data, structure = ws[:1] * jnp.eye(entries)[0], ([0] * entries, [0, entries])
        return jo.event_csrmv(data, *structure, ws[1:], shape=(1, 1), transpose=transpose)[0]

    assert_equal(jax.jit(outer(inner(product)))(jnp.array([3.0, 0.0])), [[0, 1], [1, 0]])


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_gradient_of_a_summed_vmap_has_the_weights_shape(dtype):
    W, spikes = jo.CSR.fromdense([[1.0, 2.0]]), np.array([[1, 0], [1, 1]], dtype)
    loss = lambda data: jax.vmap(lambda s: W.with_data(data) @ s)(spikes).sum()
    assert_equal(jax.grad(loss)(W.data), [2, 1])


@pytest.mark.parametrize("in_scan", [False, True])
@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_add_up_their_weight_gradients(in_scan, check_vma):
    W = jo.CSR.fromdense(np.diag([1.0, 2.0]))

    def local(data, s):
        if not in_scan:
            return s @ W.with_data(data)
        add_half = lambda y, _: (jo.accumulate(y, s / 2, W.with_data(data)), None)
        return jax.lax.scan(add_half, 0 * s, length=2)[0]

    mesh = Mesh(jax.devices()[:2], ["x"])
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"), check_vma=check_vma
    )
    loss, gradient = jax.value_and_grad(lambda data: (mapped(data, jnp.eye(2)) ** 2).sum())(W.data)
    assert loss == 5
    assert_equal(gradient, [2, 4])


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_half_precision_gradients_are_summed_in_f32(dtype, shape):
    W = jo.CSR((np.ones(shape, dtype), [0, 1], [0, 2]), shape=(1, 2))
    loss = lambda data, s: (s @ W.with_data(data)).astype(np.float32).sum()
    d_data, d_spikes = jax.grad(loss, (0, 1))(W.data, np.ones((4096, 1), dtype))
    assert d_data.dtype == d_spikes.dtype == dtype
    assert_equal(d_data, np.full(shape, 4096 if shape == (2,) else 8192))
    assert_equal(d_spikes, np.full((4096, 1), 2))


def test_integer_weights_pass_gradients_to_spikes():
    W = jo.CSR.fromdense(np.array([[1, 2], [0, 100]], np.int8))
    assert_equal(jax.grad(lambda s: (s @ W).sum())(jnp.zeros(2)), [3, 100])


def test_gradient_with_respect_to_the_whole_matrix():
    W, s = jo.CSR.fromdense([[1.0, 2.0], [0.0, 3.0]]), jnp.array([2, 5])
    gradient = jax.grad(lambda W: (s @ W).sum(), allow_int=True)(W)
    assert_equal(gradient.data, [2, 2, 5])


@pytest.mark.parametrize("transposed", [False, True])
def test_an_infinite_cotangent_does_not_reach_a_silent_source(transposed):
    W = jo.CSR.fromdense(4 * np.eye(2))
    W = W.T if transposed else W
    gradient = jax.grad(lambda data: jnp.sqrt(jnp.array([1.0, 0.0]) @ W.with_data(data)).sum())
    assert_equal(gradient(W.data), [0.25, 0])


def test_accumulate_transposes_in_all_its_linear_arguments():
    W = jo.CSR.fromdense([[1.0, 2.0], [0.0, 3.0]])
    pull = jax.linear_transpose(lambda y, s: jo.accumulate(y, s, W), jnp.ones(2), jnp.ones(2))
    d_y, d_s = pull(jnp.array([1.0, 10.0]))
    assert_equal(d_y, [1, 10])
    assert_equal(d_s, [21, 30])
