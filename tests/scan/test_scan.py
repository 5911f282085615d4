"""`jo.scan` against `lax.scan`."""

import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from jax_ops._scan import packing, recurrence
from tests.scan.models import NAMES, STEPS, Model, lif, models, random_model
from tests.sharding.meshes import collectives, each_axis_type, mesh_of, placed
from tests.support import (
    assert_close,
    assert_equal,
    raises_each,
    where_scans_keep_custom_derivatives,
)


def plain(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def loss_of(model, scan, **options):
    """A function of the model's floats, with its results, and those floats."""
    arguments = jax.tree.map(jnp.asarray, (model.parameters, model.init, model.xs))
    floats, others = eqx.partition(arguments, eqx.is_inexact_array)

    def loss(floats):
        results = plain(model.run(scan, *eqx.combine(floats, others), **options))
        terms = [x for x in jax.tree.leaves(results) if eqx.is_inexact_array(x)]
        return sum(jnp.sin(x * (k + 1)).sum() for k, x in enumerate(terms)), results

    return loss, floats


def assert_as_lax(
    model,
    transform=lambda loss: jax.grad(loss, has_aux=True),
    checkpoint="auto",
    reference=lax.scan,
    **options,
):
    def outcome(scan):
        loss, floats = loss_of(model, scan, **options)
        return jax.jit(transform(loss))(floats)

    got, expected = outcome(partial(jo.scan, checkpoint=checkpoint)), outcome(reference)
    types = partial(jax.tree.map, lambda x: (x.shape, x.dtype))
    assert types(got) == types(expected)
    assert_close(got, expected, 2e-4)


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(rng, name):
    assert_as_lax(models(rng)[name])


@pytest.mark.parametrize("name", ["scalar", "shifting"])
def test_results_are_as_weakly_typed(rng, name):
    model = models(rng)[name]
    types = lambda scan: jax.make_jaxpr(partial(model.run, scan))(*model[1:4]).out_avals
    assert types(jo.scan) == types(lax.scan)


@pytest.mark.parametrize("name", NAMES)
def test_a_fused_model_has_no_loop_left(rng, capsys, name):
    model = models(rng)[name]
    report = model.run(jo.explain_scan, *model[1:4])
    assert capsys.readouterr().out.splitlines() == list(report.lines)
    loss, floats = loss_of(model, jo.scan)
    text = jax.jit(jax.grad(loss, has_aux=True)).lower(floats).as_text()
    assert report.fused == model.is_fused == ("stablehlo.while" not in text)


def test_a_loop_is_blamed_on_an_operation_and_its_line(rng):
    model = models(rng)["inhibited"]
    first, second = model.run(jo.explain_scan, *model[1:4]).lines[-2:]
    assert first == "over all steps at once: dot_general"
    assert second.startswith("in a lax.scan, because of reduce_max at models.py:")


@pytest.mark.parametrize(
    "mix", [lambda v: jnp.roll(v, 1), lambda v: v @ jo.CSR.fromdense(np.eye(3)).prepare(True)]
)
def test_the_line_is_the_user_s_own(mix):
    report = jo.explain_scan(lambda v, x: (mix(v) + x, v), jnp.zeros(3), jnp.ones((2, 3)))
    assert re.search(r"because of \w+ at test_scan.py:\d+", report.lines[-1])


@pytest.mark.parametrize("seed", range(12))
def test_random_steps(seed):
    options = {"reverse": seed % 2 == 0, "checkpoint": ["auto", None, 1, 4][seed // 2 % 4]}
    assert_as_lax(random_model(np.random.default_rng(seed)), **options)


@pytest.mark.parametrize("name", ["deep", "shifting", "noisy"])
def test_checkpoints_change_nothing(rng, name):
    assert_as_lax(models(rng)[name], checkpoint=4, reverse=True)


def along(function):
    return lambda x: jax.jvp(function, (x,), (jax.tree.map(jnp.cos, x),))[1]


def over_two(function, where=lambda x: x):
    """Maps some of its arguments."""

    def mapped(x):
        own = jax.tree.map(lambda x: jnp.stack([x, 0.9 * x]), where(x))
        return jax.vmap(lambda own: function(eqx.tree_at(where, x, own)))(own)

    return mapped


total = lambda function: lambda x: function(x).sum()
TRANSFORMS = {
    "jvp": along,
    "forward over reverse": lambda f: along(jax.grad(f)),
    "reverse over forward": lambda f: jax.grad(along(f)),
    "reverse over reverse": lambda f: jax.grad(
        lambda x: sum(g.sum() for g in jax.tree.leaves(jax.grad(f)(x)))
    ),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "grad of vmap over inputs": lambda f: jax.grad(total(over_two(f, lambda x: x[2]))),
    "grad of nested vmap": lambda f: jax.grad(
        total(over_two(over_two(f, lambda x: x[0]), lambda x: x[1]))
    ),
    "vmap of grad": lambda f: over_two(jax.grad(f), lambda x: x[0]),
    "jacfwd": lambda f: lambda x: jax.jacfwd(lambda p: f((p, *x[1:])))(x[0]),
}


def unrolled(step, carry, xs, length):
    """Before jax 0.12, `lax.scan` loses custom derivatives when it is differentiated twice."""
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, jnp.stack(ys)


@pytest.mark.parametrize("name", ["lif", "recurrent", "sparse cycle", "sparse loop"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformations(rng, request, transform, name):
    model, reference = models(rng)[name], unrolled if " over " in transform else lax.scan
    model = model._replace(xs=np.float32(model.xs))
    if " over " in transform:  # Its terms cancel, beyond the digits of float32.
        request.getfixturevalue("x64")
        model = Model(model.step, *jax.tree.map(np.float64, model[1:4]))
    assert_as_lax(
        model, lambda loss: TRANSFORMS[transform](lambda x: loss(x)[0]), reference=reference
    )


@pytest.mark.parametrize("transform", ["forward over reverse", "reverse over reverse"])
def test_a_spike_keeps_its_second_derivative_in_a_plain_scan(rng, transform):
    model = models(rng)["recurrent"]

    def second(scan):
        loss, floats = loss_of(model._replace(xs=np.float32(model.xs)), scan)
        return jax.jit(TRANSFORMS[transform](lambda x: loss(x)[0]))(floats)

    assert_close(second(lax.scan), second(unrolled), 2e-4)


def test_the_second_order_through_chunks(rng):
    second = lambda loss: TRANSFORMS["forward over reverse"](lambda x: loss(x)[0])
    model = models(rng)["lif"]
    with where_scans_keep_custom_derivatives():
        assert_as_lax(model._replace(xs=np.float32(model.xs)), second, 4, unrolled)


def test_a_loop_s_weight_gradient_is_one_product_over_all_steps(rng):
    loss, floats = loss_of(models(rng)["sparse loop"], jo.scan)
    text = jax.jit(jax.grad(loss, has_aux=True)).lower(floats).as_text()
    (outer,) = re.findall(r"custom_call @jax_ops_v1_csr_outer.*", text)
    assert re.search(r"tensor<(9x4|36)x7xf32>", outer)


def test_a_mapped_gradient_stays_in_kernels(rng):
    loss, floats = loss_of(models(rng)["custom_vjp"], jo.scan)
    gradient = jax.jit(TRANSFORMS["grad of nested vmap"](lambda x: loss(x)[0]))
    text = gradient.lower(floats).as_text()
    assert (text.count("custom_call @jax_ops"), "stablehlo.while" in text) == (2, False)


def test_a_short_gradient_writes_only_spikes_and_cotangents(rng):
    model = models(rng)["lif"]
    loss = lambda xs: jnp.sin(model.run(jo.scan, model.parameters, model.init, xs)[1]).sum()
    text = jax.jit(jax.grad(loss)).lower(model.xs[:4]).as_text()
    assert re.findall(r"custom_call @jax_ops.* -> (.*)", text) == ["tensor<4x28xf32>"] * 2


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.bfloat16, 0.1), (np.float16, 0.02), (np.float64, 1e-12)]
)
def test_other_floats(rng, x64, dtype, tolerance):
    def gradients(scan, dtype):
        step = lambda a: lambda v, x: (v := jnp.tanh(a * v) + x, v)
        loss = lambda a, xs: scan(step(a), xs[0], xs)[1].astype(float).mean()
        return jax.jit(jax.grad(loss, (0, 1)))(a.astype(dtype), xs.astype(dtype))

    a, xs = (rng.uniform(0.2, 1, shape).astype(dtype) for shape in ((300,), (20, 3, 300)))
    for got, expected in zip(
        gradients(jo.scan, dtype), gradients(lax.scan, np.float64), strict=True
    ):
        assert got.dtype == dtype
        assert abs(np.float64(got) - expected).max() < tolerance * abs(expected).max()


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (4, 0), (3, 5001)])
def test_no_steps_one_step_and_odd_sizes(rng, shape):
    xs = np.float32(rng.uniform(0, 1, shape))
    assert_as_lax(Model(lambda p, v, x: lif(v, x, **p), {"decay": 0.5}, xs.sum(0), xs))


def test_eagerly_and_for_other_platforms(rng):
    loss, floats = loss_of(models(rng)["adaptive"], jo.scan)
    gradient = jax.grad(loss, has_aux=True)
    assert_close(gradient(floats), jax.jit(gradient)(floats))
    for platform in "cuda", "tpu":
        exporter = jax.export.export(
            jax.jit(gradient), platforms=[platform], disabled_checks=jo.export_checks()
        )
        assert ("custom_call @jax_ops" in exporter(floats).mlir_module()) == (platform == "cuda")


@pytest.mark.parametrize("name", ["adaptive", "gru"])
def test_the_plain_jax_of_other_platforms(rng, monkeypatch, name):
    monkeypatch.setattr(recurrence, "_recurrence", recurrence._reference)
    assert_as_lax(models(rng)[name])


def test_side_effects_happen_once_a_step_and_in_order():
    seen = []
    step = lambda v, x: (v + x, jax.debug.callback(seen.append, v, ordered=True))
    jax.block_until_ready(jo.scan(step, 0.0, jnp.ones(4)))
    jax.effects_barrier()
    assert_equal(np.array(seen), [0, 1, 2, 3])


def test_what_must_go_step_by_step_does():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    square = lambda x: jax.pure_callback(np.square, x, x)
    step = lambda _, key: ((), square(jax.random.uniform(key)))
    assert_equal(jo.scan(step, (), keys)[1], lax.scan(step, (), keys)[1])


@each_axis_type
@pytest.mark.parametrize("name", ["deep", "recurrent", "sparse cycle", "two widths"])
def test_a_sharded_batch_stays_sharded(rng, kind, name):
    model, mesh = models(rng)[name], mesh_of(kind, data=4)
    loss = lambda scan: lambda *x: jnp.sin(jax.tree.leaves(model.run(scan, *x))[-1]).sum()
    given = (
        placed(model.parameters, mesh),
        placed(model.init, mesh, "data"),
        placed(model.xs, mesh, None, "data"),
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(loss(jo.scan))).lower(*given).compile()
    assert collectives(compiled) <= {"all-reduce"}
    is_wrapped = name == "sparse cycle" and bool(mesh.explicit_axes)
    assert ("jax_ops_v1_scan" in compiled.as_text()) == (model.is_fused and not is_wrapped)
    assert_close(compiled(*given), jax.jit(jax.grad(loss(lax.scan)))(*model[1:4]), 2e-4)


@pytest.mark.parametrize("name", ["lif", "gru", "sparse cycle", "two widths"])
def test_inside_shard_map(rng, name):
    model = models(rng)[name]

    def gradient(scan):
        specs = {
            "in_specs": (P(), P("data"), P(None, "data")),
            "out_specs": (P("data"), P(None, "data")),
        }
        run = jax.shard_map(partial(model.run, scan), mesh=mesh_of(data=4), **specs)
        return jax.jit(jax.grad(lambda *x: jnp.sin(run(*x)[1]).sum(), (0, 1, 2)))(*model[1:4])

    assert_close(gradient(jo.scan), gradient(lax.scan), 2e-4)


def test_inside_flax_and_equinox_modules(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    xs = np.float32(rng.uniform(0, 3, (STEPS, 5)))
    loss = lambda layer, scan: scan(lambda v, x: lif(v, layer(x)), jnp.zeros(7), xs)[1].sum()
    layers = {
        nnx.grad: nnx.Linear(5, 7, rngs=nnx.Rngs(0)),
        eqx.filter_grad: eqx.nn.Linear(5, 7, key=jax.random.key(0)),
    }
    for grad, layer in layers.items():
        assert_close(*(grad(partial(loss, scan=scan))(layer) for scan in (jo.scan, lax.scan)))


def test_a_long_gradient_takes_a_tenth_of_the_memory():
    def temporary_bytes(scan):
        def loss(W, xs):
            step = lambda v, x: ((z := lif(v, x @ W))[0], z[1].sum())
            return scan(step, jnp.zeros((32, 512)), xs)[1].sum()

        shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((4, 512), (10_000, 32, 4))]
        return jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(jo.scan) < temporary_bytes(lax.scan) / 10


@pytest.mark.parametrize("transform", ["checkpoint", "forward over reverse", "vmap of grad"])
def test_spikes_that_are_kept_as_bits(rng, monkeypatch, transform):
    def step(p, state, x):
        first, fired = lif(state[0], x)
        second, fired = lif(state[1], lax.conv(fired, p["kernel"], (1,), "SAME"))
        third, fired = lif(state[2], (p["W"] @ fired.reshape(2, 33).T).T)
        return (first, second, third), fired

    monkeypatch.setattr(packing, "LEAST_BYTES", 0)
    shapes = (3, 3, 2), (5, 33), (STEPS, 2, 3, 11), (2, 5)
    kernel, W, xs, v = (np.float32(rng.uniform(0, 0.5, shape)) for shape in shapes)
    model = Model(step, {"kernel": kernel, "W": W / 4}, (xs[0], xs[1], v), xs)
    loss, floats = loss_of(model, jo.scan)
    text = str(jax.make_jaxpr(jax.grad(loss, has_aux=True))(floats))
    assert text.count("= unpack_bits") == 2
    assert_as_lax(model, lambda f: TRANSFORMS[transform](lambda x: f(x)[0]), reference=unrolled)


def test_a_deep_gradient_keeps_one_array_for_each_layer():
    def temporary_bytes(layers):
        def step(Ws, vs, x):
            for k, W in enumerate(Ws):
                vs[k], x = lif(vs[k], x @ W)
            return vs, x

        loss = lambda Ws, xs: jo.scan(partial(step, Ws), [xs[0]] * layers, xs)[1].sum()
        W, xs = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((128, 128), (256, 256, 128)))
        compiled = jax.jit(jax.grad(loss)).lower([W] * layers, xs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10) - temporary_bytes(4) < 6 * 1.5 * 2**25


def scanning(step=lambda v, x: (v, x), **options):
    return lambda: jo.scan(step, jnp.zeros(2), jnp.zeros((3, 2)), **options)


test_errors = raises_each(
    {
        TypeError: {
            "carry input and carry output must have equal types": scanning(lambda v, x: (v[0], x)),
            "must have the same pytree structure": scanning(lambda v, x: ((v, v), x)),
            "checkpoint must be a concrete integer": scanning(checkpoint=1.5),
        },
        ValueError: {
            "checkpoint must be 'auto', None or": scanning(checkpoint="all"),
            "checkpoint must be from 1": scanning(checkpoint=0),
            "disagrees with leading axis": scanning(length=4),
        },
    }
)
