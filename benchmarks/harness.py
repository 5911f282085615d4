"""Times the contenders of a case in repeats, and checks what each computes."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

OURS = "jax-ops"


@dataclass(frozen=True)
class Contender:
    library: str
    route: str
    # Builds the inputs, and returns a function that takes all the steps.
    prepare: Callable[[], Callable[[], Any]]


@dataclass(frozen=True)
class Trial:
    steps: int
    contenders: list[Contender]
    # Raises `WrongResult` unless it is given what a contender should return.
    check: Callable[[Any], None]
    # What a step must read and write, where that bounds it.
    bytes_moved: int | None = None


@dataclass(frozen=True)
class Case:
    name: str
    platforms: tuple[str, ...]
    # Takes how many steps of a scan to unroll.
    build: Callable[[int], Trial]
    # For one point of a sweep: what is swept, and over how many rows.
    point: tuple[str, int] | None = None


@dataclass(frozen=True)
class Timing:
    """Microseconds a step."""

    case: str
    library: str
    route: str
    median_us: float
    fastest_us: float
    slowest_us: float
    gigabytes_per_second: float | None = None
    sweep: str | None = None
    rows: int | None = None


@dataclass(frozen=True)
class SelfTimed:
    """What a separate program returns, so that its start and its files do not count."""

    result: Any
    seconds: float


class WrongResult(Exception):
    pass


def check_close(got: Any, expected: np.ndarray, tolerance: float) -> None:
    """Compares by the norm of the difference, relative to the norm of what is expected."""
    if np.shape(got) != expected.shape:
        raise WrongResult(f"the shape is {np.shape(got)}, not {expected.shape}")
    error = np.linalg.norm(np.asarray(got, np.float64) - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise WrongResult(f"the relative error is {error:.2g}, above {tolerance}")


def in_calls(function: Callable[..., Any], inputs: list[tuple], repeats: int) -> Callable[[], Any]:
    """Applies a function to every input, `repeats` times, and gives the result for the last."""
    apply = jax.jit(lambda inputs: [function(*arguments) for arguments in inputs])

    def run() -> Any:
        for _ in range(repeats):
            results = apply(inputs)
        return results[-1]

    return run


def in_loop(function: Callable[..., Any], inputs: list[tuple], repeats: int) -> Callable[[], Any]:
    """The same in one call, since on a GPU a call from Python takes longer than a small kernel."""
    if jax.default_backend() == "cpu":
        return in_calls(function, inputs, repeats)

    @jax.jit
    def run(inputs: list[tuple]) -> Any:
        # The barriers keep the work in the loop, and have all of each result computed.
        def repeat(_: int, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            total, tied = lax.optimization_barrier((carry[0], inputs))
            results = lax.optimization_barrier([function(*arguments) for arguments in tied])
            firsts = [x.ravel()[0].astype(np.float32) for x in jax.tree.leaves(results)]
            return sum(firsts, total), results[-1]

        last = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *inputs[-1]))
        return lax.fori_loop(0, repeats, repeat, (jnp.float32(0), last))

    return lambda: run(inputs)[1]


def measure(
    case: Case, libraries: Iterable[str] | None, rounds: int, unroll: int, seconds: float
) -> list[Timing]:
    """A contender gets no more rounds once it has been timed for `seconds`.

    A failure of ours raises. A peer that fails is reported and left out.
    """
    trial = case.build(unroll)
    runs = {}
    for contender in trial.contenders:
        if libraries is not None and contender.library not in libraries:
            continue
        try:
            run = contender.prepare()
            trial.check(_timed(run).result)
        except Exception as error:
            if contender.library == OURS:
                raise
            print(f"  left out {contender.library}, {contender.route}: {error!r:.300}")
        else:
            runs[contender] = run

    # Taking turns spreads any drift of the machine evenly.
    times: dict[Contender, list[float]] = {contender: [] for contender in runs}
    results = {}
    for _ in range(rounds):
        for contender, run in runs.items():
            if sum(times[contender]) * trial.steps < seconds * 1e6:
                timed = _timed(run)
                results[contender] = timed.result
                times[contender].append(timed.seconds / trial.steps * 1e6)
    for result in results.values():
        trial.check(result)
    return [_summary(case, trial, contender, times[contender]) for contender in runs]


def _timed(run: Callable[[], Any]) -> SelfTimed:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    seconds = time.perf_counter() - start
    return result if isinstance(result, SelfTimed) else SelfTimed(result, seconds)


def _summary(case: Case, trial: Trial, contender: Contender, times: list[float]) -> Timing:
    median, fastest, slowest = (round(f(times), 2) for f in (statistics.median, min, max))
    bandwidth = trial.bytes_moved and round(trial.bytes_moved / median / 1e3, 1)
    names, point = (case.name, contender.library, contender.route), case.point or (None, None)
    return Timing(*names, median, fastest, slowest, bandwidth, *point)
