// The C ABI's entries for norms.
#include "dispatch/c_call.h"

namespace ridgeline {
namespace {

constexpr size_t kFirstGroupOptionsSize = offsetof(rl_group_norm_options, activation) + sizeof(int64_t);
constexpr size_t kFirstRmsOptionsSize = offsetof(rl_rms_norm_options, out_quantization) + sizeof(void*);

rl_status call_group_norm(const Request& request, const DLTensor* out, const DLTensor* x, int64_t num_groups,
                          double eps, const rl_group_norm_options* given) {
  return guarded(kGroupNorm, [&] {
    const rl_group_norm_options options = read_versioned("options", given, kFirstGroupOptionsSize);
    execute(kGroupNorm, request, {out}, {{x}, {options.weight}, {options.bias}},
            {{{eps},
              {static_cast<double>(num_groups)},
              {.choice = static_cast<int>(std::clamp<int64_t>(options.activation, -1, INT32_MAX))}}});
  });
}

rl_status call_rms_norm(const Request& request, const DLTensor* out, const DLTensor* x, double eps,
                        const rl_rms_norm_options* given) {
  return guarded(kRmsNorm, [&] {
    const rl_rms_norm_options options = read_versioned("options", given, kFirstRmsOptionsSize);
    execute(kRmsNorm, request, {out, options.out_quantization}, {{x}, {options.weight}, {options.residual}},
            {{{eps}, {.choice = read_quantization(options.out_quantization).format}}}, options.sum);
  });
}

}  // namespace
}  // namespace ridgeline

rl_status rl_group_norm(const rl_context* context, const DLTensor* out, const DLTensor* x, int64_t num_groups,
                        double eps, const rl_group_norm_options* options) {
  return ridgeline::call_group_norm({context}, out, x, num_groups, eps, options);
}

rl_status rl_group_norm_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                       int64_t num_groups, double eps, const rl_group_norm_options* options,
                                       size_t* size) {
  return ridgeline::call_group_norm({context, false, size}, out, x, num_groups, eps, options);
}

rl_status rl_layer_norm(const rl_context* context, const DLTensor* out, const DLTensor* x,
                        const DLTensor* weight, const DLTensor* bias, double eps) {
  using ridgeline::kLayerNorm;
  return guarded(kLayerNorm,
                 [&] { execute(kLayerNorm, {context}, {out}, {{x}, {weight}, {bias}}, {{{eps}}}); });
}

rl_status rl_rms_norm(const rl_context* context, const DLTensor* out, const DLTensor* x, double eps,
                      const rl_rms_norm_options* options) {
  return ridgeline::call_rms_norm({context}, out, x, eps, options);
}

rl_status rl_rms_norm_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                     double eps, const rl_rms_norm_options* options, size_t* size) {
  return ridgeline::call_rms_norm({context, false, size}, out, x, eps, options);
}
