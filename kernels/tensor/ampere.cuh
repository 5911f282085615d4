// Tensor cores and asynchronous copies, from sm_80.
#pragma once

#include "copies.cuh"
#include "tensor/shared.cuh"

// Adds a 16 x 32 by 32 x 8 product of bytes. With g = lane / 4 and q = lane % 4, a lane holds:
//   a: four bytes each of rows g, g + 8, g and g + 8
//   b: the matching bytes of column g
//   sums: columns 2q and 2q + 1 of row g, then of row g + 8
template <class Element = i8>
__device__ inline void warp_multiply(i32 (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0,
                                     u32 b1) {
#define MULTIPLY(kind)                                                                            \
  asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (kSame<Element, Bits>) {
    MULTIPLY("m16n8k256.row.col.s32.b1.b1.s32.and.popc");
  } else {
    MULTIPLY("m16n8k32.row.col.s32.s8.s8.s32");
  }
#undef MULTIPLY
}

// The same for 16-bit floats, 16 x 16 by 16 x 8, with two values in place of four bytes.
template <class Half>
__device__ inline void warp_multiply(f32 (&sums)[4], uint4 a, uint2 b) {
#define MULTIPLY(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kSame<Half, f16>) {
    MULTIPLY("f16");
  } else {
    MULTIPLY("bf16");
  }
#undef MULTIPLY
}

// Each lane names a chunk. Word i of a lane comes from the chunk of lane 8i + lane / 4.
__device__ inline uint4 read_fragments(u32 chunk) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(chunk)
               : "memory");
  return words;
}

// Adds the product of 32 rows of one tile by 64 of another, over one span of their bytes.
template <class Element, int Span>
__device__ inline void multiply_rows(i32 (&sums)[2][8][4], u32 rows_a, u32 rows_b, int span) {
  const u32 lane = threadIdx.x % kWarp;
#pragma unroll
  for (int chunk = span * Span / 16; chunk < (span + 1) * Span / 16; chunk += 2) {
    const u32 of_a = rows_a + chunk_offset(lane % 16, chunk + lane / 16);
    const u32 of_b = rows_b + chunk_offset(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
    const uint4 halves[] = {read_fragments(of_a), read_fragments(of_a + 16 * kRowBytes)};
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const uint4 b = read_fragments(of_b + 8 * i * kRowBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 a = halves[half];
        warp_multiply<Element>(sums[half][i], a.x, a.y, a.z, a.w, b.x, b.y);
        warp_multiply<Element>(sums[half][i + 1], a.x, a.y, a.z, a.w, b.z, b.w);
      }
    }
  }
}

// Starts copying 16 bytes, or zeros if they do not exist.
__device__ inline void start_copy(u32 chunk, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(chunk), "l"(source),
               "r"(exists ? 16 : 0)
               : "memory");
}

// The block starts copying a tile from a matrix of bytes, with zeros beyond its edges.
template <int Rows, int Threads, int Skew = 1>
__device__ inline void copy_tile(u32 tile, const i8* matrix, u32 first_row, u32 rows, u32 start,
                                 u32 width) {
  const u32 chunk = threadIdx.x % 8, position = start + 16 * chunk;
#pragma unroll
  for (int i = 0; i < Rows; i += Threads / 8) {
    const u32 row = i + threadIdx.x / 8;
    const bool exists = first_row + row < rows && position < width;
    const i8* source = matrix + (exists ? i64(first_row + row) * width + position : 0);
    start_copy(tile + chunk_offset<Skew>(row, chunk), source, exists);
  }
}
