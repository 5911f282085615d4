#!/usr/bin/env bash
# The whole suite on a GPU: as it is, with every call captured in a CUDA graph, and under
# compute-sanitizer. Arguments choose among those: plain, graphs, memcheck, racecheck.
set -euo pipefail
workers=${WORKERS:-4}

# XLA's other allocators cut buffers from large blocks, where an overrun goes unseen.
# Our kernels are the ones with C++ names.
sanitizer=(
  env XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async compute-sanitizer --kernel-name 'regex=^_Z'
  --target-processes application-only --report-api-errors no --track-stream-ordered-races no
  --error-exitcode 1 --print-limit 5 --max-connections 64
)

check_that_memcheck_sees_an_overrun() {
  local report
  report=$("${sanitizer[@]}" python -c 'from tests.test_bridge import fault; fault(1, 64)' 2>&1) || true
  grep -q 'Invalid __global__ write' <<<"$report" || { echo "memcheck missed it: $report"; exit 1; }
}

# One sanitizer for each part of the suite: a single one hangs on many xdist workers. Each takes
# gigabytes, so the largest tests run after them.
memcheck() {
  check_that_memcheck_sees_an_overrun
  seq 0 $((workers - 1)) | xargs -P "$workers" -I PART \
    "${sanitizer[@]}" python -m pytest tests -q --shard PART "$workers" -m 'not xdist_group'
  "${sanitizer[@]}" python -m pytest tests -q --shard 0 1 -m xdist_group
}

# One at a time, since many racechecks on a GPU stall each other. It is too slow for 2^31 elements,
# and dies after thousands of launches, so tests that repeat a kernel have their first 60 checked.
racecheck() {
  local check=("${sanitizer[@]}" --tool racecheck) part
  for part in $(find tests -name 'test_*.py'); do
    "${check[@]}" python -m pytest "$part" -q --shard 0 1 -k 'not 2_to_the_31' -m 'not many_launches'
  done
  for part in $(python -m pytest --collect-only -q -m many_launches | grep ::); do
    "${check[@]}" --launch-count 60 python -m pytest -q "$part"
  done
}

python -c 'import jax, sys; sys.exit(None if jax.default_backend() == "gpu" else "JAX sees no GPU")'
suite=(python -m pytest -q -n "$workers" --dist loadgroup)
[ $# -gt 0 ] || set -- plain graphs memcheck racecheck

for mode; do
  echo "== $mode"
  case $mode in
    plain) "${suite[@]}" ;;
    graphs) XLA_FLAGS=--xla_gpu_graph_min_graph_size=1 "${suite[@]}" ;;
    memcheck | racecheck) $mode ;;
    *) echo "unknown mode: $mode" && exit 2 ;;
  esac
done
