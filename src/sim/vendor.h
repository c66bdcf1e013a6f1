// A performance model of cuBLAS, cuDNN and PyTorch's own kernels. Its constants are in microseconds or are
// fractions of the device's rates, so those fitted on one card serve for another.
#pragma once

#include "sim/profile.h"

namespace ridgeline::sim {

struct GemmConstants {
  double launch;
  double tensor_share;
  double memory_share;
  double load_bytes;     // The bytes that reach an SM in a microsecond.
  double shortest_step;  // The least time of a mainloop step over 64 of K.
  double tile_end;       // The time at the end of a tile of 128 by 128.
  double split;          // The time of a split-K reduction.
  double whole_waves;    // 1 if a partly full wave takes as long as a full one.
  double overlap;        // The exponent by which arithmetic and memory time combine.
  double later_ends;     // The share of tile_end that the next tile does not hide.
  double strided;        // Added to the launch of a convolution with a stride.
};

struct AttentionConstants {
  double launch;
  double tensor_share;
  double memory_share;
  double softmax;  // The time of the softmax of 128 by 128 scores.
  double tile_end;
  double result_end;       // Added to tile_end for each 128 by 128 results.
  double wide_result_end;  // Replaces result_end where head_dim is over 128.
  double whole_waves;
  double lone_tile;     // How much longer a tile takes if no other tile hides its latencies.
  double causal_extra;  // The extra keys that a causal tile visits, in multiples of its height.
  double causal_tail;   // The share of the longest tile that is left when the others have ended.
  double split;
  double overlap;
  // These four multiply the time of a step.
  double few_queries;
  double wide_heads;
  double padded_heads;
  double ragged_keys;
};

// The time that a mask adds to 128 by 128 scores.
struct MaskConstants {
  double aligned;
  double misaligned;
};

struct PassConstants {
  double launch;
  double memory_share;
  double cached_bytes;  // The bytes that an SM moves in a microsecond, for arrays that fit in L2.
  double values;        // The values that an SM processes in a microsecond.
};

// The constants of a pass in which each row goes to one thread block.
struct RowConstants {
  PassConstants pass;
  double row_values;         // The values that one block processes in a microsecond.
  double cached_row_values;  // The same, for arrays that fit in L2.
  double row;                // The fixed time of a row on one SM.
};

struct VendorConstants {
  GemmConstants linear;
  GemmConstants linear_fp32;
  GemmConstants conv_1x1;
  GemmConstants conv_3x3;
  GemmConstants conv_few_channels;
  PassConstants depthwise;    // Its `values` counts multiplications.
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
  GemmConstants linear_batched;  // For narrow matrices, as in attention.
  GemmConstants linear_tall;     // For many rows and a small weight.
  // cuBLAS falls back to kernels for older cards on rows that TMA cannot address, and to older ones still on
  // odd rows.
  GemmConstants linear_misaligned;
  GemmConstants linear_odd;
  GemmConstants conv_3d_narrow;  // cuDNN does the same where channels do not fill its steps.
  std::array<RowConstants, kVariantNames.size() - 1> variants;
};

double vendor_microseconds(const Work& work, const Profile& device, const VendorConstants& constants);

}  // namespace ridgeline::sim
