// What the Hopper kernels of the layer share. Each warp has 16 outputs of a tile.
#pragma once

#include "quant/linear.cuh"
#include "tensor/hopper.cuh"

struct Hopper {
  TileMap values, low, high;  // floats are in place of the low bytes
  Linear<f32> linear;
  u32 tile_outputs;  // these two are constants in hopper_tiles
  u32 slots;
};
