// From a value and its threshold to a count.
#pragma once

#include "pack.cuh"

// Divides and rounds anything.
template <class Real>
struct Careful {
  Real threshold, limit;

  // The limit only takes off what the threshold's own rounding has added.
  template <class Count>
  __device__ Count count(Real x) const {
    const Real quotient = x / threshold;
    return whole<Count>(fabs(quotient) > limit ? copysign(limit, quotient) : quotient);
  }
};

template <class Real>
__device__ inline bool are_ordinary(Real largest, Real threshold) {
  return Real(0x1p-60) < threshold && threshold < Real(0x1p60) &&
         largest < threshold * Real(0x1p20);
}

// Divides and rounds where nothing is near the ends of its range, and so nothing needs checking.
template <class Real>
struct Ordinary {
  Real threshold;
  __device__ explicit Ordinary(Real threshold) : threshold(threshold) {}

  template <class Count>
  __device__ Count count(Real x) const {
    return whole<Count>(x / threshold);
  }
};

template <>
struct Ordinary<f32> {
  f32 threshold, reciprocal;

  // These and the steps in `count` are those of an IEEE division, with the reciprocal shared.
  __device__ explicit Ordinary(f32 threshold) : threshold(threshold) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(threshold));
    reciprocal = fmaf(reciprocal, fmaf(-threshold, reciprocal, 1), reciprocal);
  }

  template <class Count>
  __device__ Count count(f32 x) const {
    const f32 estimate = x * reciprocal;
    const f32 quotient = fmaf(fmaf(-threshold, estimate, x), reciprocal, estimate);
    if constexpr (kSame<Count, i8> || kSame<Count, i16> || kSame<Count, i32>) {
      // At this size a float's last bit is a unit, so the addition rounds.
      return Count(__float_as_int(quotient + 0x1.8p23f) - __float_as_int(0x1.8p23f));
    } else {
      return whole<Count>(quotient);
    }
  }
};

template <class Count, template <class> class Rounder, class Real, class Input, int N>
__device__ Pack<Count, N> count_pack(const Rounder<Real>& rounder, const Pack<Input, N>& values) {
  Pack<Count, N> counts{};
#pragma unroll
  for (int i = 0; i < N; ++i) counts.set(i, rounder.template count<Count>(as<Real>(values.get(i))));
  return counts;
}
