"""Random recurrences, and the backward steps of neurons, on every back end against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_ops import sim
from jax_ops._program.adjoint import adjoint
from tests.program.back_ends import mapped, on_each_back_end
from tests.sim.networks import assert_identical
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("x64")

TYPES = [np.float32, np.float64, np.int32, np.int64, np.uint8, np.int16, jnp.bfloat16, bool]
# On the small whole numbers that `bounded` keeps, these are exact, however XLA fuses them.
OPERATIONS = [
    *(jnp.add, jnp.multiply, jnp.minimum, jnp.maximum),
    *(jnp.less, jnp.greater_equal, jnp.equal, jnp.not_equal, jnp.logical_xor),
    lambda a, b: a * 1 - b,
    lambda a, b: jnp.floor(a / (abs(b) * 0 + 4.0)),
    lambda a, b: -abs(a * 1),
]


def bounded(x):
    return x if x.dtype == bool else jnp.clip(x, -9 * (x.dtype != np.uint8), 9)


def random_step(rng, types):
    """Long ones run out of vector registers."""
    choices = rng.integers(2**31, size=(rng.integers(1, 90), 5))
    results = rng.integers(2**31, size=len(types) + 4)

    def step(parameters, state, x):
        values = [*map(jnp.asarray, parameters), *state, *x]
        for kind, *places, to in choices:
            a, b, c = (values[-1 - k % len(values)] for k in places)
            if kind % 4:
                value = OPERATIONS[kind // 4 % len(OPERATIONS)](a, b.astype(a.dtype))
            else:
                value = jnp.where(a, b, c)
            dtype = types[to % len(types)] if to % 3 == 0 else value.dtype
            value = bounded(value)
            values.append((abs(value) if dtype == np.uint8 else value).astype(dtype))
        *after, y, z, term, _ = (values[k % len(values)] for k in results)
        after = [abs(new).astype(old.dtype) for new, old in zip(after, state, strict=True)]
        return after, (y, z), term.astype(np.float32)

    return step


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_gives_what_jax_gives(seed):
    rng, elements = np.random.default_rng(seed), [1, 256, 700, 2500][seed % 4]
    types = (
        [TYPES[k] for k in rng.integers(len(TYPES), size=3)] if seed % 3 else [TYPES[seed % 2]] * 3
    )
    drawn = lambda *shape: [rng.integers(0, 5, shape).astype(dtype) for dtype in types]
    step, parameters = random_step(rng, types), drawn()[:2] + drawn(elements)[1:]
    state, xs = drawn(elements), drawn(3, elements)

    def advance(state, x):
        after, *rest = jax.vmap(step, ([None, None, 0, 0], 0, 0))(parameters, state, x)
        return after, rest

    after, (ys, terms) = lax.scan(advance, state, xs)
    for got in on_each_back_end(step, parameters, state, xs).values():
        assert_identical(got, (after, ys, np.sum(np.asarray(terms), 0)))


@pytest.mark.parametrize("seed", range(12))
def test_more_conditions_and_constants_than_registers(seed):
    rng, dtype = np.random.default_rng(seed), TYPES[seed % 2]
    choices = rng.integers(2**31, size=(8 + 8 * seed, 4))
    logic = jnp.logical_and, jnp.logical_or, jnp.logical_xor

    def function(*numbers):
        numbers, conditions = list(numbers), [numbers[0] < numbers[1]]
        for kind, *places in choices.tolist():
            a, b, _ = (numbers[-1 - k % len(numbers)] for k in places)
            _, p, q = (conditions[-1 - k % min(len(conditions), 2 + seed)] for k in places)
            if kind % 3 == 0:
                conditions.append(a <= b + kind // 3 % 31 - 15)
            elif kind % 3 == 1:
                conditions.append(logic[kind // 3 % 3](p, q))
            else:
                numbers.append(jnp.where(p, jnp.maximum(a, kind // 3 % 9 - 8.0), -1 * b))
        return sum(numbers), sum(jnp.where(x, 1, dtype(k)) for k, x in enumerate(conditions[-3:]))

    arrays = rng.integers(-20, 20, (3, 700)).astype(dtype)
    results, expected = mapped(function, *arrays)
    for got in results.values():
        assert_identical(got, expected)


def test_states_can_change_places():
    step = lambda _, state, x: ((state[1], state[2], state[0] + x), state[0], ())
    state, xs = tuple(np.float32([[1], [2], [3]])), np.float32([[10], [20]])
    for after, ys, _ in on_each_back_end(step, (), state, xs).values():
        assert (np.ravel(after).tolist(), ys.ravel().tolist()) == ([3, 11, 22], [1, 2])


NEURONS = [
    sim.LIF(tau=5, refractory=1),
    sim.AdaptiveLIF(tau=5, coupling=0.2),
    sim.Izhikevich(),
    sim.AdEx(tau=5, resistance=1, coupling=0.2, increment=1),
    sim.HodgkinHuxley(capacitance=4, g_leak=0.2, g_sodium=400, g_potassium=120),
]


@pytest.mark.parametrize("neuron", NEURONS, ids=lambda neuron: type(neuron).__name__)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float64, 1e-10)])
def test_the_backward_step_of_a_neuron_equals_its_vjp(rng, neuron, dtype, tolerance):
    drawn = lambda low, high, *shape: rng.uniform(low, high, (*shape, 50)).astype(dtype)
    neuron = jax.tree.map(lambda x: x * drawn(0.9, 1.1), neuron)
    start = {name: np.full(50, x, dtype) for name, x in neuron.initial().items()}
    drives = sim.Drive(drawn(20, 90, 20), drawn(0, 0.2, 20), drawn(-1, 1, 20))
    step = lambda neuron, state, drive: neuron.update(state, drive, sim.Clock(0.5, "exact"))

    def run(neuron, start, drives):
        def advance(state, drive):
            after, spikes = jax.vmap(step)(neuron, state, drive)
            return after, (state, spikes)

        end, (states, spikes) = lax.scan(advance, start, drives)
        return (end, spikes), states

    (end, spikes), pull_back, states = jax.vjp(run, neuron, start, drives, has_aux=True)
    d_end, d_spikes = jax.tree.map(lambda x: drawn(-1, 1, *x.shape[:-1]), (end, spikes))
    expected, backwards = pull_back((d_end, d_spikes)), lambda x: jax.tree.map(lambda x: x[::-1], x)
    assert spikes.sum() > 30 and all(np.any(x) for x in jax.tree.leaves(expected[2]))
    saved = backwards((states, drives, d_spikes))
    for d_start, d_drives, d_neuron in on_each_back_end(
        adjoint(step), neuron, d_end, saved
    ).values():
        assert_close((d_neuron, d_start, backwards(d_drives)), expected, tolerance)
