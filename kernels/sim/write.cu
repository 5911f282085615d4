// Copies words from the host as a kernel's parameter, which a CUDA graph keeps a copy of.
#include "types.cuh"

struct Words {
  u64* to;
  u64 count;
  u64 words[layout::engine::kWrittenWords];
};

__global__ void write_words(const __grid_constant__ Words p) {
  if (threadIdx.x < p.count) p.to[threadIdx.x] = p.words[threadIdx.x];
}
