// A tile of the one-bit product on tensor cores, which count the bits that two rows have in common.
#pragma once

#include "bits/matmul.cuh"
#include "overlap.cuh"
#include "tensor/shared.cuh"

using namespace layout::bit_tiles;

// Tiles go down a band of rows before they go across, so that the cache serves what neighbours
// share.
template <int Columns>
struct Tile {
  static constexpr u32 kBand = 16;
  u32 batch, row, column;

  __device__ Tile(const BitMatmul& p, u32 index) {
    const u32 down = pieces(p.a.rows, kTileRows), across = pieces(p.b.rows, Columns);
    batch = index / (down * across), index %= down * across;
    const u32 top = index / (kBand * across) * kBand, height = min(down - top, kBand);
    index -= top * across;
    row = (top + index % height) * kTileRows, column = index / height * Columns;
  }

  __device__ static u32 count(const BitMatmul& p) {
    return p.batches * pieces(p.a.rows, kTileRows) * pieces(p.b.rows, Columns);
  }
};

// A lane's place in 16 rows of the result, laid out as by `warp_multiply`. With c bits in common,
// 0/1 by +-1 is 2c - ones(a), and +-1 by +-1 is 4c - 2 ones(a) - 2 ones(b) + k.
template <int Fragments>
struct Place {
  u32 batch, row, column;
  u32 row_ones[2], column_ones[Fragments][2];

  __device__ Place(const BitMatmul& p, u32 batch, u32 first_row, u32 first_column)
      : batch(batch),
        row(first_row + threadIdx.x % kWarp / 4),
        column(first_column + threadIdx.x % 4 * 2) {
    const i32* of_rows = p.a.ones + (batch * p.a.rows + row);
    const i32* of_columns = p.b.ones + (batch * p.b.rows + column);
    const i32 rows = p.a.ones ? p.a.rows - row : 0, columns = p.b.ones ? p.b.rows - column : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      row_ones[half] = read_written_if(8 * half < rows, of_rows + 8 * half);
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) {
      const int offset = i / 2 * 8 + i % 2;
      column_ones[i / 2][i % 2] = read_written_if(offset < columns, of_columns + offset);
    }
  }

  __device__ void store(const BitMatmul& p, const i32 (&common)[Fragments][4]) const {
    const u32 gain = 1 << u32(p.mode);
    const bool has_quads = p.b.rows % 4 == 0 && u64(p.result) % 16 == 0;
    const bool has_pairs = p.b.rows % 2 == 0 && u64(p.result) % 8 == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i32 columns = row + 8 * half < p.a.rows ? p.b.rows - column : 0;
      const u32 base = (p.mode == Mode::kXnor ? p.k : 0) - gain / 2 * row_ones[half];
      const auto value = [&](int i, int j) -> i32 {
        return gain * common[i][2 * half + j] + base - 2 * column_ones[i][j];
      };
      i32* const result = p.result_row(batch, row + 8 * half) + column;
      if (has_quads) {
        // Neighbours trade a pair, so that each has four columns of one of two fragments.
        const bool is_odd = threadIdx.x % 2;
#pragma unroll
        for (int i = 0; i < Fragments; i += 2) {
          const int2 first{value(i, 0), value(i, 1)}, second{value(i + 1, 0), value(i + 1, 1)};
          const i32 x = __shfl_xor_sync(kAllLanes, is_odd ? first.x : second.x, 1);
          const i32 y = __shfl_xor_sync(kAllLanes, is_odd ? first.y : second.y, 1);
          const int4 quad = is_odd ? int4{x, y, second.x, second.y} : int4{first.x, first.y, x, y};
          const i32 offset = 8 * i + 6 * is_odd;
          if (offset < columns) *reinterpret_cast<int4*>(result + offset) = quad;
        }
      } else if (has_pairs) {
#pragma unroll
        for (int i = 0; i < Fragments; ++i) {
          if (8 * i < columns)
            *reinterpret_cast<int2*>(result + 8 * i) = {value(i, 0), value(i, 1)};
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * Fragments; ++i) {
          if (i / 2 * 8 + i % 2 < columns) result[i / 2 * 8 + i % 2] = value(i / 2, i % 2);
        }
      }
    }
  }
};
