// ridgeline's C++ API: inline wrappers over the C ABI, which documents each operation. They throw
// ridgeline::Error.
#pragma once

#include <cstddef>
#include <stdexcept>

#include "ridgeline/ridgeline.h"

namespace ridgeline {

class Error : public std::runtime_error {
 public:
  Error(rl_status status, const char* message) : std::runtime_error(message), status_(status) {}
  rl_status status() const { return status_; }

 private:
  rl_status status_;
};

// The C structs, with their defaults and their size filled in.
struct Context : rl_context {
  Context() : rl_context{} { struct_size = sizeof(rl_context); }
};

struct LinearOptions : rl_linear_options {
  LinearOptions() : rl_linear_options{} { struct_size = sizeof(rl_linear_options); }
};

struct MatmulOptions : rl_matmul_options {
  MatmulOptions() : rl_matmul_options{} { struct_size = sizeof(rl_matmul_options); }
};

struct MoeOptions : rl_moe_options {
  MoeOptions() : rl_moe_options{} { struct_size = sizeof(rl_moe_options); }
};

struct AttentionOptions : rl_attention_options {
  AttentionOptions() : rl_attention_options{} { struct_size = sizeof(rl_attention_options); }
};

struct IndexerOptions : rl_indexer_options {
  IndexerOptions() : rl_indexer_options{} { struct_size = sizeof(rl_indexer_options); }
};

struct RopeOptions : rl_rope_options {
  RopeOptions() : rl_rope_options{} { struct_size = sizeof(rl_rope_options); }
};

struct RopeAndCacheOptions : rl_rope_and_cache_options {
  RopeAndCacheOptions() : rl_rope_and_cache_options{} { struct_size = sizeof(rl_rope_and_cache_options); }
};

struct AttentionDecodeOptions : rl_attention_decode_options {
  AttentionDecodeOptions() : rl_attention_decode_options{} {
    struct_size = sizeof(rl_attention_decode_options);
  }
};

struct RoutedMoeOptions : rl_routed_moe_options {
  RoutedMoeOptions() : rl_routed_moe_options{} { struct_size = sizeof(rl_routed_moe_options); }
};

struct RouteOptions : rl_route_options {
  RouteOptions() : rl_route_options{} { struct_size = sizeof(rl_route_options); }
};

struct SampleOptions : rl_sample_options {
  SampleOptions() : rl_sample_options{} { struct_size = sizeof(rl_sample_options); }
};

struct MlpOptions : rl_mlp_options {
  MlpOptions() : rl_mlp_options{} { struct_size = sizeof(rl_mlp_options); }
};

struct Conv2dOptions : rl_conv2d_options {
  Conv2dOptions() : rl_conv2d_options{} { struct_size = sizeof(rl_conv2d_options); }
};

struct Conv3dOptions : rl_conv3d_options {
  Conv3dOptions() : rl_conv3d_options{} { struct_size = sizeof(rl_conv3d_options); }
};

struct GroupNormOptions : rl_group_norm_options {
  GroupNormOptions() : rl_group_norm_options{} { struct_size = sizeof(rl_group_norm_options); }
};

struct RmsNormOptions : rl_rms_norm_options {
  RmsNormOptions() : rl_rms_norm_options{} { struct_size = sizeof(rl_rms_norm_options); }
};

struct RandomStream : rl_random_stream {
  RandomStream() : rl_random_stream{} { struct_size = sizeof(rl_random_stream); }
};

struct Quantization : rl_quantization {
  Quantization() : rl_quantization{} { struct_size = sizeof(rl_quantization); }
};

namespace detail {
inline void throw_unless_ok(rl_status status) {
  if (status != RL_OK) throw Error(status, rl_last_error());
}
}  // namespace detail

inline void linear(const Context& context, const DLTensor& out, const DLTensor& x, const DLTensor& weight,
                   const LinearOptions& options = {}) {
  detail::throw_unless_ok(rl_linear(&context, &out, &x, &weight, &options));
}

inline size_t linear_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                    const DLTensor& weight, const LinearOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_linear_workspace_size(&context, &out, &x, &weight, &options, &size));
  return size;
}

inline void grouped_linear(const Context& context, const DLTensor& out, const DLTensor& x,
                           const DLTensor& weight, const DLTensor& offsets,
                           const LinearOptions& options = {}) {
  detail::throw_unless_ok(rl_grouped_linear(&context, &out, &x, &weight, &offsets, &options));
}

inline size_t grouped_linear_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                            const DLTensor& weight, const DLTensor& offsets,
                                            const LinearOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(
      rl_grouped_linear_workspace_size(&context, &out, &x, &weight, &offsets, &options, &size));
  return size;
}

inline void moe(const Context& context, const DLTensor& out, const DLTensor& x, const DLTensor& w_gate_up,
                const DLTensor& w_down, const DLTensor& expert_ids, const DLTensor& expert_weights,
                const MoeOptions& options = {}) {
  detail::throw_unless_ok(
      rl_moe(&context, &out, &x, &w_gate_up, &w_down, &expert_ids, &expert_weights, &options));
}

inline size_t moe_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                 const DLTensor& w_gate_up, const DLTensor& w_down,
                                 const DLTensor& expert_ids, const DLTensor& expert_weights,
                                 const MoeOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_moe_workspace_size(&context, &out, &x, &w_gate_up, &w_down, &expert_ids,
                                                &expert_weights, &options, &size));
  return size;
}

inline void matmul(const Context& context, const DLTensor& out, const DLTensor& a, const DLTensor& b,
                   const MatmulOptions& options = {}) {
  detail::throw_unless_ok(rl_matmul(&context, &out, &a, &b, &options));
}

inline size_t matmul_workspace_size(const Context& context, const DLTensor& out, const DLTensor& a,
                                    const DLTensor& b, const MatmulOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_matmul_workspace_size(&context, &out, &a, &b, &options, &size));
  return size;
}

inline void addmm(const Context& context, const DLTensor& out, const DLTensor& c, const DLTensor& a,
                  const DLTensor& b, double alpha = 1, double beta = 1, const MatmulOptions& options = {}) {
  detail::throw_unless_ok(rl_addmm(&context, &out, &c, &a, &b, alpha, beta, &options));
}

inline size_t addmm_workspace_size(const Context& context, const DLTensor& out, const DLTensor& c,
                                   const DLTensor& a, const DLTensor& b, double alpha = 1, double beta = 1,
                                   const MatmulOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_addmm_workspace_size(&context, &out, &c, &a, &b, alpha, beta, &options, &size));
  return size;
}

inline void attention(const Context& context, const DLTensor& out, const DLTensor& q, const DLTensor& k,
                      const DLTensor& v, const DLTensor* mask = nullptr,
                      const AttentionOptions& options = {}) {
  detail::throw_unless_ok(rl_attention(&context, &out, &q, &k, &v, mask, &options));
}

inline size_t attention_workspace_size(const Context& context, const DLTensor& out, const DLTensor& q,
                                       const DLTensor& k, const DLTensor& v, const DLTensor* mask = nullptr,
                                       const AttentionOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_attention_workspace_size(&context, &out, &q, &k, &v, mask, &options, &size));
  return size;
}

inline void attention_varlen(const Context& context, const DLTensor& out, const DLTensor& q,
                             const DLTensor& k, const DLTensor& v, const DLTensor& cu_seqlens_q,
                             const DLTensor& cu_seqlens_k, const AttentionOptions& options = {}) {
  detail::throw_unless_ok(
      rl_attention_varlen(&context, &out, &q, &k, &v, &cu_seqlens_q, &cu_seqlens_k, &options));
}

inline size_t attention_varlen_workspace_size(const Context& context, const DLTensor& out, const DLTensor& q,
                                              const DLTensor& k, const DLTensor& v,
                                              const DLTensor& cu_seqlens_q, const DLTensor& cu_seqlens_k,
                                              const AttentionOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_attention_varlen_workspace_size(&context, &out, &q, &k, &v, &cu_seqlens_q,
                                                             &cu_seqlens_k, &options, &size));
  return size;
}

inline void attention_paged(const Context& context, const DLTensor& out, const DLTensor& q,
                            const DLTensor& k_cache, const DLTensor& v_cache, const DLTensor& page_table,
                            const DLTensor& kv_lengths, const DLTensor* cu_seqlens_q = nullptr,
                            const AttentionOptions& options = {}) {
  detail::throw_unless_ok(rl_attention_paged(&context, &out, &q, &k_cache, &v_cache, &page_table, &kv_lengths,
                                             cu_seqlens_q, &options));
}

inline size_t attention_paged_workspace_size(const Context& context, const DLTensor& out, const DLTensor& q,
                                             const DLTensor& k_cache, const DLTensor& v_cache,
                                             const DLTensor& page_table, const DLTensor& kv_lengths,
                                             const DLTensor* cu_seqlens_q = nullptr,
                                             const AttentionOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_attention_paged_workspace_size(
      &context, &out, &q, &k_cache, &v_cache, &page_table, &kv_lengths, cu_seqlens_q, &options, &size));
  return size;
}

inline void merge_attention(const Context& context, const DLTensor& out, const DLTensor& lse,
                            const DLTensor& a, const DLTensor& a_lse, const DLTensor& b,
                            const DLTensor& b_lse) {
  detail::throw_unless_ok(rl_merge_attention(&context, &out, &lse, &a, &a_lse, &b, &b_lse));
}

inline void indexer_logits(const Context& context, const DLTensor& out, const DLTensor& q, const DLTensor& k,
                           const DLTensor& weights, const DLTensor& starts, const DLTensor& ends,
                           const IndexerOptions& options = {}) {
  detail::throw_unless_ok(rl_indexer_logits(&context, &out, &q, &k, &weights, &starts, &ends, &options));
}

inline void indexer_logits_paged(const Context& context, const DLTensor& out, const DLTensor& q,
                                 const DLTensor& k_cache, const DLTensor& weights, const DLTensor& page_table,
                                 const DLTensor& kv_lengths, const IndexerOptions& options = {}) {
  detail::throw_unless_ok(
      rl_indexer_logits_paged(&context, &out, &q, &k_cache, &weights, &page_table, &kv_lengths, &options));
}

inline void rms_norm_linear(const Context& context, const DLTensor& out, const DLTensor& x,
                            const DLTensor& norm_weight, const DLTensor& weight, double eps,
                            double weight_offset, const LinearOptions& options = {}) {
  detail::throw_unless_ok(
      rl_rms_norm_linear(&context, &out, &x, &norm_weight, &weight, eps, weight_offset, &options));
}

inline size_t rms_norm_linear_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                             const DLTensor& norm_weight, const DLTensor& weight, double eps,
                                             double weight_offset, const LinearOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_rms_norm_linear_workspace_size(&context, &out, &x, &norm_weight, &weight, eps,
                                                            weight_offset, &options, &size));
  return size;
}

inline void rope(const Context& context, const DLTensor& out, const DLTensor& x, const DLTensor& cos,
                 const DLTensor& sin, const RopeOptions& options = {}) {
  detail::throw_unless_ok(rl_rope(&context, &out, &x, &cos, &sin, &options));
}

inline void rope_and_cache(const Context& context, const DLTensor& out, const DLTensor& q, const DLTensor& k,
                           const DLTensor& v, const DLTensor& cos, const DLTensor& sin,
                           const DLTensor& positions, const DLTensor& k_cache, const DLTensor& v_cache,
                           const DLTensor& slots, const RopeAndCacheOptions& options = {}) {
  detail::throw_unless_ok(rl_rope_and_cache(&context, &out, &q, &k, &v, &cos, &sin, &positions, &k_cache,
                                            &v_cache, &slots, &options));
}

inline void attention_decode(const Context& context, const DLTensor& out, const DLTensor& q,
                             const DLTensor& k, const DLTensor& v, const DLTensor& k_cache,
                             const DLTensor& v_cache, const DLTensor& page_table, const DLTensor& kv_lengths,
                             const AttentionDecodeOptions& options = {}) {
  detail::throw_unless_ok(rl_attention_decode(&context, &out, &q, &k, &v, &k_cache, &v_cache, &page_table,
                                              &kv_lengths, &options));
}

inline size_t attention_decode_workspace_size(const Context& context, const DLTensor& out, const DLTensor& q,
                                              const DLTensor& k, const DLTensor& v, const DLTensor& k_cache,
                                              const DLTensor& v_cache, const DLTensor& page_table,
                                              const DLTensor& kv_lengths,
                                              const AttentionDecodeOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_attention_decode_workspace_size(&context, &out, &q, &k, &v, &k_cache, &v_cache,
                                                             &page_table, &kv_lengths, &options, &size));
  return size;
}

inline void routed_moe(const Context& context, const DLTensor& out, const DLTensor& x,
                       const DLTensor& w_gate_up, const DLTensor& w_down, const DLTensor& logits,
                       int32_t top_k, const RoutedMoeOptions& options = {}) {
  detail::throw_unless_ok(rl_routed_moe(&context, &out, &x, &w_gate_up, &w_down, &logits, top_k, &options));
}

inline size_t routed_moe_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                        const DLTensor& w_gate_up, const DLTensor& w_down,
                                        const DLTensor& logits, int32_t top_k,
                                        const RoutedMoeOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(
      rl_routed_moe_workspace_size(&context, &out, &x, &w_gate_up, &w_down, &logits, top_k, &options, &size));
  return size;
}

inline void route(const Context& context, const DLTensor& ids, const DLTensor& weights,
                  const DLTensor& logits, int32_t top_k, const RouteOptions& options = {}) {
  detail::throw_unless_ok(rl_route(&context, &ids, &weights, &logits, top_k, &options));
}

inline void sample(const Context& context, const DLTensor& out, const DLTensor& logits, const DLTensor& key,
                   double temperature, int64_t top_k, double top_p, double min_p,
                   const SampleOptions& options = {}) {
  detail::throw_unless_ok(
      rl_sample(&context, &out, &logits, &key, temperature, top_k, top_p, min_p, &options));
}

inline size_t sample_workspace_size(const Context& context, const DLTensor& out, const DLTensor& logits,
                                    const DLTensor& key, double temperature, int64_t top_k, double top_p,
                                    double min_p, const SampleOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_sample_workspace_size(&context, &out, &logits, &key, temperature, top_k, top_p,
                                                   min_p, &options, &size));
  return size;
}

inline void mlp(const Context& context, const DLTensor& out, const DLTensor& x, const DLTensor& w1,
                const DLTensor& w2, const MlpOptions& options = {}) {
  detail::throw_unless_ok(rl_mlp(&context, &out, &x, &w1, &w2, &options));
}

inline size_t mlp_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                 const DLTensor& w1, const DLTensor& w2, const MlpOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_mlp_workspace_size(&context, &out, &x, &w1, &w2, &options, &size));
  return size;
}

inline void conv2d(const Context& context, const DLTensor& out, const DLTensor& x, const DLTensor& weight,
                   const Conv2dOptions& options = {}) {
  detail::throw_unless_ok(rl_conv2d(&context, &out, &x, &weight, &options));
}

inline size_t conv2d_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                    const DLTensor& weight, const Conv2dOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_conv2d_workspace_size(&context, &out, &x, &weight, &options, &size));
  return size;
}

inline void conv3d(const Context& context, const DLTensor& out, const DLTensor& x, const DLTensor& weight,
                   const Conv3dOptions& options = {}) {
  detail::throw_unless_ok(rl_conv3d(&context, &out, &x, &weight, &options));
}

inline size_t conv3d_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                    const DLTensor& weight, const Conv3dOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_conv3d_workspace_size(&context, &out, &x, &weight, &options, &size));
  return size;
}

inline void group_norm(const Context& context, const DLTensor& out, const DLTensor& x, int64_t num_groups,
                       double eps, const GroupNormOptions& options = {}) {
  detail::throw_unless_ok(rl_group_norm(&context, &out, &x, num_groups, eps, &options));
}

inline size_t group_norm_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                        int64_t num_groups, double eps,
                                        const GroupNormOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_group_norm_workspace_size(&context, &out, &x, num_groups, eps, &options, &size));
  return size;
}

inline void layer_norm(const Context& context, const DLTensor& out, const DLTensor& x, const DLTensor* weight,
                       const DLTensor* bias, double eps) {
  detail::throw_unless_ok(rl_layer_norm(&context, &out, &x, weight, bias, eps));
}

inline void rms_norm(const Context& context, const DLTensor& out, const DLTensor& x, double eps,
                     const RmsNormOptions& options = {}) {
  detail::throw_unless_ok(rl_rms_norm(&context, &out, &x, eps, &options));
}

inline size_t rms_norm_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                      double eps, const RmsNormOptions& options = {}) {
  size_t size = 0;
  detail::throw_unless_ok(rl_rms_norm_workspace_size(&context, &out, &x, eps, &options, &size));
  return size;
}

inline void quantize(const Context& context, const DLTensor& out, const Quantization& quantization,
                     const DLTensor& x) {
  detail::throw_unless_ok(rl_quantize(&context, &out, &quantization, &x));
}

inline size_t quantize_workspace_size(const Context& context, const DLTensor& out,
                                      const Quantization& quantization, const DLTensor& x) {
  size_t size = 0;
  detail::throw_unless_ok(rl_quantize_workspace_size(&context, &out, &quantization, &x, &size));
  return size;
}

inline void dequantize(const Context& context, const DLTensor& out, const DLTensor& data,
                       const Quantization& quantization) {
  detail::throw_unless_ok(rl_dequantize(&context, &out, &data, &quantization));
}

inline void fill(const Context& context, const DLTensor& out, double value) {
  detail::throw_unless_ok(rl_fill(&context, &out, value));
}

inline void sum(const Context& context, const DLTensor& out, const DLTensor& x,
                int32_t axis = RL_EVERY_AXIS) {
  detail::throw_unless_ok(rl_sum(&context, &out, &x, axis));
}

inline size_t sum_workspace_size(const Context& context, const DLTensor& out, const DLTensor& x,
                                 int32_t axis = RL_EVERY_AXIS) {
  size_t size = 0;
  detail::throw_unless_ok(rl_sum_workspace_size(&context, &out, &x, axis, &size));
  return size;
}

namespace random {

inline void split(const Context& context, const DLTensor& out, const RandomStream& stream) {
  detail::throw_unless_ok(rl_random_split(&context, &out, &stream));
}

inline void fold_in(const Context& context, const DLTensor& out, const RandomStream& stream) {
  detail::throw_unless_ok(rl_random_fold_in(&context, &out, &stream));
}

inline void bits(const Context& context, const DLTensor& out, const RandomStream& stream) {
  detail::throw_unless_ok(rl_random_bits(&context, &out, &stream));
}

inline void uniform(const Context& context, const DLTensor& out, const RandomStream& stream,
                    double minval = 0, double maxval = 1) {
  detail::throw_unless_ok(rl_random_uniform(&context, &out, &stream, minval, maxval));
}

inline void normal(const Context& context, const DLTensor& out, const RandomStream& stream) {
  detail::throw_unless_ok(rl_random_normal(&context, &out, &stream));
}

inline void bernoulli(const Context& context, const DLTensor& out, const RandomStream& stream,
                      double p = 0.5) {
  detail::throw_unless_ok(rl_random_bernoulli(&context, &out, &stream, p));
}

inline void normal_sum(const Context& context, const DLTensor& out, const RandomStream& stream,
                       int64_t count) {
  detail::throw_unless_ok(rl_random_normal_sum(&context, &out, &stream, count));
}

inline size_t normal_sum_workspace_size(const Context& context, const DLTensor& out,
                                        const RandomStream& stream, int64_t count) {
  size_t size = 0;
  detail::throw_unless_ok(rl_random_normal_sum_workspace_size(&context, &out, &stream, count, &size));
  return size;
}

}  // namespace random
}  // namespace ridgeline
