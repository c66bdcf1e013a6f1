// The C ABI's entries for convolution.
#include "dispatch/c_call.h"

namespace ridgeline {
namespace {

constexpr size_t kFirstOptionsSize = offsetof(rl_conv2d_options, constant_weight) + sizeof(int64_t);

rl_status call_conv2d(const Request& request, const DLTensor* out, const DLTensor* x, const DLTensor* weight,
                      const rl_conv2d_options* given) {
  return guarded(kConv2d, [&] {
    const rl_conv2d_options options = read_versioned("options", given, kFirstOptionsSize);
    const auto number = [](int64_t value) { return AttributeValue{static_cast<double>(value)}; };
    const auto factor = [&](int64_t value) { return number(value == 0 ? 1 : value); };
    execute(kConv2d, request, {out},
            {{x}, {weight, nullptr, options.constant_weight != 0}, {options.bias}, {options.residual}},
            {{factor(options.stride[0]),
              factor(options.stride[1]),
              number(options.padding[0]),
              number(options.padding[1]),
              factor(options.dilation[0]),
              factor(options.dilation[1]),
              number(options.same_padding),
              factor(options.groups),
              factor(options.upsample),
              {.choice = options.activation},
              {.choice = options.algorithm}}});
  });
}

}  // namespace
}  // namespace ridgeline

rl_status rl_conv2d(const rl_context* context, const DLTensor* out, const DLTensor* x, const DLTensor* weight,
                    const rl_conv2d_options* options) {
  return ridgeline::call_conv2d({context}, out, x, weight, options);
}

rl_status rl_conv2d_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                   const DLTensor* weight, const rl_conv2d_options* options, size_t* size) {
  return ridgeline::call_conv2d({context, false, size}, out, x, weight, options);
}
