"""Feeds every op arbitrary shapes, dtypes and traced indices. A crash would end the process.

`python -m tests.hardening.fuzz EXAMPLES` runs a longer search than the suite does.
"""

import sys
from collections import Counter
from pathlib import Path
from traceback import extract_tb

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import jax_ops as jo
from jax_ops import sim

PACKAGE = Path(jo.__file__).parent
FLOATS = [np.float32, np.float16, jnp.bfloat16, np.float64]
INTEGERS = [np.int32, np.int8, np.int16, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
NUMBERS = [*FLOATS, bool, *INTEGERS]
ANY = [*NUMBERS, np.complex64, jnp.int4, jnp.uint4, jnp.float8_e4m3fn]
SIZES = [0, 1, 1, 2, 3, 3, 5, 8, 31, 32, 33, 65]
CODINGS = ["binary", "ternary", "bitwise", "signed_bitwise", "twos_complement"]


class Draw:
    """Arrays that mostly fit each other, and static options, for one call."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.m, self.n, self.entries = (self.pick(SIZES) for _ in range(3))
        self.batch = tuple(self.pick([0, 1, 2, 3, 17]) for _ in range(self.pick([0, 0, 1, 2])))
        self.arrays, self.given = [], None

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def __call__(self, dtypes, *shape):
        if self.rng.random() < 0.04:
            dtypes = ANY
        if self.rng.random() < 0.04:
            shape = tuple(self.pick(SIZES) for _ in range(self.rng.integers(4)))
        return self.fitting(dtypes, *shape)

    def fitting(self, dtypes, *shape):
        self.arrays.append(self.values(np.dtype(self.pick(dtypes)), shape))
        return self.arrays[-1] if self.given is None else self.given[len(self.arrays) - 1]

    def values(self, dtype, shape):
        plain = self.rng.integers(-2, max(self.m, self.n, self.entries) + 3, shape)
        if jnp.issubdtype(dtype, jnp.integer):
            extremes = [jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, jnp.iinfo(dtype).max // 2]
        else:
            extremes = [np.nan, np.inf, -np.inf, 1e-40, 6e4]
        wild = np.array(extremes, dtype)[self.rng.integers(len(extremes), size=shape)]
        return np.where(
            self.rng.random(shape) < self.pick([0, 0.1, 0.9]), wild, plain.astype(dtype)
        )

    def arrays_of_matrix(self, dtypes=NUMBERS):
        data = self(dtypes, *self.pick([(), (self.entries,), (self.entries,)]))
        indices, indptr = self(INTEGERS, self.entries), self(INTEGERS, self.m + 1)
        # Most must be sound, or no kernel would read them.
        is_sound = self.pick([True, True, False]) and indptr.ndim == 1 and indptr.dtype in INTEGERS
        return (
            data,
            indices,
            jnp.sort(indptr.astype(int).clip(0, self.entries)) if is_sound else indptr,
        )

    def matrix(self, dtypes=NUMBERS):
        W = jo.CSR(self.arrays_of_matrix(dtypes), shape=(self.m, self.n))
        return W.prepare(self.pick([False, True])) if self.pick([False, True]) else W

    def spikes(self, size):
        if self.pick([True, False, False]):
            return jo.PackedSpikes(self([np.uint32], *self.batch, -(-size // 32)), size)
        return self(NUMBERS, *self.batch, size)

    def ring(self):
        return self([*FLOATS, np.int32], *self.batch, self.pick([1, 2, 5]), self.n)

    def weights(self):
        group = self.pick([1, 4, 32, 128])
        scales = self(FLOATS, self.n, -(-self.m // group))
        return jo.QuantizedInt8(self([np.int8], self.n, self.m), scales, group)

    def words(self, *rows):
        return self([np.uint32], *rows, self.m // 32 + 1)

    def moments(self):
        return jo.Moments(self(INTEGERS, self.m), *(self(FLOATS, self.m, self.n) for _ in "mv"))


def engine(d):
    source, target = (
        sim.Population(name, size, sim.LIF()) for name, size in [("a", d.m), ("b", d.n)]
    )
    rule = d.pick([None, sim.STDP(potentiation=1, depression=1, high=1)])
    link = sim.Projection(
        source, target, d.matrix(FLOATS), delay_steps=d(INTEGERS, d.entries), plasticity=rule
    )
    inputs = [sim.Timed(source, d(FLOATS, 3, d.m)), sim.Poisson(target, d(FLOATS, d.n), 1.0)]
    network = sim.Network([source, target], [link], inputs, max_delay=0.5)
    return network.run(network.init(jax.random.key(0)), 9, sim.Spikes(target))


def templates(d):
    traces, spikes = d(NUMBERS, *d.batch, d.m, d.n), [d(INTEGERS, d.entries) for _ in "tu"]
    channels, align = d.pick([None, d(INTEGERS, 3, 2)]), d.pick([False, True, d(INTEGERS, 3)])
    return jo.spike_templates(
        traces, *spikes, 3, d.pick([0, 2]), d.pick([0, 1, 3]), channels, align=align
    )


def recurrence(d):
    # Arrays that do not fit would be an error in the step itself, which is JAX's to word.
    W, xs = d.fitting(NUMBERS, d.m, d.m), d.fitting(NUMBERS, d.n, *d.batch, d.m)
    step = lambda v, x: ((jnp.maximum(v @ W, x) * x).astype(v.dtype), v)
    return jo.scan(step, d.fitting(NUMBERS, *d.batch, d.m), xs)


def packed_train(d):
    coding = d.pick(CODINGS)
    planes = [2] * (coding in ("ternary", "signed_bitwise"))
    return jo.decode_spikes(d([np.uint32], d.n, *planes, *d.batch, -(-d.m // 32)), coding, d.m)


def tree(d):
    """With arbitrary words in its arrays."""
    with jax.ensure_compile_time_eval():
        K = jo.K2Tree.from_csr(jo.CSR.fromdense(np.tri(d.m, d.n)), d.pick([2, 3, 4, 5]))
    K = jax.tree.map(lambda x: d([x.dtype], *x.shape) if d.pick([0, 1]) else x, K)
    return d.spikes(d.m) @ K, d.spikes(d.n) @ K.T, K.adjacent(d(INTEGERS, 9), d(INTEGERS, 9))


CALLS = {
    "s @ W": lambda d: d.spikes(d.m) @ d.matrix(),
    "W @ s": lambda d: d.matrix() @ d(NUMBERS, d.n, *d.batch[:1]),
    "todense": lambda d: d.matrix().T.tocsr().todense(),
    "from_edges": lambda d: (
        d.spikes(d.m)
        @ jo.CSR.from_edges(
            d(INTEGERS, d.entries), d(INTEGERS, d.entries), d(FLOATS, d.entries), shape=(d.m, d.n)
        )
    ),
    "accumulate": lambda d: jo.accumulate(d(NUMBERS, *d.batch, d.n), d.spikes(d.m), d.matrix()),
    "event_csrmv": lambda d: jo.event_csrmv(
        *d.arrays_of_matrix(), d.spikes(d.n), shape=(d.m, d.n), float_as_event=True
    ),
    "event_csrmm": lambda d: jo.event_csrmm(
        *d.arrays_of_matrix(), d(NUMBERS, *d.batch, d.m, 3), shape=(d.m, d.n), transpose=True
    ),
    "LowRank": lambda d: (
        d.spikes(d.m) @ jo.LowRank(d.matrix(), d(FLOATS, d.m, 2), d(FLOATS, d.n, 2))
    ),
    "K2Tree": tree,
    "Procedural": lambda d: (
        d.spikes(d.m)
        @ d.pick(
            [
                jo.Procedural(d([np.uint32], 2), (d.m, d.n), d.entries, d(FLOATS, 2)),
                jo.Procedural(jax.random.key(0), (d.n, d.m), d.entries, d(FLOATS)).T,
            ]
        )
    ),
    "deliver_delayed": lambda d: jo.deliver_delayed(
        d.ring(), d(INTEGERS), d.spikes(d.m), d.matrix(), d(INTEGERS, d.entries)
    ),
    "take_arrivals": lambda d: jo.take_arrivals(d.ring(), d(INTEGERS, *d.batch)),
    "update_on_pre": lambda d: jo.update_on_pre(
        d.matrix(FLOATS), d.spikes(d.m), d(NUMBERS, d.n), d(FLOATS, 2)
    ),
    "update_on_post": lambda d: jo.update_on_post(d.matrix(FLOATS), d.spikes(d.n), d(NUMBERS, d.m)),
    "spike": lambda d: jo.spike(d(NUMBERS, d.m)),
    "dynamic_spikes": lambda d: jo.dynamic_spikes(
        d(NUMBERS, *d.batch, d.m), d(FLOATS), dtype=d.pick(NUMBERS[:8])
    ),
    "shift_counts": lambda d: jo.shift_counts(d(INTEGERS, d.m), d.pick(["offset", "half_up"])),
    "steps_needed": lambda d: jo.steps_needed(d(INTEGERS, d.m), d.pick(CODINGS)),
    "encode_spikes": lambda d: jo.encode_spikes(
        d(INTEGERS, *d.batch, d.m),
        d.pick(CODINGS),
        d.n,
        packed=d.pick([False, True]),
        overflow=d.pick(["raise", "saturate"]),
    ),
    "decode_spikes": lambda d: jo.decode_spikes(d(INTEGERS, d.n, *d.batch, d.m), d.pick(CODINGS)),
    "decode_spikes, packed": packed_train,
    "rate_code": lambda d: jo.rate_code(jax.random.key(0), d(NUMBERS, d.m), d.n),
    "latency_code": lambda d: jo.latency_code(d(NUMBERS, d.m), d.n),
    "delta_code": lambda d: jo.delta_code(d(NUMBERS, d.n, *d.batch, d.m), d(FLOATS, d.m)),
    "bin_events": lambda d: jo.bin_events(
        abs(d(NUMBERS, *d.batch, d.entries)), d(INTEGERS, *d.batch, d.entries) % 3, d.n, d.m, 0.5
    ),
    "scan": recurrence,
    "quantize_int8": lambda d: jo.quantize_int8(
        jax.lax.stop_gradient(d(NUMBERS, *d.batch, d.m)), d.n
    ).dequantize(),
    "fake_quantize_int8": lambda d: jo.fake_quantize_int8(d(NUMBERS, *d.batch, d.m), d.n),
    "int8_matmul": lambda d: jo.int8_matmul(d(NUMBERS, *d.batch, d.m), d.weights()),
    "spike_linear": lambda d: jo.spike_linear(
        d(NUMBERS, *d.batch, d.m), d.weights(), d(FLOATS, d.n), d(FLOATS)
    ),
    "pack_bits": lambda d: jo.pack_bits(d(NUMBERS, *d.batch, d.m)),
    "unpack_bits": lambda d: jo.unpack_bits(d.words(*d.batch), d.m),
    "bit_matmul": lambda d: jo.bit_matmul(
        d.words(*d.batch), d.words(d.n), d.m, d.pick(["xnor", "and", "spike"])
    ),
    "binary_linear": lambda d: jo.binary_linear(d(NUMBERS, *d.batch, d.m), d(NUMBERS, d.n, d.m)),
    "segment_moments": lambda d: jo.segment_moments(
        d(NUMBERS, *d.batch, d.entries, d.m), d(INTEGERS, *d.batch, d.entries), d.n
    ),
    "merge_moments": lambda d: jo.merge_moments(d.moments(), d.moments()).std(),
    "spike_templates": templates,
    "the engine": engine,
}


def with_gradients(function, arrays):
    """Of the sum of its float results, in its float arrays."""
    floats = [i for i, x in enumerate(arrays) if x.dtype in FLOATS]

    def loss(some):
        results = function([some.get(i, x) for i, x in enumerate(arrays)])
        terms = (x.astype(np.float32).sum() for x in jax.tree.leaves(results) if x.dtype in FLOATS)
        return sum(terms, 0.0), results

    return jax.grad(loss, has_aux=True)({i: arrays[i] for i in floats})


def attempt(name, seed):
    """Whether the op took the call. It may refuse only in its own words."""
    first = Draw(seed)
    x64 = first.pick([False, True])

    def call(arrays):
        again = Draw(seed)
        again.pick([False, True])
        again.given = arrays
        return CALLS[name](again)

    with jax.enable_x64(x64):
        # The arrays are drawn as the call asks for them, so a first trace collects them.
        first.given = _Traced(first)
        try:
            jax.eval_shape(lambda: CALLS[name](first))
        except (TypeError, ValueError) as error:
            if Path(extract_tb(error.__traceback__)[-1].filename).is_relative_to(PACKAGE):
                return False
            raise
        run = jax.jit(call if name == "the engine" else lambda xs: with_gradients(call, xs))
        others = ([first.values(x.dtype, x.shape) for x in first.arrays] for _ in range(5))
        for arrays in first.arrays, *others:
            try:
                jax.block_until_ready(run(arrays))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "INVALID_ARGUMENT: jax_ops " not in str(error):
                    raise
    return True


class _Traced:
    """Stands for a draw's arrays, as tracers."""

    def __init__(self, draw):
        self.draw = draw

    def __getitem__(self, i):
        return jax.lax.optimization_barrier(jnp.asarray(self.draw.arrays[i]))


def main(examples, names):
    np.seterr(all="ignore")
    jax.config.update("jax_traceback_filtering", "off")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    taken = Counter()
    for name in names:

        @settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate],
        )
        @given(st.just(name), st.integers(0, 2**32))
        def search(name, seed):
            print(name, seed, flush=True)
            taken[name] += attempt(name, [seed, *name.encode()])

        search()
        jax.clear_caches()
    assert all(taken[name] for name in names), f"some were never run: {taken}"
    assert (np.ones(1) @ jo.CSR.fromdense([[2.0]])).tolist() == [2]
    print(f"ran {taken.total()} of {examples * len(names)} calls")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or list(CALLS))
