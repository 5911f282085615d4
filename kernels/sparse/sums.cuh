// Where a product's terms go, and what `survey` found out before it. The structs mirror
// src/ops/sparse/survey.rs.
#pragma once

#include "types.cuh"

// One block's share of the survey.
struct alignas(16) Finding {
  f32 active;    // entries whose source spiked
  i32 exponent;  // most terms are below 2^exponent
  u32 degree;    // the most entries that one target has

  __device__ void merge(const Finding& other) {
    active += other.active;
    exponent = max(exponent, other.exponent), degree = max(degree, other.degree);
  }

  // A whole warp merges `count` of them, and every lane gets the same.
  __device__ static Finding merged(const Finding* findings, u32 count) {
    Finding all = none();
#pragma unroll 4
    for (u32 i = threadIdx.x % kWarp; i < count; i += kWarp) all.merge(findings[i]);
    return all.across_warp();
  }

  __device__ Finding across_warp() const {
    return {sum_of_lanes(active), max_of_lanes(exponent), max_of_lanes(degree)};
  }

  __device__ static Finding none() { return {0, -(1 << 16), 0}; }
};

// Where the choice hangs on activity, both kernels are launched, and one of them returns at once.
enum class When : u32 { kAlways, kQuiet, kBusy };

struct Destination {
  void* sums;   // [vectors, targets]
  u64* digits;  // [2, vectors, targets], for an exact sum
  i64 count;    // vectors * targets
  const Finding* findings;
  u32 surveyors;
  f32 busy_from;  // active entries
  When when;

  __device__ bool is_wanted() const {
    if (when == When::kAlways) return true;
    return (Finding::merged(findings, surveyors).active >= busy_from) == (when == When::kBusy);
  }
};

template <class Sum>
__device__ inline Sum power_of_two(i32 exponent) {
  if constexpr (kSame<Sum, f64>) return __hiloint2double((1023 + exponent) << 20, 0);
  return __int_as_float((127 + exponent) << 23);
}

// The size of a term that a scale should allow for.
template <class Real>
__device__ inline Real finite_size(Real value) {
  return isfinite(value) ? abs(value) : 0;
}

// Adds terms as they come. Whole warps make one.
template <class Sum, bool IsExact>
struct Adder {
  Sum* sums;

  __device__ explicit Adder(const Destination& to) : sums(static_cast<Sum*>(to.sums)) {}
  __device__ void add(i64 target, Sum term) const { atomicAdd(sums + target, term); }
};

// Adds terms as integers, which gives the same bits in any order. A sum is two 64-bit digits that
// never carry, since each keeps enough bits free for all of a target's terms. A term that the
// digits cannot hold exactly sets the last bit of the low one, and `finish` then sums that target
// in order.
template <class Sum>
struct Adder<Sum, true> {
  u64 *high, *low;
  Sum scale, quantum;  // between a term and the high digit
  Sum base;            // of a digit

  __device__ explicit Adder(const Destination& to) : high(to.digits), low(to.digits + to.count) {
    const Finding found = Finding::merged(to.findings, to.surveyors);
    const i32 free_bits = 32 - __clz(found.degree), most = kSame<Sum, f64> ? 1022 : 126;
    // Kernels add partial sums too, and the survey saw only a sample of the weights.
    const i32 top = found.exponent + min(free_bits, 12) + 3;
    const i32 exponent = min(max(63 - free_bits - top, -most), most);
    scale = power_of_two<Sum>(exponent), quantum = power_of_two<Sum>(-exponent);
    base = power_of_two<Sum>(63 - free_bits);
  }

  __device__ void add(i64 target, Sum term) const {
    const Sum whole = rint(term * scale), rest = fma(-whole, quantum, term);
    if (abs(whole) < base) {
      atomicAdd(high + target, u64(i64(whole)));
      if (rest == 0) return;
      const f64 fine = f64(rest) * scale * base;
      if (fine != 0 && fine == rint(fine) && 2 * abs(fine) <= base) {
        atomicAdd(low + target, 2 * u64(i64(fine)));
        return;
      }
    }
    atomicOr(low + target, 1ull);
  }

  __device__ bool holds(i64 target) const { return low[target] % 2 == 0; }

  __device__ Sum total(i64 target) const {
    return (f64(i64(high[target])) + f64(i64(low[target])) * f64(Sum(0.5) / base)) * quantum;
  }
};
