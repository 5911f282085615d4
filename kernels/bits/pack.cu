// words = x > 0, as bits. A lane takes 16 bytes of `x`, and neighbours join their bits into a word.
#include "pack.cuh"

// These two are also in src/ops/bits/pack.rs.
constexpr int kThreads = 256;
constexpr int kDepth = 4;

// `T` is the unsigned type of the elements' size.
template <class T>
struct PackBits {
  const T* x;  // [rows, width]
  u32* words;  // [rows, row_words]
  i64 rows, width, row_words;
  u64 greatest;  // the bits of the greatest value: those from 1 to this are positive
};

template <class T, int N>
__device__ inline u32 positives(Pack<T, N> values, T greatest) {
  u32 bits = 0;
  if constexpr (sizeof(T) == 1) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 word = values.words[i], has_low_bits = (word & 0x7f7f7f7f) + 0x7f7f7f7f;
      bits |= top_bits(greatest == 0xff ? has_low_bits | word : has_low_bits & ~word) << 4 * i;
    }
  } else {
#pragma unroll
    for (int k = 0; k < N; ++k) bits |= u32(T(values.get(k) - 1) < greatest) << k;
  }
  return bits;
}

// Ragged rows start anywhere. A lane then reads the two aligned units that its own lies across.
template <class T, bool IsRagged>
__global__ void __launch_bounds__(kThreads) pack_bits(const PackBits<T> p) {
  constexpr int kUnit = 16 / sizeof(T), kLanes = 32 / kUnit;
  const i64 first = i64(blockIdx.x) * kDepth * kThreads + threadIdx.x, size = p.rows * p.width;
  Pack<T, kUnit> values[kDepth][2];
  u32 skipped[kDepth] = {}, kept[kDepth];
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    i64 position = (first + d * kThreads) * kUnit;
    if constexpr (IsRagged) {
      const i64 row = split_off_row(position, 32 * p.row_words);
      kept[d] = min(max(p.width - position, 0ll), i64(kUnit));
      position += row * p.width;
      skipped[d] = u32(position) % kUnit, position -= skipped[d];
      const i64 rest = skipped[d] + kept[d] > kUnit ? size - position - kUnit : 0;
      values[d][1] = Pack<T, kUnit>::read(p.x + position + kUnit, rest);
    }
    values[d][0] = Pack<T, kUnit>::read(p.x + position, size - position);
  }
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    u32 bits = positives(values[d][0], T(p.greatest));
    if constexpr (IsRagged) {
      bits |= positives(values[d][1], T(p.greatest)) << kUnit;
      bits = bits >> skipped[d] & (1 << kept[d]) - 1;
    }
    bits <<= threadIdx.x % kLanes * kUnit;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      bits |= __shfl_xor_sync(kAllLanes, bits, distance);
    const i64 word = u64(first + d * kThreads) / kLanes;
    if (threadIdx.x % kLanes == 0 && word < p.rows * p.row_words) p.words[word] = bits;
  }
}
