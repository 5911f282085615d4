// Packed spike trains to counts.
#include "encode/packed.cuh"

// What the eight steps before `end` add to each count, as the difference of two bytes.
struct Added {
  Eight plus, minus;

  __device__ Added(const Train& train, const u32* words, i32 end) {
    const i64 stride = train.step_words();
    const u32* word = words + (end - 1) * stride;
#pragma unroll
    for (int i = 0; i < 8; ++i, word -= stride) {
      plus.words[i] = read_if(i < end, word);
      minus.words[i] = read_if(i < end && train.is_signed, word + stride / 2);
    }
    if (train.is_twos_complement && end <= 8) {
      // The sign extends to the top bit. Flipped, that weighs 128 more than it should.
#pragma unroll
      for (int i = 1; i < 8; ++i) plus.words[i] |= i < end ? 0 : plus.words[i - 1];
      plus.words[7] = ~plus.words[7];
#pragma unroll
      for (int i = 0; i < 8; ++i) minus.words[i] = 0x80 * kEachByte;
    }
    plus.transpose();
    if (train.is_signed) minus.transpose();
  }

  __device__ i32 as_bits(int k) const { return plus.byte(k) - minus.byte(k); }
  __device__ i32 as_spikes(int k) const { return __popc(plus.byte(k)) - __popc(minus.byte(k)); }
};

__global__ void __launch_bounds__(kThreads) decode_packed(const Decode<u32> p) {
  const Train& train = p.train;
  const Unit<kUnit> unit(train);
  const u32* words = p.spikes + (unit.exists ? unit.index : 0);

  // Horner's rule, with the steps that do not fill a byte first.
  i32 counts[kUnit] = {}, end = (train.steps - 1) % 8 + 1;
  if (!train.is_unary) {
    const Added added(train, words, end);
#pragma unroll
    for (int k = 0; k < kUnit; ++k) counts[k] = added.as_bits(k);
    end += 8;
  }
#pragma unroll 1
  for (; end <= train.steps; end += 8) {
    const Added added(train, words, end);
    if (train.is_unary) {
#pragma unroll
      for (int k = 0; k < kUnit; ++k) counts[k] += added.as_spikes(k);
    } else {
#pragma unroll
      for (int k = 0; k < kUnit; ++k)
        counts[k] = saturated(i64(counts[k]) * 256 + added.as_bits(k));
    }
  }

  // Eight lanes write the counts of one, so that each store is in one piece.
  __shared__ int4 parts[kThreads][kUnit / 4];
  const u32 lane = threadIdx.x % kWarp, part = lane % 8;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    parts[threadIdx.x][i ^ part] = {counts[4 * i], counts[4 * i + 1], counts[4 * i + 2],
                                    counts[4 * i + 3]};
  }
  __syncwarp();
  const i64 first = __shfl_sync(kAllLanes, unit.first, 0);
  // Both are small: an offset from the warp's first count, and how many counts there are.
  const u32 place = unit.exists ? u32(unit.first - first) << 8 | unit.left : 0;
  i32* const destination = pinned(p.counts + first + 4 * part);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 owner = 4 * i + lane / 8, its = __shfl_sync(kAllLanes, place, owner);
    const int4 four = parts[threadIdx.x - lane + owner][part ^ owner % 8];
    const Pack<i32, 4> pack{{u32(four.x), u32(four.y), u32(four.z), u32(four.w)}};
    pack.write(destination + (its >> 8), i32(its & 0xff) - i32(4 * part));
  }
}
