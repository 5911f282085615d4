// How counts and spike trains correspond. The structs mirror src/ops/encode/train.rs.
#pragma once

#include "pack.cuh"

constexpr int kThreads = 256;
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
};

template <class Stored>
struct Decode {
  Train train;
  const Stored* spikes;
  i32* counts;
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
