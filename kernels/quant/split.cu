// Counts, or floats rounded to counts, into low bytes, high bytes and marks. A warp takes a
// section.
#include "encode/count.cuh"
#include "quant/linear.cuh"

constexpr int kUnit = kSection / kWarp;

template <class Input>
__device__ Pack<i32, kUnit> to_counts(const Linear<f32>& p, const Pack<Input, kUnit>& input,
                                      u32 row) {
  if constexpr (kIsFloat<Input>) {
    const f32 threshold = __ldg(p.thresholds + row);
    f32 largest = 0;
#pragma unroll
    for (int i = 0; i < kUnit; ++i) largest = fmax(largest, fabs(as<f32>(input.get(i))));
    if (are_ordinary(largest, threshold)) return count_pack<i32>(Ordinary<f32>(threshold), input);
    return count_pack<i32>(Careful<f32>{threshold, f32(p.limit)}, input);
  } else {
    Pack<i32, kUnit> counts;
#pragma unroll
    for (int i = 0; i < kUnit; ++i) counts.set(i, input.get(i));
    return counts;
  }
}

template <class Input>
__global__ void __launch_bounds__(256) split(const Linear<f32> p) {
  i64 section = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  const i64 row = split_off_row(section, pieces(p.width, kSection));
  if (row >= p.rows) return;
  const u32 lane = threadIdx.x % kWarp, position = section * kSection + lane * kUnit;
  const i64 first = row * p.width + position;
  const i32 left = p.width - position;
  const auto input = Pack<Input, kUnit>::read(static_cast<const Input*>(p.input) + first, left);
  const Pack<i32, kUnit> counts = to_counts(p, input, row);

  Pack<i8, kUnit> low{}, high{};
  u32 high_bits = 0, excess = 0;
#pragma unroll
  for (int i = 0; i < kUnit; ++i) {
    // The low byte is signed, so it borrows from the high one.
    const u32 lifted = counts.words[i] + 0x80;
    low.set(i, counts.words[i]), high.set(i, lifted >> 8);
    high_bits |= lifted, excess |= lifted + 0x8000;
  }
  low.write(p.low + first, left), high.write(p.high + first, left);

  const u32 mark = __reduce_or_sync(kAllLanes, u32(high_bits > 0xff) << lane * kUnit / kBlock |
                                                   (excess > 0xffff ? kTooLarge : 0));
  // The last row also clears the padding.
  if (lane < (row + 1 == p.rows ? p.marked_rows - row : 1)) {
    p.marks[section * p.marked_rows + row + lane] = lane == 0 ? mark : 0;
  }
}
