// Follows the rows, for a kernel that goes through a span of entries.
#pragma once

#include "sparse/csr.cuh"

// A row and where it ends. Rows -1 and `rows` stand for entries that indptr leaves out.
struct RowCursor {
  i32 row;
  i64 end;

  __device__ static RowCursor at(const Csr& csr, i64 row) {
    return {i32(row), row < csr.rows ? csr.offset(row + 1) : 1ll << 62};
  }

  __device__ RowCursor next(const Csr& csr) const { return at(csr, min(row + 1ll, i64(csr.rows))); }

  // The row of `entry`, which a whole warp finds by looking at 32 places a step.
  __device__ static RowCursor find(const Csr& csr, i64 entry) {
    u32 started = 0;  // how many values of indptr are known to be at most `entry`
    for (u32 unknown = csr.rows + 1; unknown > 0;) {
      const u32 step = (unknown + kWarp - 1) / kWarp, place = (threadIdx.x % kWarp + 1) * step - 1;
      const bool has_started = place < unknown && csr.offset(started + place) <= entry;
      const u32 passed = __popc(__ballot_sync(kAllLanes, has_started)) * step;
      started += passed;
      unknown = min(step - 1, unknown - passed);
    }
    return at(csr, i64(started) - 1);
  }

  // Moves forward to the row of `entry`, in time logarithmic in the rows passed.
  __device__ void advance(const Csr& csr, i64 entry) {
    if (entry < end) return;
    i64 passed = row;
    for (i64 step = 1;; step *= 2) {
      *this = at(csr, min(passed + step, i64(csr.rows)));
      if (entry < end) break;
      passed = row;
    }
    while (row - passed > 1) {
      const RowCursor middle = at(csr, (passed + row) / 2);
      if (entry < middle.end) {
        *this = middle;
      } else {
        passed = middle.row;
      }
    }
  }
};
