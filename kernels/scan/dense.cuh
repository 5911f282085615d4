// What both kernels of a recurrence through dense matrices take.
#pragma once
#include "scan/arrays.cuh"

using namespace layout::dense_scan;

struct Dense {
  Arrays scan;
  const f32* matrices[layout::scan::kMostTransfers];
  u32* exchange;    // zeros at the start
  u32* is_crowded;  // whether `spiking` has given up, or null if it was not tried
  u32 most_spikes;  // of a sample in a mean step, for `spiking` to pay
};
