// Plain spike trains to counts, by Horner's rule. Eight steps are summed within a byte, so that one
// instruction serves the four counts of a word.
#include "encode/train.cuh"

constexpr int kUnit = kDecodedUnit;
constexpr int kStepsAtOnce = 8;

__global__ void __launch_bounds__(kThreads) decode(const Decode<i8> p) {
  const Train& train = p.train;
  const Unit<kUnit> unit(train);
  if (!unit.exists) return;
  const u32 base = train.is_unary ? 1 : 2;
  const i8* address = p.spikes + unit.first;

  Pack<i32, kUnit> counts{};
  const u32 signs = train.is_signed ? kEachByte : 0;
  u32 stray = 0;
#pragma unroll 1
  for (u32 first = 0; first < train.steps; first += kStepsAtOnce) {
    const int length = min(train.steps - first, kStepsAtOnce);
    Pack<i8, kUnit> steps[kStepsAtOnce];
#pragma unroll
    for (int i = 0; i < kStepsAtOnce; ++i, address += train.width) {
      if (i < length) steps[i] = Pack<i8, kUnit>::read(address, unit.left);
    }

    // A spike's lowest bit says that it is one, and its highest that it is negative.
    Pack<u8, kUnit> all{}, negative{};
#pragma unroll
    for (int w = 0; w < kUnit / 4; ++w) {
#pragma unroll
      for (int i = 0; i < kStepsAtOnce; ++i) {
        if (i >= length) continue;
        const u32 word = steps[i].words[w];
        all.words[w] = all.words[w] * base + (word & kEachByte);
        stray |= word & ~kEachByte ^ (word >> 7 & word & signs) * 0xfe;
      }
      if (train.is_signed) {
#pragma unroll
        for (int i = 0; i < kStepsAtOnce; ++i) {
          if (i < length)
            negative.words[w] = negative.words[w] * base + (steps[i].words[w] >> 7 & kEachByte);
        }
      } else if (train.is_twos_complement && first == 0) {
        negative.words[w] = (steps[0].words[w] & kEachByte) << (length - 1);
      }
    }

    const i32 scale = train.is_unary ? 1 : 1 << length;
#pragma unroll
    for (int k = 0; k < kUnit; ++k) {
      const i32 added = all.get(k) - 2 * negative.get(k);
      counts.words[k] = first == 0 ? added : saturated(i64(counts.get(k)) * scale + added);
    }
  }
  if (stray && p.refused) *p.refused = 1;
  counts.write(p.counts + unit.first, unit.left);
}
