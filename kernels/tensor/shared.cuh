// Tiles in shared memory. A row is 128 bytes, in eight chunks whose order depends on the row, so
// that a column of chunks covers every bank. This is the copy engine's 128-byte swizzle.
#pragma once

#include "types.cuh"

// Eight bits to AND and count, where an i8 is one value to multiply. Tiles of both look alike.
enum class Bits : u8 {};

using namespace layout::tensor;

// Launches must ask for `kTileAlignment` bytes more than they use.
__device__ inline u32 start_of_tiles() {
  extern __shared__ u8 dynamic_shared[];
  return (u32(__cvta_generic_to_shared(dynamic_shared)) + kTileAlignment - 1) &
         ~(kTileAlignment - 1u);
}

// A `Skew` above 1 suits reads that take that many chunks from each of fewer rows.
template <int Skew = 1>
__device__ inline u32 chunk_offset(u32 row, u32 chunk) {
  return row * kRowBytes + (chunk ^ row * Skew % 8) * 16;
}
