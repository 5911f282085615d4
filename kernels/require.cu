// Tells the host if any of some bools is false.
#include "pack.cuh"

using namespace layout::require;

struct Require {
  const u8* conditions;
  i64 count;
  u32* refused;
};

__global__ void require(const Require p) {
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * kUnit, left = p.count - first;
  const auto conditions = Pack<u8, kUnit>::read(p.conditions + first, left);
  bool holds = true;
#pragma unroll
  for (int k = 0; k < kUnit; ++k) holds &= k >= left || conditions.get(k) != 0;
  if (!holds) *p.refused = 1;
}
