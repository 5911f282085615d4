// The entries of a procedural matrix, as jax_ops/_synapse/draws.py describes them.
#pragma once
#include "threefry.cuh"

template <class Sum>
struct Draws {
  uint2 seed;
  Sum low, spread;
  u32 columns;

  __device__ Draws(const u32* seed, const Sum* weights, bool has_range, u32 columns)
      : seed{__ldg(seed), __ldg(seed + 1)},
        low(__ldg(weights)),
        spread(has_range ? __ldg(weights + 1) - low : 0),
        columns(columns) {}

  __device__ Sum entry(u32 row, u32 place, u32& column) const {
    const uint2 bits = threefry(seed, {row, place});
    column = (u64(bits.x) * columns + __umulhi(bits.y & 0xff000000, columns)) >> 32;
    return low + rounded_product(spread, Sum(bits.y & 0xffffff) * Sum(0x1p-24));
  }
};
