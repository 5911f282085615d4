// Counts, or floats rounded to counts, into low bytes, high bytes and flags. A block takes a row.
#include "encode/count.cuh"
#include "encode/threshold.cuh"
#include "quant/linear.cuh"

constexpr int kUnit = kSection / kWarp;

template <class Input, class Real>
struct Row {
  const Input* input;
  Real threshold = 1, largest = 0;

  __device__ explicit Row(const Linear<Real>& p)
      : input(static_cast<const Input*>(p.input) + i64(blockIdx.x) * p.width) {
    if constexpr (kIsFloat<Input>) {
      Share<Input, Real> share(input, p.width, p.team, threadIdx.x % p.team);
      threshold = share.threshold(p.width, __ldg(p.k), p.limit, 1e-5);
      largest = share.magnitudes.largest;
      if (threadIdx.x == 0) p.thresholds[blockIdx.x] = threshold;
    }
  }

  __device__ Pack<i32, kUnit> to_counts(const Pack<Input, kUnit>& values, Real limit) const {
    if constexpr (kIsFloat<Input>) {
      if (are_ordinary(largest, threshold))
        return count_pack<i32>(Ordinary<Real>(threshold), values);
      return count_pack<i32>(Careful<Real>{threshold, limit}, values);
    } else {
      Pack<i32, kUnit> counts;
#pragma unroll
      for (int i = 0; i < kUnit; ++i) counts.set(i, values.get(i));
      return counts;
    }
  }
};

// For `plain`, which rounds as it reads.
template <class Input, class Real>
__global__ void __launch_bounds__(1024) find_thresholds(const Linear<Real> p) {
  Row<Input, Real>{p};
}

template <class Input>
__global__ void __launch_bounds__(1024) split(const Linear<f32> p) {
  let_next_kernel_start();
  const Row<Input, f32> own(p);
  const u32 row = blockIdx.x, lane = threadIdx.x % kWarp, sections = pieces(p.width, kSection);
#pragma unroll 1
  for (u32 section = threadIdx.x / kWarp; section < sections; section += blockDim.x / kWarp) {
    const u32 position = section * kSection + lane * kUnit;
    const i32 left = p.width - position;
    const auto counts =
        own.to_counts(Pack<Input, kUnit>::read(own.input + position, left), p.limit);

    Pack<i8, kUnit> low{}, high{};
    u32 high_bits = 0, excess = 0;
#pragma unroll
    for (int i = 0; i < kUnit; ++i) {
      // The low byte is signed, so it borrows from the high one.
      const u32 lifted = counts.words[i] + 0x80;
      low.set(i, counts.words[i]), high.set(i, lifted >> 8);
      high_bits |= lifted, excess |= lifted + 0x8000;
    }
    const i64 first = i64(row) * p.width + position;
    low.write(p.low + first, left), high.write(p.high + first, left);

    u32 flag = u32(high_bits > 0xff) << lane * kUnit / kBlock | (excess > 0xffff ? kTooLarge : 0);
    flag = or_of_lanes(flag);
    // The last row also clears the padding.
    if (lane < (row + 1 == p.rows ? p.flagged_rows - row : 1)) {
      p.flags[i64(section) * p.flagged_rows + row + lane] = lane == 0 ? flag : 0;
    }
  }
}
