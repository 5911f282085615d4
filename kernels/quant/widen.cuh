// Weights of int8 as floats, which is exact.
#pragma once

#include "types.cuh"

// Two of a word's bytes as 16-bit floats. Seven bits go into the fraction of a power of two, which
// is then taken away along with what the sign bit weighs.
template <class Half>
__device__ inline u32 widen_bytes(u32 word, u32 selector) {
  constexpr u32 kPower = kSame<Half, f16> ? 0x64006400 : 0x43004300;
  const u32 bytes = __byte_perm(word, kPower >> 8, selector);
  const u32 low = bytes & 0xff7fff7f, sign = bytes & 0xff80ff80;
  u32 result;
  if constexpr (kSame<Half, f16>) {
    asm("sub.f16x2 %0, %1, %2;" : "=r"(result) : "r"(low), "r"(sign));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(sign), "r"(0xbf80bf80), "r"(low));
  }
  return result;
}

template <class Half>
__device__ inline u32 widen_pair(u32 word, int pair) {
  return widen_bytes<Half>(word, pair ? 0x4342 : 0x4140);
}
