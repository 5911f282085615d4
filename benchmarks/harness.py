"""Times the contenders of a case in turns, and checks what each computes."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

OURS = "jax-ops"

# A contender gets no more turns once it has been timed for this long.
MOST_SECONDS = 5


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


class WrongResult(Exception):
    pass


def check_close(got: Any, expected: np.ndarray, tolerance: float) -> None:
    """Compares by the norm of the difference, relative to the norm of what is expected."""
    if np.shape(got) != expected.shape:
        raise WrongResult(f"the shape is {np.shape(got)}, not {expected.shape}")
    error = np.linalg.norm(np.asarray(got, np.float64) - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise WrongResult(f"the relative error is {error:.2g}, above {tolerance}")


def on_each(function: Callable[..., Any], inputs: list[tuple], calls: int) -> Callable[[], Any]:
    """Takes `calls * len(inputs)` steps, and gives the result for the last input."""

    @jax.jit
    def apply(inputs: list[tuple]) -> tuple[Any, Any]:
        results = [function(*arguments) for arguments in inputs]
        if jax.default_backend() == "cpu" or len(inputs) <= 4:
            return results[-1], results[:-1]
        # Returning an array takes longer than a small kernel. The barrier has all of it computed.
        results = jax.lax.optimization_barrier(results)
        return results[-1], sum(x.ravel()[0].astype(np.float32) for x in jax.tree.leaves(results))

    def run() -> Any:
        for _ in range(calls):
            last, _ = apply(inputs)
        return last

    return run


def measure(case: Case, libraries: Iterable[str] | None, rounds: int, unroll: int) -> list[Timing]:
    """A failure of ours raises. A peer that fails is reported and left out."""
    trial = case.build(unroll)
    runs = {}
    for contender in trial.contenders:
        if libraries is not None and contender.library not in libraries:
            continue
        try:
            run = contender.prepare()
            trial.check(run())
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
            if sum(times[contender]) * trial.steps < MOST_SECONDS * 1e6:
                start = time.perf_counter()
                results[contender] = jax.block_until_ready(run())
                times[contender].append((time.perf_counter() - start) / trial.steps * 1e6)
    for result in results.values():
        trial.check(result)
    return [_summary(case, trial, contender, times[contender]) for contender in runs]


def _summary(case: Case, trial: Trial, contender: Contender, times: list[float]) -> Timing:
    median, fastest, slowest = (round(f(times), 2) for f in (statistics.median, min, max))
    bandwidth = trial.bytes_moved and round(trial.bytes_moved / median / 1e3, 1)
    names, point = (case.name, contender.library, contender.route), case.point or (None, None)
    return Timing(*names, median, fastest, slowest, bandwidth, *point)
