// words = x > 0, as bits. A lane takes 16 bytes of `x`, and neighbours join their bits into a word.
#include "pack.cuh"

using namespace layout::pack_bits;

// `T` is the unsigned type of the elements' size.
template <class T>
struct PackBits {
  const T* x;  // [rows, width]
  u32* words;  // [rows, row_words]
  i64 rows, width, row_words;
  u64 greatest;  // the bits of the greatest value: those from 1 to this are positive

  // In `x`, of a word's first bit.
  __device__ i64 position_of(i64 word) const {
    const i64 row = split_off_row(word, row_words);
    return row * width + 32 * word;
  }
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

// The block packs the stretch of `x` from `start`, as if that were one row, and gives each word to
// `put` with its place.
template <class T, class Put>
__device__ inline void pack_stretch(const PackBits<T>& p, i64 start, i64 end, Put put) {
  constexpr int kUnit = 16 / sizeof(T), kLanes = 32 / kUnit;
  Pack<T, kUnit> values[kDepth];
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    const i64 position = start + (d * kThreads + threadIdx.x) * kUnit;
    values[d] = Pack<T, kUnit>::read(p.x + position, end - position);
  }
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    u32 bits = positives(values[d], T(p.greatest)) << threadIdx.x % kLanes * kUnit;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      bits |= __shfl_xor_sync(kAllLanes, bits, distance);
    if (threadIdx.x % kLanes == 0) put((d * kThreads + threadIdx.x) / kLanes, bits);
  }
}

// Ragged rows start anywhere, so a block packs an aligned stretch and then cuts its words out of
// that. It writes one word fewer, which leaves room for the misalignment.
template <class T, bool IsRagged>
__global__ void __launch_bounds__(kThreads) pack_bits(const PackBits<T> p) {
  constexpr int kWords = kDepth * kThreads * 16 / sizeof(T) / 32;
  const i64 first = i64(blockIdx.x) * (kWords - IsRagged);
  const u32 count = min(p.rows * p.row_words - first, i64(kWords - IsRagged));
  if constexpr (!IsRagged) {
    pack_stretch(p, 32 * first, p.width, [&](u32 word, u32 bits) {
      if (word < count) p.words[first + word] = bits;
    });
  } else {
    __shared__ u32 stretch[kWords];
    const i64 start = p.position_of(first) & -i64(16 / sizeof(T));
    pack_stretch(p, start, p.rows * p.width, [&](u32 word, u32 bits) { stretch[word] = bits; });
    __syncthreads();
    for (u32 i = threadIdx.x; i < count; i += kThreads) {
      i64 word = first + i;
      const u32 bit = p.position_of(word) - start;
      split_off_row(word, p.row_words);
      const u32 kept = word + 1 < p.row_words ? ~0u : (1u << u32(p.width) % 32) - 1;
      p.words[first + i] = __funnelshift_r(stretch[bit / 32], stretch[bit / 32 + 1], bit) & kept;
    }
  }
}
