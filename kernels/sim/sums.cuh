// What is on its way to one target in one slot: a sum that does not depend on the order of its
// terms, and that is at least as accurate as adding them as floats, however far apart their sizes
// are.
//
// A term is added as a whole number of the ring's unit, if that holds it exactly. Any other is cut
// into digits at fixed powers of two, and goes to the bins. Digit d belongs to bin d % kBins, which
// keeps the exact sum of the highest digit that it has met. So all that is lost lies 27 bits (54
// for f64) below the largest term of this very sum.
#pragma once
#include "types.cuh"

// Both are powers of two. No number of terms below `limit` units can overflow a word.
template <class Real>
struct Scale {
  Real unit, limit;
};

// Of a power of two, by negating its exponent.
__device__ inline f32 inverse(f32 unit) {
  return __int_as_float(0x7f000000 - __float_as_int(unit));
}
__device__ inline f64 inverse(f64 unit) {
  return __hiloint2double(0x7fe00000 - __double2hiint(unit), 0);
}

// Its words lie in planes: the units, for f64 their fraction, and then the bins. The first counts
// in twos, since its last bit says that the bins are in use.
template <class Real>
struct Sum {
  static constexpr bool kHasFraction = kSame<Real, f64>;
  static constexpr int kPlanes =
      kHasFraction ? layout::engine::kF64Planes : layout::engine::kF32Planes;
  static constexpr int kFirstBin = 1 + kHasFraction, kBins = kPlanes - kFirstBin;
  // A bin is a sum above a tag, which is 1 + d / kBins, or the highest for a NaN.
  static constexpr int kDigitBits = 27, kTagBits = 5, kNanTag = (1 << kTagBits) - 1;
  static constexpr int kLeastExponent = kHasFraction ? -1074 : -149;

  i64* words;
  u64 plane;

  // Returns false, and adds nothing, if a wanted term needs the bins. With a branch, the compiler
  // would put off loading the term until its target is known.
  __device__ bool try_to_add(bool is_wanted, Real term, Scale<Real> scale) const {
    const Real scaled = term * inverse(scale.unit), whole = rint(scaled);
    const Real fraction = kHasFraction ? (scaled - whole) * scale.limit : 0;
    const bool fits = (fabs(scaled) < scale.limit) & (fraction == rint(fraction)) &
                      ((kHasFraction ? scaled : whole) * scale.unit == term);
    add_if(is_wanted & fits, words, i64(2 * (kHasFraction ? whole : scaled)));
    if constexpr (kHasFraction) add_if(is_wanted & fits, words + plane, i64(fraction));
    return fits | !is_wanted;
  }

  __device__ Real total(Scale<Real> scale) const {
    const i64 first = __ldcg(words);
    return first & 1 ? total_with_bins(scale) : total_without_bins(first, scale);
  }

  // `first` is the first word.
  __device__ Real total_without_bins(i64 first, Scale<Real> scale) const {
    if constexpr (kHasFraction) return in_units(first, scale) * scale.unit;
    return rounded_product(Real(first), scale.unit / 2);
  }

  __device__ Real total_with_bins(Scale<Real> scale) const {
    f64 total = in_units(__ldcg(words), scale) * scale.unit;
#pragma unroll 1
    for (int k = 0; k < kBins; ++k) {
      const i64 word = __ldcg(bin(k));
      const int tag = word & kNanTag, power = ((tag - 1) * kBins + k) * kDigitBits + kLeastExponent;
      const f64 digits = tag == kNanTag ? spoiled<f64>() : f64(word >> kTagBits);
      total +=
          kHasFraction ? ldexp(digits, power) : digits * __hiloint2double((power + 1023) << 20, 0);
    }
    return total;
  }

  // The planes after the first, for this sum and the neighbours that `Words` spans.
  template <class Words>
  __device__ void clear_rest(bool has_bins) const {
    if constexpr (kHasFraction) *reinterpret_cast<Words*>(words + plane) = {};
    if (has_bins)
      for (int k = 0; k < kBins; ++k) *reinterpret_cast<Words*>(bin(k)) = {};
  }

  __device__ void add_to_bins(Real term) const {
    atomicOr(reinterpret_cast<u64*>(words), 1ull);
    if (!isfinite(term)) return add_digit(0, kNanTag, 0);
    if (term == 0) return;
    // The size is `digits` times 2^`place`, counted from the least exponent.
    const int stored = kHasFraction ? 52 : 23;
    const u64 bits = kHasFraction ? __double_as_longlong(fabs(term)) : __float_as_uint(fabs(term));
    const int place = max(int(bits >> stored), 1) - 1;
    const u64 digits = bits - (u64(place) << stored);
    const int highest = (place + 63 - __clzll(digits)) / kDigitBits;
#pragma unroll 1
    for (int d = place / kDigitBits; d <= highest; ++d) {
      const int shift = place - d * kDigitBits;
      const i64 digit = (shift >= 0 ? digits << shift : digits >> -shift) % (1 << kDigitBits);
      if (digit) add_digit(d % kBins, 1 + d / kBins, term < 0 ? -digit : digit);
    }
  }

 private:
  __device__ u64* bin(int k) const {
    return reinterpret_cast<u64*>(words + (kFirstBin + k) * plane);
  }

  __device__ static void add_if(u32 is_wanted, i64* word, i64 amount) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.relaxed.gpu.global.add.u64 [%0], %1; }" ::"l"(
            word),
        "l"(amount), "r"(is_wanted));
  }

  // A plain addition could land after the bin has moved on to a higher digit.
  __device__ void add_digit(int k, u32 tag, i64 digit) const {
    for (u64 expected = 0; (expected & kNanTag) <= tag;) {
      const u64 base = (expected & kNanTag) == tag ? expected : tag;
      const u64 found = atomicCAS(bin(k), expected, base + (u64(digit) << kTagBits));
      if (found == expected) return;
      expected = found;
    }
  }

  __device__ f64 in_units(i64 first, Scale<Real> scale) const {
    const f64 fraction = kHasFraction ? f64(__ldcg(words + plane)) * inverse(scale.limit) : 0;
    return f64(first >> 1) + fraction;
  }
};
