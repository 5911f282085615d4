// What the kernels of the INT8 layer share: result = threshold * (counts @ weights.T) + bias.
//
// Tensor cores take a count as two signed bytes, low + 256 * high. Few counts have a high byte, so
// `split` flags the blocks that do, and only those are multiplied twice. It also flags the rows
// with a count too large for two bytes, which `redo_large_rows` computes again.
#pragma once

#include "lanes.cuh"
#include "overlap.cuh"
#include "pack.cuh"

using namespace layout::int8;

// A flag describes a section of a row: one bit for each block with a high byte, and then this.
constexpr u32 kTooLarge = 1 << kSection / kBlock;

enum class Format : u32 { kReal, kF16, kBf16 };

template <class Real>
struct Linear {
  const void* input;   // [rows, width]
  const Real* k;       // null if the input is not to be rounded
  const i8* values;    // [outputs, width]
  const Real* scales;  // [outputs, groups]
  const Real* bias;    // [outputs], or null
  void* result;        // [rows, outputs]
  Real* thresholds;    // [rows], or null as k is
  i8* low;             // [rows, width]
  i8* high;            // [rows, width]
  u8* flags;           // [sections, flagged_rows], or null if there are no high bytes
  u32 rows;
  u32 flagged_rows;  // a multiple of four
  u32 outputs;
  u32 width;
  u32 group;
  u32 groups;
  u32 limit;  // on the size of a count
  u32 team;   // of threads that measure a row
  Format format;
  bool may_redo;  // whether `redo_large_rows` follows

  __device__ Real threshold(u32 row) const {
    return read_written_if(thresholds && row < rows, thresholds + row, Real(1));
  }

  __device__ Real bias_of(u32 output) const {
    return read_if(bias && output < outputs, bias + output);
  }

  __device__ Real scale(u32 output, u32 position) const {
    return read_if(output < outputs && position < width,
                   scales + i64(output) * groups + position / group);
  }

  // A lane's share of the flags of up to 128 rows, for `blocks_with_high_bytes`.
  __device__ u32 read_flags(u32 first_row, u32 count, u32 section) const {
    const u32 row = first_row + threadIdx.x % kWarp * 4;
    return read_written_if(
        flags && row < min(rows, first_row + count) && section * kSection < width,
        reinterpret_cast<const u32*>(flags + i64(section) * flagged_rows + row));
  }
};

// Until then a kernel may read weights, which were whole before `split` began.
__device__ inline void wait_for_counts(const Linear<f32>& p) {
  wait_for_earlier_kernel();
  if (p.may_redo) let_next_kernel_start();
}

// One bit for each block of the section.
__device__ inline u32 blocks_with_high_bytes(u32 flags) {
  flags |= flags >> 16;
  return or_of_lanes(flags | flags >> 8);
}

template <int Fragments>
__device__ inline void shift_by_a_byte(i32 (&sums)[Fragments][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Fragments; ++i) sums[i / 4][i % 4] *= 256;
}

// The scales are those of a fragment's upper and lower row.
template <int Fragments, class Sum>
__device__ inline void add_scaled(f32 (&totals)[Fragments][4], const Sum (&sums)[Fragments][4],
                                  f32 upper, f32 lower) {
#pragma unroll
  for (int i = 0; i < 4 * Fragments; ++i) {
    totals[i / 4][i % 4] += f32(sums[i / 4][i % 4]) * (i % 4 < 2 ? upper : lower);
  }
}

// The compiler splits a plain store, to share its halves with those at the edge of the result.
__device__ inline void store_pair(void* address, const u32 (&words)[2]) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1]));
}

__device__ inline void store_pair(void* address, const u32 (&words)[1]) {
  *static_cast<u32*>(address) = words[0];
}

// A lane has two rows of each fragment. This is how far its i-th is below its first.
__device__ constexpr int row_of(int i) { return i / 2 * 8 + i % 2; }

template <class Result, int Fragments>
__device__ inline void store_as(const Linear<f32>& p, const f32 (&totals)[Fragments][4], u32 output,
                                u32 row) {
  const bool is_whole =
      output + 16 <= p.outputs && p.outputs % 2 == 0 && row + 8 * Fragments <= p.rows;
  // Lanes trade halves, so that each has two neighbouring outputs and a store fills whole sectors.
  const u32 lane = threadIdx.x % kWarp;
  const bool is_odd = lane & 4;
  output += lane / 4 + (is_odd ? 7 : 0), row += lane % 4 * 2;
  const f32 bias[] = {p.bias_of(output), p.bias_of(output + 1)};
  const i32 rows_left = p.rows - row, thresholds_left = p.thresholds ? rows_left : 0;
  const f32* const own_thresholds = p.thresholds + row;

  f32 thresholds[2 * Fragments];
#pragma unroll
  for (int i = 0; i < 2 * Fragments; ++i) {
    thresholds[i] = read_written_if(row_of(i) < thresholds_left, own_thresholds + row_of(i), 1.f);
  }
  Pack<Result, 2> pairs[2 * Fragments] = {};
#pragma unroll
  for (int i = 0; i < 2 * Fragments; ++i) {
    const f32 upper = totals[i / 2][i % 2], lower = totals[i / 2][i % 2 + 2];
    const f32 traded = __shfl_xor_sync(kAllLanes, is_odd ? upper : lower, 4);
    pairs[i].set(0, nearest<Result>((is_odd ? traded : upper) * thresholds[i] + bias[0]));
    pairs[i].set(1, nearest<Result>((is_odd ? lower : traded) * thresholds[i] + bias[1]));
  }

  Result* const first = static_cast<Result*>(p.result) + i64(row) * p.outputs + output;
  if (is_whole) {
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) {
      store_pair(first + u64(p.outputs) * row_of(i), pairs[i].words);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 2 * Fragments; ++i) {
    Result* const address = first + u64(p.outputs) * row_of(i);
    if (row_of(i) < rows_left && output < p.outputs) address[0] = pairs[i].get(0);
    if (row_of(i) < rows_left && output + 1 < p.outputs) address[1] = pairs[i].get(1);
  }
}

// Finishes and stores a warp's 16 outputs for eight rows of each fragment.
template <int Fragments>
__device__ inline void store(const Linear<f32>& p, const f32 (&totals)[Fragments][4], u32 output,
                             u32 row) {
  if (p.format == Format::kBf16) return store_as<bf16>(p, totals, output, row);
  if (p.format == Format::kF16) return store_as<f16>(p, totals, output, row);
  store_as<f32>(p, totals, output, row);
}

// The corner of a tile of the result. Tiles go down bands of rows, which then stay in the cache
// while the weights pass through once.
template <int Outputs, int Rows>
struct Tile {
  u32 output, row;

  __device__ static u32 count(const Linear<f32>& p) {
    return pieces(p.outputs, Outputs) * pieces(p.rows, Rows);
  }

  __device__ Tile(const Linear<f32>& p, u32 index) {
    constexpr u32 kBand = 2048 / Rows;
    const u32 per_band = kBand * pieces(p.outputs, Outputs), top = index / per_band * kBand;
    const u32 height = min(kBand, pieces(p.rows, Rows) - top), in_band = index % per_band;
    output = in_band / height * Outputs, row = (top + in_band % height) * Rows;
  }
};
