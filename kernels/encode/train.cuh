// How counts and spike trains correspond.
#pragma once

#include "pack.cuh"

using namespace layout::trains;
constexpr u32 kEachByte = 0x01010101;

struct Train {
  i64 rows;
  i64 width;
  i64 words;  // of a packed row; 0 for a plain train, which is one row
  u32 steps;
  bool is_unary;
  bool is_signed;  // spikes carry the count's sign; packed, each step has two planes
  bool is_twos_complement;

  __device__ i64 step_words() const { return rows * words * (is_signed ? 2 : 1); }
};

// `Stored` is i8 for a plain train, and u32 for a packed one.
template <class Count, class Stored>
struct Encode {
  Train train;
  const Count* counts;
  Stored* spikes;
  i32 low;
  i32 high;
  u32* refused;  // set if a count is out of range; null if such counts saturate

  template <int N, class Value>
  __device__ void clip(const Pack<Count, N>& given, Value (&values)[N]) const {
    u32 changed = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      values[k] = min(max(i32(given.get(k)), low), high);
      changed |= values[k] ^ i32(given.get(k));
    }
    if (changed && refused) *refused = 1;
  }
};

template <class Stored>
struct Decode {
  Train train;
  const Stored* spikes;
  i32* counts;
  u32* refused;  // set if a spike is none of the coding's; null if that is known
};

// The `Size` counts that a thread looks after. They do not cross a row, but may lie past its end.
template <int Size>
struct Unit {
  i64 index;
  i64 first;  // among the counts
  i32 left;   // in the row, up to Size
  bool exists;

  __device__ explicit Unit(const Train& train) {
    index = i64(blockIdx.x) * kThreads + threadIdx.x;
    const i64 per_row = (train.width + Size - 1) / Size;
    exists = index < train.rows * per_row;
    i64 in_row = index;
    first = split_off_row(in_row, per_row) * train.width;
    first += in_row * Size;
    left = min(train.width - in_row * Size, i64(Size));
  }
};

__device__ inline i32 saturated(i64 count) {
  return min(max(count, -(1ll << 31)), (1ll << 31) - 1);
}
