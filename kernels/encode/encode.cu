// Counts to plain spike trains. A count's spikes in eight steps make a byte, so that one
// instruction serves the four counts of a word.
#include "encode/train.cuh"

constexpr int kUnit = kEncodedUnit;

template <class Count>
__global__ void __launch_bounds__(kThreads) encode(const Encode<Count, i8> p) {
  const Train& train = p.train;
  const Unit<kUnit> unit(train);
  if (!unit.exists) return;
  const auto counts = Pack<Count, kUnit>::read(p.counts + unit.first, unit.left);

  i32 values[kUnit];
  u32 negative[kUnit / 4] = {};
  p.clip(counts, values);
  if (train.is_signed) {
#pragma unroll
    for (int k = 0; k < kUnit; ++k) {
      negative[k / 4] |= u32(values[k] < 0) << 8 * (k % 4);
      values[k] = values[k] < 0 ? 0u - values[k] : values[k];
    }
  }

  // From the last step to the first, since that is from the lowest bit to the highest.
  for (i32 steps = train.steps; steps > 0; steps -= 8) {
    Pack<u8, kUnit> bytes{};
    if (train.is_unary) {
#pragma unroll
      for (int k = 0; k < kUnit; ++k)
        bytes.set(k, __funnelshift_lc(0, 0xff, max(steps - values[k], 0)));
    } else {
#pragma unroll
      for (int k = 0; k < kUnit; ++k) bytes.set(k, values[k]);
      if (steps > 8) {
#pragma unroll
        for (int k = 0; k < kUnit; ++k) {
          values[k] = train.is_twos_complement ? values[k] >> 8 : u32(values[k]) >> 8;
        }
      }
    }

    i8* address = p.spikes + (steps - 1) * train.width + unit.first;
#pragma unroll 1
    for (int bit = 0; bit < min(steps, 8); ++bit, address -= train.width) {
      Pack<i8, kUnit> spikes;
#pragma unroll
      for (int w = 0; w < kUnit / 4; ++w) {
        const u32 fires = bytes.words[w] >> bit & kEachByte;
        spikes.words[w] = fires + (fires & negative[w]) * 0xfe;
      }
      spikes.write(address, unit.left);
    }
  }
}
