// The layer for rows of floats, from sm_80. Values become 16-bit floats in registers, which is
// exact, and sums are scaled afterwards. An f32 is taken as the sum of three bf16, so it loses
// nothing either. A warp takes 32 outputs and every row of the tile.
#include "quant/linear.cuh"
#include "quant/widen.cuh"
#include "tensor/ampere.cuh"

using namespace layout::ampere_floats;

constexpr int kFragments = kRows / 8;
constexpr int kValueBytes = kOutputs * kRowBytes, kInputBytes = kRows * kRowBytes;
using Corner = Tile<kOutputs, kRows>;

// What is left of a float once its leading bf16 is taken. Nothing is left of an infinity.
__device__ inline u32 beyond_bf16(u32 bits) {
  const f32 value = __uint_as_float(bits), leading = __uint_as_float(bits & 0xffff0000);
  return __float_as_uint(value == leading ? 0 : value - leading);
}

// Multiplies by the four inputs at `address`, which are the lane's share of a fragment.
template <class Input, class Half>
__device__ inline void multiply(f32 (&upper)[4], f32 (&lower)[4], const uint4 (&a)[2],
                                u32 address) {
  if constexpr (sizeof(Input) == 2) {
    const uint2 b = *static_cast<const uint2*>(__cvta_shared_to_generic(address));
    warp_multiply<Half>(upper, a[0], b), warp_multiply<Half>(lower, a[1], b);
  } else {
    uint4 x = *static_cast<const uint4*>(__cvta_shared_to_generic(address));
#pragma unroll
    for (int part = 0; part < 3; ++part) {
      const uint2 b = {__byte_perm(x.x, x.y, 0x7632), __byte_perm(x.z, x.w, 0x7632)};
      warp_multiply<Half>(upper, a[0], b), warp_multiply<Half>(lower, a[1], b);
      x = {beyond_bf16(x.x), beyond_bf16(x.y), beyond_bf16(x.z), beyond_bf16(x.w)};
    }
  }
}

// A block of inputs is several tiles. Each row's chunks are ordered so that the rows that are read
// together cover every bank.
template <class Input>
__device__ inline void fetch(const Linear<f32>& p, Corner tile, u32 stage, u32 start) {
  constexpr int kSize = sizeof(Input);
  copy_tile<kOutputs, kThreads>(stage, p.values, tile.output, p.outputs, start, p.width);
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    copy_tile<kRows, kThreads, kSize>(stage + kValueBytes + i * kInputBytes,
                                      static_cast<const i8*>(p.input), tile.row, p.rows,
                                      start * kSize + i * kRowBytes, p.width * kSize);
  }
}

template <class Input>
__global__ void __launch_bounds__(kThreads, 2) ampere_floats(const Linear<f32> p) {
  using Half = Either<kSame<Input, f16>, f16, bf16>;
  constexpr int kSize = sizeof(Input), kStageBytes = kValueBytes + kSize * kInputBytes;
  const Corner tile(p, blockIdx.x);
  const u32 lane = threadIdx.x % kWarp, own_output = threadIdx.x - lane, stages = start_of_tiles();
  fetch<Input>(p, tile, stages, 0);

  // The most inputs of a block that always share a scale.
  const u32 span = p.groups == 1 ? kBlock : min(p.group & -p.group, kBlock);
  f32 totals[2][kFragments][4] = {};
#pragma unroll 1
  for (u32 start = 0; start < p.width; start += span) {
    const u32 stage = stages + start / kBlock % 2 * kStageBytes, next = start + kBlock;
    f32 scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = p.scale(tile.output + own_output + lane / 4 + 8 * i, start);
    }
    if (start % kBlock == 0) {
      finish_copies();
      __syncthreads();
      if (next < p.width) fetch<Input>(p, tile, stages + next / kBlock % 2 * kStageBytes, next);
    }

    f32 sums[2][kFragments][4] = {};
#pragma unroll 2
    for (u32 chunk = start % kBlock / 16; chunk < (start % kBlock + span) / 16; ++chunk) {
      const uint4 v = read_fragments(stage + chunk_offset(own_output + lane, chunk));
      const uint4 a[] = {{widen_pair<Half>(v.x, 0), widen_pair<Half>(v.y, 0),
                          widen_pair<Half>(v.x, 1), widen_pair<Half>(v.y, 1)},
                         {widen_pair<Half>(v.z, 0), widen_pair<Half>(v.w, 0),
                          widen_pair<Half>(v.z, 1), widen_pair<Half>(v.w, 1)}};
      const u32 byte = (16 * chunk + lane % 4 * 4) * kSize;
      const u32 inputs = stage + kValueBytes + byte / kRowBytes * kInputBytes +
                         chunk_offset<kSize>(lane / 4, byte / 16 % 8) + byte % 16;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        multiply<Input, Half>(sums[0][i], sums[1][i], a, inputs + 8 * i * kRowBytes);
      }
    }
    add_scaled(totals[0], sums[0], scales[0], scales[1]);
    add_scaled(totals[1], sums[1], scales[2], scales[3]);
  }
  store(p, totals[0], tile.output + own_output, tile.row);
  store(p, totals[1], tile.output + own_output + 16, tile.row);
}
