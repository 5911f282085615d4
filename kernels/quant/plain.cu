// The layer without tensor cores, for any input and any groups. Weights are scaled in registers.
//
// A block of threads takes 32 outputs and a few rows, which pass through shared memory a section at
// a time.
#include "encode/count.cuh"
#include "quant/linear.cuh"

using namespace layout::int8_plain;

constexpr int kOwnOutputs = kOutputs * kWarp / kThreads;
constexpr int kUnit = kSection / kWarp;

// Part i of a lane's unit is at [i][lane]. The padding spreads the writes over the banks.
template <class Real>
using Staged = Vector<Real, 4>[kUnit / 4][kWarp + 2];

template <class Input, class Real, int Rows>
__device__ void stage(const Linear<Real>& p, Staged<Real> (&staged)[Rows], u32 first_row,
                      u32 start) {
  constexpr int kParts = kSection / 4, kAtOnce = kThreads / kParts;
  constexpr int kRounds = (Rows + kAtOnce - 1) / kAtOnce;
  const u32 part = threadIdx.x % kParts, position = start + 4 * part, own = threadIdx.x / kParts;
  if (own >= Rows) return;
  Pack<Input, 4> inputs[kRounds];
  Real thresholds[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const u32 row = first_row + own + i * kAtOnce;
    const Input* address = static_cast<const Input*>(p.input) + i64(row) * p.width + position;
    inputs[i] = Pack<Input, 4>::read(address, row < p.rows ? i32(p.width - position) : 0);
    thresholds[i] = p.threshold(row);
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const Careful<Real> rounder{thresholds[i], Real(p.limit)};
    Vector<Real, 4> four;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const Real value = as<Real>(inputs[i].get(k));
      four.values[k] =
          kIsFloat<Input> && p.thresholds ? rounder.template count<Real>(value) : value;
    }
    staged[own + i * kAtOnce][part % 4][part / 4] = four;
  }
}

// Puts the byte in the last bits of 2^23, which is quicker than a conversion.
__device__ inline f32 byte_to_float(u32 word, int byte) {
  return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + byte)) -
         (0x1p23f + 128);
}

template <class Real>
__device__ void store_one(const Linear<Real>& p, Real total, u32 output, u32 row) {
  const Real value = total * p.threshold(row) + p.bias_of(output);
  const i64 at = i64(row) * p.outputs + output;
  if (p.format == Format::kReal) static_cast<Real*>(p.result)[at] = value;
  if (p.format == Format::kF16) static_cast<f16*>(p.result)[at] = nearest<f16>(value);
  if (p.format == Format::kBf16) static_cast<bf16*>(p.result)[at] = nearest<bf16>(value);
}

// Stores the rows that have a bit in `wanted`.
template <class Input, int Rows, class Real>
__device__ void multiply(const Linear<Real>& p, u32 first_output, u32 first_row, u32 wanted) {
  __shared__ Staged<Real> staged[Rows];
  const u32 lane = threadIdx.x % kWarp, output = first_output + threadIdx.x / kWarp * kOwnOutputs;
  const bool unit_has_one_scale = p.group % kUnit == 0 || p.groups == 1;

  Real totals[Rows][kOwnOutputs] = {};
#pragma unroll 1
  for (u32 start = 0; start < p.width; start += kSection) {
    const u32 position = start + lane * kUnit;
    Pack<i8, kUnit> values[kOwnOutputs];
    Real scales[kOwnOutputs];
#pragma unroll
    for (int o = 0; o < kOwnOutputs; ++o) {
      values[o] = Pack<i8, kUnit>::read(p.values + i64(output + o) * p.width + position,
                                        output + o < p.outputs ? i32(p.width - position) : 0);
      scales[o] = p.scale(output + o, position);
    }
    __syncthreads();
    stage<Input>(p, staged, first_row, start);
    __syncthreads();

#pragma unroll
    for (int part = 0; part < kUnit / 4; ++part) {
      Real weights[kOwnOutputs][4];
#pragma unroll
      for (int i = 0; i < 4 * kOwnOutputs; ++i) weights[i / 4][i % 4] = scales[i / 4];
      if (!unit_has_one_scale) {
#pragma unroll
        for (int i = 0; i < 4 * kOwnOutputs; ++i) {
          weights[i / 4][i % 4] = p.scale(output + i / 4, position + 4 * part + i % 4);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kOwnOutputs; ++i) {
        weights[i / 4][i % 4] *= byte_to_float(values[i / 4].words[part], i % 4);
      }
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const Vector<Real, 4> inputs = staged[row][part][lane];
#pragma unroll
        for (int i = 0; i < 4 * kOwnOutputs; ++i) {
          totals[row][i / 4] += weights[i / 4][i % 4] * inputs.values[i % 4];
        }
      }
    }
  }

  Real own = 0;
#pragma unroll
  for (int i = 0; i < Rows * kOwnOutputs; ++i) {
    const Real total = sum_of_lanes(totals[i / kOwnOutputs][i % kOwnOutputs]);
    if (lane == i) own = total;
  }
  const u32 row = lane / kOwnOutputs, o = lane % kOwnOutputs;
  if ((wanted >> row & 1) && first_row + row < p.rows && output + o < p.outputs) {
    store_one(p, own, output + o, first_row + row);
  }
}

template <class Input, class Real, int Rows>
__global__ void __launch_bounds__(kThreads) plain(const Linear<Real> p) {
  const u32 across = pieces(p.rows, Rows);
  multiply<Input, Rows>(p, blockIdx.x / across * kOutputs, blockIdx.x % across * Rows,
                        (1 << Rows) - 1);
}

// Each thread looks at one row's flags, and the block nearly always ends there. The flags are whole
// before the kernel ahead of this one lets it start.
template <class Input>
__global__ void __launch_bounds__(kThreads) redo_large_rows(const Linear<f32> p) {
  const u32 ranges = pieces(p.rows, kThreads), first_row = blockIdx.x % ranges * kThreads;
  u32 flags = 0;
#pragma unroll 8
  for (u32 section = 0; section < pieces(p.width, kSection); ++section) {
    const u32 row = first_row + threadIdx.x;
    flags |= read_if(row < p.rows, p.flags + i64(section) * p.flagged_rows + row);
  }
  __shared__ u32 large[kThreads / kWarp];
  const u32 of_warp = __ballot_sync(kAllLanes, flags & kTooLarge);
  if (threadIdx.x % kWarp == 0) large[threadIdx.x / kWarp] = of_warp;
  wait_for_earlier_kernel();
  if (!__syncthreads_or(of_warp)) return;

  const u32 stride = gridDim.x / ranges * kOutputs;
  for (u32 output = blockIdx.x / ranges * kOutputs; output < p.outputs; output += stride) {
#pragma unroll 1
    for (u32 row = 0; row < kThreads; row += 8) {
      const u32 wanted = large[row / kWarp] >> row % kWarp & 0xff;
      if (wanted) multiply<Input, 8>(p, output, first_row + row, wanted);
    }
  }
}
