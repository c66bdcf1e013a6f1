// The times of cuBLAS, cuDNN and PyTorch's own kernels. Constants are in microseconds or are shares of the
// device's rates, so those fitted on one card serve for another.
#pragma once

#include "sim/profile.h"

namespace ridgeline::sim {

struct ProductConstants {
  double launch;
  double tensor_share;
  double memory_share;
  double feed_bytes;     // That reach an SM in a microsecond.
  double shortest_step;  // Over 64 of K.
  double tile_end;       // For a tile of 128 by 128.
  double split;          // Of adding up the parts of a split K.
  double whole_waves;    // 1 if a partly full wave takes as long as a full one.
  double overlap;        // The exponent by which arithmetic and memory time combine.
};

struct AttentionConstants {
  double launch;
  double tensor_share;
  double memory_share;
  double softmax;   // Of 128 by 128 scores.
  double tile_end;  // For a head of 128.
  double whole_waves;
  double causal_extra;   // In blocks of keys, for each tile.
  double head_multiple;  // From 0, where any head size is as good, to 1, where it is rounded up to 64.
};

struct PassConstants {
  double launch;
  double memory_share;
  double cached_bytes;  // For each SM and microsecond, of arrays that fit in L2.
  double values;        // The same.
};

// Of a pass in which a block takes each row.
struct RowConstants {
  PassConstants pass;
  double row_values;  // That one block gets through in a microsecond.
  double row;         // On one SM.
};

struct VendorConstants {
  ProductConstants linear;
  ProductConstants conv_1x1;
  ProductConstants conv_3x3;
  AttentionConstants cudnn;
  AttentionConstants flash2;
  std::array<PassConstants, kAccessNames.size()> elementwise;
  RowConstants reduction;
  RowConstants row_norm;
  RowConstants group_norm;
  PassConstants batch_norm;
};

double vendor_microseconds(const Work& work, const Profile& device, const VendorConstants& constants);

}  // namespace ridgeline::sim
