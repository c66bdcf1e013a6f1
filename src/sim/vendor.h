// The times of cuBLAS, cuDNN and PyTorch's own kernels. Constants are in microseconds or are shares of the
// device's rates, so those fitted on one card serve for another.
#pragma once

#include "sim/profile.h"

namespace ridgeline::sim {

struct GemmConstants {
  double launch;
  double tensor_share;
  double memory_share;
  double load_bytes;     // That reach an SM in a microsecond.
  double shortest_step;  // Over 64 of K.
  double tile_end;       // For a tile of 128 by 128.
  double split;          // Of adding up the parts of a split K.
  double whole_waves;    // 1 if a partly full wave takes as long as a full one.
  double overlap;        // The exponent by which arithmetic and memory time combine.
  double strided;        // Added to the launch of a convolution with a stride.
};

struct AttentionConstants {
  double launch;
  double tensor_share;
  double memory_share;
  double softmax;  // Of 128 by 128 scores.
  double tile_end;
  double result_end;       // And for 128 by 128 results.
  double wide_result_end;  // The same, where heads are larger than that.
  double whole_waves;
  double lone_tile;     // How much longer a tile takes if nothing covers its waits.
  double causal_extra;  // In heights of a tile, of keys.
  double causal_tail;   // The share of the longest tile that is left when the others have ended.
  double split;
  double overlap;
  // Factors of a step's time.
  double few_queries;
  double wide_heads;
  double padded_heads;
  double ragged_keys;
};

// What a mask adds to 128 by 128 scores.
struct MaskConstants {
  double aligned;
  double misaligned;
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
  GemmConstants linear;
  GemmConstants linear_fp32;
  GemmConstants conv_1x1;
  GemmConstants conv_3x3;
  GemmConstants conv_few_channels;
  PassConstants depthwise;    // Its values are multiplications.
  PassConstants conv_layout;  // The copies to and from channels-last.
  AttentionConstants cudnn;
  AttentionConstants flash2;
  MaskConstants mask;
  std::array<PassConstants, kAccessNames.size()> elementwise;
  RowConstants reduction;
  RowConstants softmax;
  RowConstants row_norm;
  RowConstants group_norm;
  PassConstants batch_norm;
  RowConstants batch_norm_planes;
};

double vendor_microseconds(const Work& work, const Profile& device, const VendorConstants& constants);

}  // namespace ridgeline::sim
