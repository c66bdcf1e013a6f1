// The C ABI: each entry lists its arguments in its schema's order, and one routine does the rest.
#include "dispatch/c_call.h"
#include "ops/gemm/layer.h"

namespace ridgeline {
namespace {

constexpr size_t kFirstLinearOptionsSize = offsetof(rl_linear_options, constant_weight) + sizeof(int64_t);
constexpr size_t kFirstMatmulOptionsSize = offsetof(rl_matmul_options, constant_b) + sizeof(int64_t);
constexpr size_t kFirstMlpOptionsSize = offsetof(rl_mlp_options, constant_weights) + sizeof(int64_t);
constexpr size_t kFirstMoeOptionsSize = offsetof(rl_moe_options, constant_weights) + sizeof(int64_t);

template <class LayerOptions>
Attributes activation_attributes(const LayerOptions& options) {
  return {{{.choice = options.activation},
           {.number = options.swiglu_alpha},
           {.number = options.swiglu_limit},
           {.number = options.swiglu_up_offset},
           {.choice = options.gate_layout}}};
}

template <class LayerOptions>
Attributes layer_attributes(const LayerOptions& options, const rl_quantization* out_quantization) {
  Attributes attributes = activation_attributes(options);
  attributes[layer::kQuantizeInput].choice =
      static_cast<int>(std::clamp<int64_t>(options.quantize_input, -1, INT32_MAX));
  attributes[layer::kOutFormat].choice = read_quantization(out_quantization).format;
  return attributes;
}

rl_status call_mlp(const Request& request, const DLTensor* out, const DLTensor* x, const DLTensor* w1,
                   const DLTensor* w2, const rl_mlp_options* given) {
  return guarded(kMlp, [&] {
    const rl_mlp_options options = read_versioned("options", given, kFirstMlpOptionsSize);
    execute(kMlp, request, {out},
            {{x, options.x_quantization},
             {w1, options.w1_quantization, options.constant_weights != 0},
             {options.b1},
             {w2, options.w2_quantization, options.constant_weights != 0},
             {options.b2},
             {options.residual}},
            activation_attributes(options));
  });
}

rl_status call_linear(const Request& request, const DLTensor* out, const DLTensor* x, const DLTensor* weight,
                      const rl_linear_options* given) {
  return guarded(kLinear, [&] {
    const rl_linear_options options = read_versioned("options", given, kFirstLinearOptionsSize);
    execute(kLinear, request, {out, options.out_quantization},
            {{x, options.x_quantization},
             {weight, options.weight_quantization, options.constant_weight != 0},
             {options.bias},
             {options.residual}},
            layer_attributes(options, options.out_quantization));
  });
}

rl_status call_grouped_linear(const Request& request, const DLTensor* out, const DLTensor* x,
                              const DLTensor* weight, const DLTensor* offsets,
                              const rl_linear_options* given) {
  return guarded(kGroupedLinear, [&] {
    const rl_linear_options options = read_versioned("options", given, kFirstLinearOptionsSize);
    execute(kGroupedLinear, request, {out, options.out_quantization},
            {{x, options.x_quantization},
             {weight, options.weight_quantization, options.constant_weight != 0},
             {offsets},
             {options.bias},
             {options.residual}},
            layer_attributes(options, options.out_quantization));
  });
}

rl_status call_moe(const Request& request, const DLTensor* out, const DLTensor* x, const DLTensor* w_gate_up,
                   const DLTensor* w_down, const DLTensor* expert_ids, const DLTensor* expert_weights,
                   const rl_moe_options* given) {
  return guarded(kMoe, [&] {
    const rl_moe_options options = read_versioned("options", given, kFirstMoeOptionsSize);
    execute(kMoe, request, {out},
            {{x, options.x_quantization},
             {w_gate_up, options.w_gate_up_quantization, options.constant_weights != 0},
             {w_down, options.w_down_quantization, options.constant_weights != 0},
             {expert_ids},
             {expert_weights},
             {options.b_gate_up},
             {options.b_down},
             {options.residual}},
            layer_attributes(options, nullptr));
  });
}

rl_status call_matmul(const Request& request, const DLTensor* out, const DLTensor* a, const DLTensor* b,
                      const rl_matmul_options* given) {
  return guarded(kMatmul, [&] {
    const rl_matmul_options options = read_versioned("options", given, kFirstMatmulOptionsSize);
    execute(kMatmul, request, {out},
            {{a, options.a_quantization}, {b, options.b_quantization, options.constant_b != 0}}, {});
  });
}

rl_status call_addmm(const Request& request, const DLTensor* out, const DLTensor* c, const DLTensor* a,
                     const DLTensor* b, double alpha, double beta, const rl_matmul_options* given) {
  return guarded(kAddmm, [&] {
    const rl_matmul_options options = read_versioned("options", given, kFirstMatmulOptionsSize);
    execute(kAddmm, request, {out},
            {{a, options.a_quantization}, {b, options.b_quantization, options.constant_b != 0}, {c}},
            {{{}, {}, {.number = alpha}, {.number = beta}}});
  });
}

ScaleFormat scale_format_of(const rl_quantization& quantization) {
  if (quantization.scales == nullptr) return ScaleFormat::kAuto;
  switch (quantization.scales->dtype.code) {
    case kDLUInt:
    case kDLFloat8_e8m0fnu: return ScaleFormat::kUe8m0;
    case kDLInt: return ScaleFormat::kUe8m0Packed;
    case kDLFloat8_e4m3fn: return ScaleFormat::kE4m3;
    default: return quantization.power_of_two != 0 ? ScaleFormat::kUe8m0Float32 : ScaleFormat::kFloat32;
  }
}

rl_status call_quantize(const Request& request, const DLTensor* out, const rl_quantization* given,
                        const DLTensor* x) {
  return guarded(kQuantize, [&] {
    if (given == nullptr) fail(Failure::kInvalidType, "quantization is missing");
    const rl_quantization quantization = read_quantization(given);
    execute(kQuantize, request, {out, given}, {{x}},
            {{{.choice = quantization.format - 1},
              {.number = static_cast<double>(quantization.block_rows)},
              {.number = static_cast<double>(quantization.block_columns)},
              {.choice = static_cast<int>(scale_format_of(quantization))}}});
  });
}

}  // namespace
}  // namespace ridgeline

using namespace ridgeline;

const char* rl_version() { return RIDGELINE_VERSION; }

const char* rl_last_error() { return last_error(); }

rl_status rl_linear(const rl_context* context, const DLTensor* out, const DLTensor* x, const DLTensor* weight,
                    const rl_linear_options* options) {
  return call_linear({context}, out, x, weight, options);
}

rl_status rl_linear_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                   const DLTensor* weight, const rl_linear_options* options, size_t* size) {
  return call_linear({context, false, size}, out, x, weight, options);
}

rl_status rl_grouped_linear(const rl_context* context, const DLTensor* out, const DLTensor* x,
                            const DLTensor* weight, const DLTensor* offsets,
                            const rl_linear_options* options) {
  return call_grouped_linear({context}, out, x, weight, offsets, options);
}

rl_status rl_grouped_linear_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                           const DLTensor* weight, const DLTensor* offsets,
                                           const rl_linear_options* options, size_t* size) {
  return call_grouped_linear({context, false, size}, out, x, weight, offsets, options);
}

rl_status rl_mlp(const rl_context* context, const DLTensor* out, const DLTensor* x, const DLTensor* w1,
                 const DLTensor* w2, const rl_mlp_options* options) {
  return call_mlp({context}, out, x, w1, w2, options);
}

rl_status rl_mlp_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                const DLTensor* w1, const DLTensor* w2, const rl_mlp_options* options,
                                size_t* size) {
  return call_mlp({context, false, size}, out, x, w1, w2, options);
}

rl_status rl_moe(const rl_context* context, const DLTensor* out, const DLTensor* x, const DLTensor* w_gate_up,
                 const DLTensor* w_down, const DLTensor* expert_ids, const DLTensor* expert_weights,
                 const rl_moe_options* options) {
  return call_moe({context}, out, x, w_gate_up, w_down, expert_ids, expert_weights, options);
}

rl_status rl_moe_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                const DLTensor* w_gate_up, const DLTensor* w_down, const DLTensor* expert_ids,
                                const DLTensor* expert_weights, const rl_moe_options* options, size_t* size) {
  return call_moe({context, false, size}, out, x, w_gate_up, w_down, expert_ids, expert_weights, options);
}

rl_status rl_matmul(const rl_context* context, const DLTensor* out, const DLTensor* a, const DLTensor* b,
                    const rl_matmul_options* options) {
  return call_matmul({context}, out, a, b, options);
}

rl_status rl_matmul_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* a,
                                   const DLTensor* b, const rl_matmul_options* options, size_t* size) {
  return call_matmul({context, false, size}, out, a, b, options);
}

rl_status rl_addmm(const rl_context* context, const DLTensor* out, const DLTensor* c, const DLTensor* a,
                   const DLTensor* b, double alpha, double beta, const rl_matmul_options* options) {
  return call_addmm({context}, out, c, a, b, alpha, beta, options);
}

rl_status rl_addmm_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* c,
                                  const DLTensor* a, const DLTensor* b, double alpha, double beta,
                                  const rl_matmul_options* options, size_t* size) {
  return call_addmm({context, false, size}, out, c, a, b, alpha, beta, options);
}

rl_status rl_quantize(const rl_context* context, const DLTensor* out, const rl_quantization* quantization,
                      const DLTensor* x) {
  return call_quantize({context}, out, quantization, x);
}

rl_status rl_quantize_workspace_size(const rl_context* context, const DLTensor* out,
                                     const rl_quantization* quantization, const DLTensor* x, size_t* size) {
  return call_quantize({context, false, size}, out, quantization, x);
}

rl_status rl_dequantize(const rl_context* context, const DLTensor* out, const DLTensor* data,
                        const rl_quantization* quantization) {
  return guarded(kDequantize, [&] { execute(kDequantize, {context}, {out}, {{data, quantization}}, {}); });
}

rl_status rl_fill(const rl_context* context, const DLTensor* out, double value) {
  return guarded(kFill, [&] { execute(kFill, {context}, {out}, {}, {{{.number = value}}}); });
}
