// Turns a batch, where no other kernel does so on its way.
#include "overlap.cuh"
#include "sparse/sums.cuh"
#include "sparse/turn.cuh"

constexpr int kThreads = 256;  // also in src/ops/sparse/turn.rs

struct TurnAlone {
  Spikes spikes;
  Gate gate;
  Turn turn;
};

template <class Sum>
__global__ void __launch_bounds__(kThreads) turn(const TurnAlone p) {
  let_next_kernel_start();
  if (p.gate.is_open<Sum>(p.spikes)) p.turn.write<Sum>(p.spikes);
}
