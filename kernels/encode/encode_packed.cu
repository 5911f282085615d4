// Counts to packed spike trains.
#include "encode/packed.cuh"

template <class Count>
__global__ void __launch_bounds__(kThreads) encode_packed(const Encode<Count, u32> p) {
  const Train& train = p.train;
  const Unit<kUnit> unit(train);
  if (!unit.exists) return;
  const auto counts = Pack<Count, kUnit>::read(p.counts + unit.first, unit.left);

  u32 values[kUnit], negative = 0;
  p.clip(counts, values);
  if (train.is_signed) {
#pragma unroll
    for (int k = kUnit - 1; k >= 0; --k) {
      negative = __funnelshift_l(values[k], negative, 1);
      values[k] = i32(values[k]) < 0 ? 0u - values[k] : values[k];
    }
  }

  // From the last step to the first, since that is from the lowest bit to the highest.
  const i64 stride = train.step_words();
  u32* word = p.spikes + (train.steps - 1) * stride + unit.index;
#pragma unroll 1
  for (i32 steps = train.steps;; steps -= 8) {
    Eight eight;
    if (train.is_unary) {
      u32 bytes[kUnit];
#pragma unroll
      for (int k = 0; k < kUnit; ++k)
        bytes[k] = __funnelshift_lc(0, 0xff, max(steps - i32(values[k]), 0));
      eight = Eight::of_bytes(bytes);
    } else {
      eight = Eight::of_bytes(values);
    }
    eight.transpose();
#pragma unroll
    for (int bit = 0; bit < 8; ++bit, word -= stride) {
      if (bit >= steps) break;
      *word = eight.words[bit] & ~negative;
      if (train.is_signed) word[stride / 2] = eight.words[bit] & negative;
    }
    if (steps <= 8) return;
    if (train.is_unary) continue;
#pragma unroll
    for (int k = 0; k < kUnit; ++k) {
      values[k] = train.is_twos_complement ? i32(values[k]) >> 8 : values[k] >> 8;
    }
  }
}
