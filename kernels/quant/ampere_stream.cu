// The layer for few rows, at the speed of memory: weights go straight to the tensor cores'
// registers.
//
// A block of threads takes 32 outputs, and its warps share the width. A lane reads neighbouring
// bytes, not those that the instruction assigns it; the sum is the same, as both sides are read
// alike.
#include "quant/linear.cuh"
#include "tensor/ampere.cuh"

constexpr int kHalves = layout::ampere_stream::kOutputs / 16;

// A lane's quarter of a block of one row. Spans of 32 serve any width; others need whole chunks.
template <int Span>
struct Quarter {
  static constexpr int kPiece = Span == 32 ? 8 : 16;
  u32 words[kBlock / 16];

  __device__ static Quarter read(const i8* matrix, u32 row, u32 rows, u32 start, u32 width) {
    Quarter quarter;
#pragma unroll
    for (int i = 0; i < kBlock / 4 / kPiece; ++i) {
      const u32 position = start + (4 * i + threadIdx.x % 4) * kPiece;
      const i8* address = matrix + i64(row) * width + position;
      const i32 left = row < rows ? width - position : 0;
      u32* const piece = quarter.words + i * kPiece / 4;
      if (Span > 32 || width % kPiece == 0) {
        const auto bits = read_written_if(
            left > 0, reinterpret_cast<const typename Word<kPiece>::Type*>(address));
        memcpy(piece, &bits, kPiece);
      } else {
        Pack<i8, kPiece> bytes{};
#pragma unroll
        for (int k = 0; k < kPiece; ++k) bytes.set(k, read_written_if(k < left, address + k));
        memcpy(piece, &bytes, kPiece);
      }
    }
    return quarter;
  }
};

// A lane's part of a block, for its four outputs.
template <int Span>
struct Weights {
  Quarter<Span> values[2 * kHalves];
  f32 scales[kBlock / Span][2 * kHalves];

  __device__ Weights(const Linear<f32>& p, u32 output, u32 start) {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      values[i] = Quarter<Span>::read(p.values, output + 8 * i, p.outputs, start, p.width);
#pragma unroll
      for (int span = 0; span < kBlock / Span; ++span) {
        scales[span][i] = p.scale(output + 8 * i, start + span * Span);
      }
    }
  }
};

template <int Span, int Fragments>
__device__ inline void multiply(i32 (&sums)[kHalves][Fragments][4], const Weights<Span>& weights,
                                const Quarter<Span>& counts, int fragment, int span) {
#pragma unroll
  for (int w = span * Span / 16; w < (span + 1) * Span / 16; w += 2) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const u32 *upper = weights.values[2 * half].words,
                *lower = weights.values[2 * half + 1].words;
      warp_multiply(sums[half][fragment], upper[w], lower[w], upper[w + 1], lower[w + 1],
                    counts.words[w], counts.words[w + 1]);
    }
  }
}

// `Span` counts share a scale, and a fragment is eight rows.
template <int Span, int Fragments>
__global__ void __launch_bounds__(Fragments > 2 ? 256 : 512) ampere_stream(const Linear<f32> p) {
  const Tile<16 * kHalves, 8 * Fragments> tile(p, blockIdx.x);
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const u32 output = tile.output + lane / 4, row = tile.row + lane / 4;
  using Bytes = Quarter<Span>;
  wait_for_counts(p);

  f32 totals[kHalves][Fragments][4] = {};
#pragma unroll 1
  for (u32 start = warp * kBlock; start < p.width; start += warps * kBlock) {
    const Weights<Span> weights(p, output, start);
    Bytes low[Fragments];
#pragma unroll
    for (int i = 0; i < Fragments; ++i)
      low[i] = Bytes::read(p.low, row + 8 * i, p.rows, start, p.width);
    const u32 flags = p.read_flags(tile.row, 8 * Fragments, start / kSection);
    const bool has_high = blocks_with_high_bytes(flags) >> start % kSection / kBlock & 1;

#pragma unroll
    for (int span = 0; span < kBlock / Span; ++span) {
      i32 sums[kHalves][Fragments][4] = {};
      if (has_high) {
#pragma unroll
        for (int i = 0; i < Fragments; ++i) {
          multiply(sums, weights, Bytes::read(p.high, row + 8 * i, p.rows, start, p.width), i,
                   span);
        }
#pragma unroll
        for (int half = 0; half < kHalves; ++half) shift_by_a_byte(sums[half]);
      }
#pragma unroll
      for (int i = 0; i < Fragments; ++i) multiply(sums, weights, low[i], i, span);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const f32* scales = weights.scales[span] + 2 * half;
        add_scaled(totals[half], sums[half], scales[0], scales[1]);
      }
    }
  }

  constexpr int kParts = kHalves * Fragments;
  extern __shared__ float4 partial[];  // [warps, kParts, kWarp]
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const f32* own = totals[part / Fragments][part % Fragments];
    partial[(warp * kParts + part) * kWarp + lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  for (u32 part = warp; part < kParts; part += warps) {
    f32 total[1][4] = {};
    for (u32 other = 0; other < warps; ++other) {
      const float4 added = partial[(other * kParts + part) * kWarp + lane];
      total[0][0] += added.x, total[0][1] += added.y, total[0][2] += added.z,
          total[0][3] += added.w;
    }
    store(p, total, tile.output + part / Fragments * 16, tile.row + part % Fragments * 8);
  }
}
