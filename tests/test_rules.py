"""What holds for every op, checked on each case against its dense twin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_ops as jo
from tests.cases import CASES, SPARSE_CASES, every_case, for_cases
from tests.cases.transforms import of_floats, stack, value_and_gradients
from tests.support import assert_close


def assert_twins_agree(case, transform, *args):
    assert_close(jax.jit(transform(case.op))(*args), jax.jit(transform(case.dense))(*args), 1e-4)


@every_case
def test_eager_and_jitted(case, rng):
    args = case.draw(rng)
    expected = jax.jit(case.dense)(*args)
    assert np.any(expected)
    assert_close(case.op(*args), expected)
    assert_close(jax.jit(case.op)(*args), expected)
    assert_close(jax.jit(lambda: case.op(*args))(), expected)


@every_case
def test_derivatives_to_third_order(case, rng):
    args = case.draw(rng)

    def derivatives(function):
        function, floats = of_floats(function, args)
        loss = lambda floats: jnp.sin(function(*floats)).sum()
        along = lambda f: lambda x: jax.jvp(f, (x,), (jax.tree.map(jnp.cos, x),))[1]
        orders = jax.grad(loss), along(loss), jax.grad(along(loss)), along(along(jax.grad(loss)))
        return lambda: [derivative(floats) for derivative in orders]

    assert_close(jax.jit(derivatives(case.op))(), jax.jit(derivatives(case.dense))(), 1e-3)


@for_cases([case for case in CASES if case.has_exact_derivative])
def test_finite_differences_at_order_two(case, rng, x64):
    args = [a.astype(np.float64) if a.dtype == np.float32 else a for a in case.draw(rng)]
    function, floats = of_floats(case.op, args)
    check_grads(jax.jit(function), floats, order=2, modes=("fwd", "rev"))


@every_case
def test_vmap_over_each_argument(case, rng):
    stacks = stack(case, rng, 3)
    every = range(len(stacks))

    def each_mapping(function):
        def run(*stacks):
            results = []
            for mapped in [*([i] for i in every), every, every[-2:]]:
                args = [
                    jnp.moveaxis(s, 0, -1) if i in mapped else s[0] for i, s in enumerate(stacks)
                ]
                axes = [-1 if i in mapped else None for i in every]
                results.append(jax.vmap(function, axes)(*args))
            return results

        return run

    assert_twins_agree(case, each_mapping, *stacks)


@every_case
def test_gradients_inside_and_outside_nested_vmap(case, rng):
    args = list(case.draw(rng))
    args[0], args[-1] = stack(case, rng, 2)[0], stack(case, rng, 3)[-1]
    unmapped = [None] * (len(args) - 1)

    def nested(function):
        return jax.vmap(jax.vmap(function, [*unmapped, 0]), [0, *unmapped])

    assert_twins_agree(case, lambda f: value_and_gradients(nested(f), args), *args)
    assert_twins_agree(case, lambda f: nested(value_and_gradients(f, args)), *args)


@every_case
def test_scan_of_checkpoint(case, rng):
    args = (*case.draw(rng)[:-1], stack(case, rng, 4)[-1])

    def scanned(function):
        def run(*args):
            return lax.map(jax.checkpoint(lambda last: function(*args[:-1], last)), args[-1])

        return value_and_gradients(run, args)

    assert_twins_agree(case, scanned, *args)


@every_case
@pytest.mark.parametrize("sharded", [0, -1], ids=["first", "last"])
def test_shard_map(case, rng, sharded):
    devices = jax.devices()[:2]
    args, specs = list(case.draw(rng)), [P()] * len(case.draw(rng))
    args[sharded], specs[sharded] = stack(case, rng, len(devices))[sharded], P("shards")

    def over_shards(function):
        def local(*args):
            args = list(args)
            args[sharded] = args[sharded][0]
            return function(*args)[None]

        mesh = Mesh(devices, ["shards"])
        mapped = jax.shard_map(local, mesh=mesh, in_specs=tuple(specs), out_specs=P("shards"))
        return value_and_gradients(mapped, args)

    assert_twins_agree(case, over_shards, *args)


@every_case
def test_other_platforms_get_plain_jax(case, rng):
    args = case.draw(rng)
    function, checks = jax.jit(value_and_gradients(case.op, args)), jo.export_checks()
    for platform in "cpu", "cuda", *["tpu"] * (not case.has_checks):
        exported = jax.export.export(function, platforms=[platform], disabled_checks=checks)
        text = exported(*args).mlir_module()
        assert ("custom_call @jax_ops" in text) == (platform != "tpu")


@for_cases(SPARSE_CASES)
def test_an_operand_of_another_size_is_refused(case, rng):
    *args, last = case.draw(rng)
    with pytest.raises((TypeError, ValueError), match=r"must have|incompatible shapes"):
        jax.jit(case.op)(*args, np.zeros([size + 1 for size in last.shape], last.dtype))


@every_case
def test_a_complex_operand_is_refused(case, rng):
    *args, last = case.draw(rng)
    with pytest.raises((TypeError, ValueError), match="complex64"):
        jax.jit(case.op)(*args, last.astype(np.complex64))
