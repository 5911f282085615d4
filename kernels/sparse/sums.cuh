// Where a product's terms go.
#pragma once

#include "lanes.cuh"
#include "pack.cuh"
#include "sparse/spikes.cuh"

// What exact sums must allow for, as one block of `find_bounds` found it.
struct alignas(8) Bound {
  i32 exponent;  // most terms are below 2^exponent
  u32 degree;    // the most entries that one target has

  // A whole warp merges `count` of them, and every lane gets the same.
  __device__ static Bound merged(const Bound* bounds, u32 count) {
    Bound all = none();
#pragma unroll 4
    for (u32 i = threadIdx.x % kWarp; i < count; i += kWarp) {
      all = {max(all.exponent, bounds[i].exponent), max(all.degree, bounds[i].degree)};
    }
    return {max_of_lanes(all.exponent), max_of_lanes(all.degree)};
  }

  __device__ static Bound none() { return {-(1 << 16), 0}; }
};

enum class When : u32 { kAlways, kQuiet, kBusy };

// Where the choice of kernel hangs on activity, both are launched, and one returns at once. Every
// warp of either looks at the same 512 spikes, so they all agree.
struct Gate {
  When when;
  u32 busy_from;  // thousandths of the spikes

  template <class Sum>
  __device__ bool is_open(const SpikeBatch& spikes) const {
    if (when == When::kAlways) return true;
    // Multiples of these two irrational numbers spread evenly over a square.
    const u32 lane = threadIdx.x % kWarp + 1, vector = __umulhi(lane * 0xc13fa9a9, spikes.vectors);
    const u32 first = 16 * __umulhi(lane * 0x91e10da5, pieces(spikes.size, 16));
    const u32 active = __popc(spikes.active_among<Sum, 1>(vector, first, 0));
    const i32 excess = sum_of_lanes(i32(1000 * active - busy_from * min(spikes.size - first, 16)));
    return (excess >= 0) == (when == When::kBusy);
  }
};

struct Destination {
  void* sums;   // [vectors, targets]
  u64* digits;  // [2, vectors, targets], for exact sums
  i64 count;    // vectors * targets
  Bound* bounds;
  u32 bound_count;
  Gate gate;
  bool is_followed;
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
// never carry, since each keeps enough bits free for all of a target's terms. A digit's last bit is
// a flag: in the high one, that the low one is in use; in the low one, that a term could not be
// held exactly, so that `finish` must sum that target again, in order.
template <class Sum>
struct Adder<Sum, true> {
  u64 *high, *low;
  Sum scale, quantum;  // between a term and the high digit
  Sum base, unit;      // between the digits

  __device__ explicit Adder(const Destination& to) : high(to.digits), low(to.digits + to.count) {
    const Bound found = Bound::merged(to.bounds, to.bound_count);
    const i32 free_bits = max(32 - __clz(found.degree), 8), most = kSame<Sum, f64> ? 1022 : 126;
    // Kernels add partial sums too, and `find_bounds` saw only a sample of the weights.
    const i32 top = found.exponent + min(free_bits, 12) + 3;
    const i32 exponent = min(max(62 - free_bits - top, -most), most);
    scale = power_of_two<Sum>(exponent), quantum = power_of_two<Sum>(-exponent);
    base = power_of_two<Sum>(62 - free_bits), unit = power_of_two<Sum>(free_bits - 62);
  }

  __device__ void add(i64 target, Sum term) const {
    const Sum whole = rint(term * scale), rest = fma(-whole, quantum, term);
    const bool fits = abs(whole) < base;
    if (fits) atomicAdd(high + target, 2 * u64(i64(whole)));
    if (fits && rest == 0) return;
    atomicOr(high + target, 1ull);
    const f64 fine = f64(rest) * scale * base;
    if (fits && fine != 0 && fine == rint(fine) && abs(fine) < base) {
      atomicAdd(low + target, 2 * u64(i64(fine)));
    } else {
      atomicOr(low + target, 1ull);
    }
  }

  __device__ Sum total(i64 upper, i64 lower) const {
    if (lower == 0) return Sum(upper >> 1) * quantum;
    return (f64(upper >> 1) + f64(lower >> 1) * unit) * quantum;
  }
};

// Adds to four neighbouring targets, of which the first `count` exist.
template <class Sum, bool IsExact>
__device__ void add_neighbours(const Adder<Sum, IsExact>& adder, i64 target, const Sum (&terms)[4],
                               u32 count) {
  if (terms[0] == 0 && terms[1] == 0 && terms[2] == 0 && terms[3] == 0) return;
  if constexpr (kSame<Sum, f32> && !IsExact) {
    if (count >= 4 && u64(adder.sums + target) % 16 == 0)
      return add_together(adder.sums + target, terms);
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (k < count && terms[k] != 0) adder.add(target + k, terms[k]);
  }
}
