// Threefry-2x32 with 20 rounds (Salmon et al. 2011), as JAX and the CPU compute it.
#pragma once
#include "types.cuh"

__device__ inline uint2 threefry(uint2 key, uint2 x) {
  const u32 keys[] = {key.x, key.y, key.x ^ key.y ^ 0x1bd11bda};
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  x.x += keys[0], x.y += keys[1];
#pragma unroll
  for (int group = 0; group < 5; ++group) {
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      x.x += x.y;
      x.y = __funnelshift_l(x.y, x.y, kRotations[group % 2][round]) ^ x.x;
    }
    x.x += keys[(group + 1) % 3], x.y += keys[(group + 2) % 3] + group + 1;
  }
  return x;
}
