// What the statements of src/program/cuda.rs are written in.
#pragma once
#include "pack.cuh"
#include "threefry.cuh"

#define EACH_ELEMENT _Pragma("unroll") for (u32 i = 0; i < Width; ++i)

template <int Width, class T>
__device__ inline Vector<T, Width> repeated(T value) {
  Vector<T, Width> result;
  EACH_ELEMENT result[i] = value;
  return result;
}

// The low bytes of a value, as another type.
template <class To, class From>
__device__ inline To reinterpreted(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

// A float saturates at the ends of an integer type, and NaN gives 0.
template <class To, class From>
__device__ inline To converted(From value) {
  if constexpr (kIsFloat<From> && !kIsFloat<To>) {
    constexpr To kLeast = To(-1) < 1 ? To(1ull << (8 * sizeof(To) - 1)) : 0, kMost = ~kLeast;
    return isnan(value)            ? 0
           : value <= From(kLeast) ? kLeast
           : value >= From(kMost)  ? kMost
                                   : To(value);
  } else {
    return To(value);
  }
}

// Defined for all integers, as in XLA.
template <class T>
__device__ inline T quotient(T a, T b) {
  if (T(-1) < 1 && b == T(-1)) return T(-u64(a));
  return b ? a / b : T(-1);
}

// See `random_words` in jax_ops/_program/random.py. `first` is even unless `Width` is 1.
template <int Width>
__device__ inline Vector<u32, Width> random_words(u64 key, u32 stream, u64 step, u32 first) {
  const uint2 own = {u32(key) + u32(step >> 32), u32(key >> 32) + stream};
  Vector<u32, Width> result;
  EACH_ELEMENT {
    const uint2 words = threefry(own, {first / 2 + i / 2, u32(step)});
    result[i] = (Width == 1 ? first : i) % 2 ? words.y : words.x;
  }
  return result;
}

template <class Real, int Width>
__device__ inline Vector<Real, Width> poisson(Vector<Real, Width> mean, Vector<Real, Width> chance,
                                              Vector<Real, Width> rest) {
  constexpr Real kTiny = 0x1p-32;
  constexpr int kUnrolled = 9;
  Vector<Real, Width> counts;
  bool is_any_open = false;
  EACH_ELEMENT {
    counts[i] = rest[i] * 0;
    is_any_open |= rest[i] > 0;
  }
  const auto draw = [&](Real k) {
    is_any_open = false;
    const Real share = 1 / k;
    EACH_ELEMENT {
      counts[i] += Real(rest[i] > 0);
      chance[i] = rounded_product(chance[i], mean[i] * share);
      rest[i] = chance[i] > kTiny || k <= mean[i] ? rest[i] - chance[i] : 0;
      is_any_open |= rest[i] > 0;
    }
  };
  // Written out, the first terms need no division, and few branches.
#pragma unroll
  for (int k = 1; k <= kUnrolled; ++k) {
    if (k % 3 == 1 && !is_any_open) return counts;
    draw(k);
  }
#pragma unroll 1
  for (Real k = kUnrolled + 1; k < 256 && is_any_open; ++k) draw(k);
  return counts;
}
