// Cuts a matrix into tasks for the batched kernels: rows, and chunks of long rows as in events.cuh.
#pragma once

#include "sparse/csr.cuh"

using namespace layout::tasks;

constexpr int kTeams = kThreads / kTeam;

// Consecutive entries of one row, for a team of lanes.
struct Task {
  i64 start;
  u32 row, length;
};

struct Tasks {
  Csr csr;
  i64 chunk;   // a power of two
  i64 chunks;  // that may belong to a long row: all but the first

  __device__ Task of_row(i64 row) const {
    if (row >= csr.rows) return {};
    const i64 start = csr.offset(row), end = min(csr.offset(row + 1), handover(start, chunk));
    return {start, u32(row), u32(max(end - start, 0ll))};
  }

  __device__ Task of_chunk(i64 index) const {
    const i64 start = (index + 1) * chunk;
    const i64 row = index < chunks ? row_holding(csr, start - chunk, start) : -1;
    if (row < 0 || row >= csr.rows) return {};
    return {start, u32(row), u32(min(csr.offset(row + 1) - start, chunk))};
  }
};
