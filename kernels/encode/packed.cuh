// For packed trains, a thread takes one word of each step. Eight steps of its 32 counts are either
// eight words or 32 bytes, and a transposition of bits turns one into the other.
#pragma once

#include "encode/train.cuh"

constexpr int kUnit = 32;

// As bytes, that of count k is byte k / 8 of word k % 8. As steps, word 0 is the last.
struct Eight {
  u32 words[8];

  __device__ u32 byte(int k) const { return __byte_perm(words[k % 8], 0, 0x4440 + k / 8); }

  // From the low byte of each.
  __device__ static Eight of_bytes(const u32 (&values)[kUnit]) {
    Eight eight;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      eight.words[i] = __byte_perm(__byte_perm(values[i], values[i + 8], 0x40),
                                   __byte_perm(values[i + 16], values[i + 24], 0x40), 0x5410);
    }
    return eight;
  }

  // In each of the four bytes, bit j of word i and bit i of word j change places.
  __device__ void transpose() {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      const u32 lower = kEachByte * (distance == 1 ? 0x55 : distance == 2 ? 0x33 : 0x0f);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i & distance) continue;
        const u32 a = words[i], b = words[i + distance];
        words[i] = select(lower, a, b << distance);
        words[i + distance] = select(lower, a >> distance, b);
      }
    }
  }

  // One instruction, which the compiler misses when the mask is a constant.
  __device__ static u32 select(u32 mask, u32 where_set, u32 elsewhere) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(where_set), "r"(elsewhere), "r"(mask));
    return bits;
  }
};
