"""Arbitrary input, many threads, and many calls."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import jax
import numpy as np
import pytest

from tests.cases import CASES
from tests.hardening import fuzz
from tests.support import assert_close


@pytest.mark.parametrize("part", range(3))
def test_arbitrary_calls_run_or_are_refused(python, part):
    # With these, glibc spoils freed memory, and aborts on a damaged heap.
    names, checks = list(fuzz.CALLS)[part::3], {"MALLOC_PERTURB_": "165", "MALLOC_CHECK_": "3"}
    result = python("-m", "tests.hardening.fuzz", 10, *names, **checks)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr[-4000:]
    ran, tried = map(int, re.search(r"ran (\d+) of (\d+)", result.stdout).groups())
    assert ran > tried / 2


def test_eight_threads_compile_and_call_every_op_at_once(rng):
    # The prepared cases patch a class as they are traced, so only one thread may do that.
    jobs = [(case, [case.draw(rng) for _ in range(8)]) for case in CASES]
    ops = [jax.jit(case.op).trace(*each[0]) for case, each in jobs]
    expected = [[jax.jit(case.dense)(*args) for args in each] for case, each in jobs]
    compiled, together = [None] * len(ops), Barrier(8, timeout=300)

    def work(thread):
        try:
            compiled[thread::8] = [op.lower().compile() for op in ops[thread::8]]
        finally:
            together.wait()
        return [
            [op(*each[thread]) for _ in range(20)]
            for op, (_, each) in zip(compiled, jobs, strict=True)
        ]

    with ThreadPoolExecutor(8) as pool:
        for thread, found in enumerate(pool.map(work, range(8))):
            for results, wanted in zip(found, expected, strict=True):
                assert_close(np.stack(results), np.stack([wanted[thread]] * 20), 1e-4)


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_memory_is_flat_over_100_000_calls(python):
    result = python("-m", "tests.hardening.repeat")
    assert result.returncode == 0, result.stderr
    growth, growth_with_a_leak = map(int, result.stdout.split())
    assert growth < 4_000_000 < growth_with_a_leak
