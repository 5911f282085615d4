"""Profiles the jax-ops kernels of one benchmark case with Nsight Compute."""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax

from benchmarks.__main__ import CASES
from benchmarks.harness import OURS, Case

SECTIONS = ["SpeedOfLight", "Occupancy", "WarpStateStats", "MemoryWorkloadAnalysis"]


def start_profiler() -> None:
    """It applies to the current context, and XLA uses the first device's primary one."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if (
        status := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuProfilerStart()
    ):
        sys.exit(f"the profiler did not start: CUDA error {status}")


def run_once(case: Case) -> None:
    trial = case.build(1)
    ours = [contender for contender in trial.contenders if contender.library == OURS]
    run = next(
        (contender for contender in ours if contender.route == "prepared"), ours[0]
    ).prepare()
    trial.check(run())
    start_profiler()
    jax.block_until_ready(run())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nsight", description=__doc__)
    parser.add_argument("match", help="part of the name of exactly one GPU case")
    parser.add_argument("--launches", type=int, default=4, help="how many kernels to profile")
    parser.add_argument("--report", type=Path, help="save every section here, for ncu-ui")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    on_gpu = [case for case in CASES if "gpu" in case.platforms]
    cases = [case for case in on_gpu if args.match in case.name]
    if len(cases) != 1:
        parser.error("choose one of:\n  " + "\n  ".join(case.name for case in cases or on_gpu))
    if args.inside:
        return run_once(cases[0])
    if not shutil.which("ncu"):
        parser.error("ncu is not on the PATH; it comes with the CUDA toolkit")

    # Our kernels are the ones with C++ names, and graphs would hide them.
    command = ["ncu", "--kernel-name-base=mangled", "--kernel-name=regex:^_Z"]
    command += ["--profile-from-start=off", f"--launch-count={args.launches}"]
    if args.report:
        command += ["--set=full", "--force-overwrite", f"--export={args.report}"]
    else:
        command += [f"--section={section}" for section in SECTIONS]
    command += [sys.executable, "-m", "benchmarks.nsight", args.match, "--inside"]
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_enable_command_buffer="
    sys.exit(subprocess.run(command, env=os.environ | {"XLA_FLAGS": flags}).returncode)


if __name__ == "__main__":
    main()
