// The C ABI's entries for attention.
#include <cmath>

#include "dispatch/c_call.h"

namespace ridgeline {
namespace {

constexpr size_t kFirstOptionsSize = offsetof(rl_attention_options, softcap) + sizeof(double);

struct Heads {
  const DLTensor* out;
  const DLTensor* q;
  const DLTensor* k;
  const DLTensor* v;
  const rl_attention_options* options;
};

// `own` are the inputs that follow the sinks in the operation's schema.
template <class... Arrays>
rl_status call(const Operation& operation, const Request& request, const Heads& heads, const Arrays*... own) {
  return guarded(operation, [&] {
    const rl_attention_options options = read_versioned("options", heads.options, kFirstOptionsSize);
    if (options.has_scale != 0 && std::isinf(options.scale))
      fail(Failure::kInvalidValue, "scale is ", options.scale, ", but must be finite in float32");
    const auto side = [&](int64_t keys) { return options.has_window != 0 ? static_cast<double>(keys) : -1; };
    execute(operation, request, {heads.out}, {{heads.q}, {heads.k}, {heads.v}, {options.sinks}, {own}...},
            {{{static_cast<double>(options.is_causal)},
              {options.has_scale != 0 ? options.scale : INFINITY},
              {side(options.window_left)},
              {side(options.window_right)},
              {options.softcap},
              {options.lse != nullptr ? 1.0 : 0.0}}},
            options.lse);
  });
}

}  // namespace
}  // namespace ridgeline

using ridgeline::call;

rl_status rl_attention(const rl_context* context, const DLTensor* out, const DLTensor* q, const DLTensor* k,
                       const DLTensor* v, const DLTensor* mask, const rl_attention_options* options) {
  return call(ridgeline::kAttention, {context}, {out, q, k, v, options}, mask);
}

rl_status rl_attention_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* q,
                                      const DLTensor* k, const DLTensor* v, const DLTensor* mask,
                                      const rl_attention_options* options, size_t* size) {
  return call(ridgeline::kAttention, {context, false, size}, {out, q, k, v, options}, mask);
}

rl_status rl_attention_varlen(const rl_context* context, const DLTensor* out, const DLTensor* q,
                              const DLTensor* k, const DLTensor* v, const DLTensor* cu_seqlens_q,
                              const DLTensor* cu_seqlens_k, const rl_attention_options* options) {
  return call(ridgeline::kAttentionVarlen, {context}, {out, q, k, v, options}, cu_seqlens_q, cu_seqlens_k);
}

rl_status rl_attention_varlen_workspace_size(const rl_context* context, const DLTensor* out,
                                             const DLTensor* q, const DLTensor* k, const DLTensor* v,
                                             const DLTensor* cu_seqlens_q, const DLTensor* cu_seqlens_k,
                                             const rl_attention_options* options, size_t* size) {
  return call(ridgeline::kAttentionVarlen, {context, false, size}, {out, q, k, v, options}, cu_seqlens_q,
              cu_seqlens_k);
}

rl_status rl_attention_paged(const rl_context* context, const DLTensor* out, const DLTensor* q,
                             const DLTensor* k_cache, const DLTensor* v_cache, const DLTensor* page_table,
                             const DLTensor* kv_lengths, const DLTensor* cu_seqlens_q,
                             const rl_attention_options* options) {
  return call(ridgeline::kAttentionPaged, {context}, {out, q, k_cache, v_cache, options}, cu_seqlens_q,
              page_table, kv_lengths);
}

rl_status rl_attention_paged_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* q,
                                            const DLTensor* k_cache, const DLTensor* v_cache,
                                            const DLTensor* page_table, const DLTensor* kv_lengths,
                                            const DLTensor* cu_seqlens_q, const rl_attention_options* options,
                                            size_t* size) {
  return call(ridgeline::kAttentionPaged, {context, false, size}, {out, q, k_cache, v_cache, options},
              cu_seqlens_q, page_table, kv_lengths);
}
