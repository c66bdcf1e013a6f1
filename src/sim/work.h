// One operation of a workload, as eager PyTorch would launch it, and what it costs on any device.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ridgeline::sim {

// The kinds from kSoftmax on are called passes: they are memory-bound, and do little arithmetic.
enum class Kind : uint8_t {
  kUnknown,   // An operation with no rule, of which only the sizes of its arrays are known.
  kTransfer,  // A copy between the host and the device, whose time comes from a trace.
  kLinear,
  kConv,
  kAttention,
  kSoftmax,
  kRowNorm,
  kGroupNorm,
  kBatchNorm,
  kReduction,
  kElementwise,
  kCopy  // Changes only the layout.
};
inline constexpr std::array<std::string_view, 12> kKindNames = {
    "unknown",  "transfer",   "linear",     "conv",      "attention",   "softmax",
    "row_norm", "group_norm", "batch_norm", "reduction", "elementwise", "copy"};

// What an elementwise pass could be in the epilogue of the operation before it. A copy is
// kIdentity if other strides would make it needless, and kPadding if it only surrounds an array with a
// constant. kDoubling repeats each pixel along both sides. kExperts marks a GEMM whose batch is a mixture's
// experts.
enum class Role : uint8_t {
  kNone,
  kBias,
  kResidual,
  kActivation,
  kGate,
  kIdentity,
  kPadding,
  kDoubling,
  kExperts
};
inline constexpr std::array<std::string_view, 9> kRoleNames = {
    "none", "bias", "residual", "activation", "gate", "identity", "padding", "doubling", "experts"};

// How an elementwise pass accesses memory. PyTorch has a kernel for each, and their speeds differ
// severalfold. An indexed pass works out each value's address by division, and a windowed one reads several
// values for each result.
enum class Access : uint8_t { kDense, kStrided, kCast, kTransposed, kIndexed, kWindowed, kTranscendental };
inline constexpr std::array<std::string_view, 7> kAccessNames = {
    "dense", "strided", "cast", "transposed", "indexed", "windowed", "transcendental"};

// Where PyTorch has several kernels for a kind of pass, the one that runs, unless it is the usual one.
enum class Variant : uint8_t {
  kUsual,
  kSoftmaxInRegisters,
  kSoftmaxInMemory,
  kScalarLayerNorm,
  kRmsNorm,
  kReductionAcrossRows,
  kBroadcastCast,
  kNarrowTranspose,
  kScalarConcatenation,
  kUpsampling,
  kUpsamplingPlanes,
  kTransposingConcatenation
};
inline constexpr std::array<std::string_view, 12> kVariantNames = {"usual",
                                                                   "softmax_in_registers",
                                                                   "softmax_in_memory",
                                                                   "scalar_layer_norm",
                                                                   "rms_norm",
                                                                   "reduction_across_rows",
                                                                   "broadcast_cast",
                                                                   "narrow_transpose",
                                                                   "scalar_concatenation",
                                                                   "upsampling",
                                                                   "upsampling_planes",
                                                                   "transposing_concatenation"};

// Every size is positive.
struct Work {
  Kind kind = Kind::kUnknown;
  Role role = Role::kNone;
  Access access = Access::kDense;
  Variant variant = Variant::kUsual;
  int64_t value_bytes = 2;
  int64_t batch = 1;  // An elementwise pass launches a kernel for each.
  // For a GEMM these are M, N and K, and for attention the queries, the keys and head_dim. For a pass, `rows`
  // and `columns` give its results, as rows that it treats together. For a convolution, `columns` is the
  // filters and `k` the input channels, both over all groups.
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t k = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t height = 1;
  int64_t width = 1;
  int64_t out_height = 1;
  int64_t out_width = 1;
  int64_t filter_size_d = 1;  // Over frames, each of which counts as an image of the batch.
  int64_t filter_size_h = 1;
  int64_t filter_size_w = 1;
  int64_t stride = 1;
  int64_t groups = 1;
  int64_t moved_bytes = 1;  // The bytes that a pass reads and writes.
  bool causal = false;
  bool cross = false;   // The keys come from another sequence.
  bool flash2 = false;  // The vendor's kernel is FlashAttention-2, and not cuDNN's.
  bool tf32 = false;
  bool float16 = false;
  bool misaligned = false;    // For attention, this says that the mask is misaligned.
  bool odd = false;           // A misaligned GEMM's rows are not even aligned to two values.
  bool older_kernel = false;  // An older cuBLAS ran the GEMM on Hopper with a kernel for Ampere.
  bool masked = false;
  bool planes = false;  // The images are NCHW, not channels-last.

  bool is_modelled() const { return kind > Kind::kTransfer; }
  bool is_pass() const { return kind >= Kind::kSoftmax; }
  bool on_tensor_cores() const { return !is_pass() && (value_bytes < 4 || tf32); }

  bool is_depthwise() const { return groups > 1 && groups == k; }
  bool has_few_channels() const { return k < 8; }

  double filter_volume() const;
  double results() const;
  double scores() const;  // The attention scores that are not masked out.
  double flops() const;   // For attention, only those of its two matmuls.
  double bytes() const;   // Counts each operand once.
};

enum class Class : uint8_t {
  kConv3x3,  // Also any larger filter.
  kConv1x1,
  kSelfAttention,
  kCrossAttention,
  kOtherGemm,
  kSoftmax,
  kNormalization,
  kElementwise,
  kTranspose,
  kTransfer,
  kUnknown
};
inline constexpr std::array<std::string_view, 11> kClassNames = {"conv_3x3",
                                                                 "conv_1x1",
                                                                 "self_attention_gemm",
                                                                 "cross_attention_gemm",
                                                                 "other_gemm",
                                                                 "softmax",
                                                                 "normalization",
                                                                 "elementwise",
                                                                 "transpose",
                                                                 "transfer",
                                                                 "unknown"};

Class class_of(const Work& work);

// These FLOP counts reproduce Philip Turner's tables.
inline constexpr double kFlopsPerScore = 10;
inline constexpr double kFlopsPerNormalised = 4;

}  // namespace ridgeline::sim
