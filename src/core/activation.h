// Activation functions, for every back end. `Math` supplies exp2 and the reciprocal, so that a GPU kernel can
// use its special-function unit (about 2 ulp) on the same formulas.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/host_device.h"

namespace ridgeline {

enum class ActivationKind : uint8_t {
  kNone,
  kRelu,
  kGelu,
  kGeluTanh,
  kSilu,
  kSwiglu,
  kGeglu,
  kGegluTanh,
  kSquaredRelu
};

struct Activation {
  ActivationKind kind = ActivationKind::kNone;
  // The clamped SwiGLU's parameters. Every other activation has these defaults.
  float alpha = 1.0F;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0.0F;

  RL_HOST_DEVICE bool gated() const {
    return kind == ActivationKind::kSwiglu || kind == ActivationKind::kGeglu ||
           kind == ActivationKind::kGegluTanh;
  }
};

// The standard library's maths. The two clamps propagate a NaN, which fmaxf and fminf would not.
struct LibraryMath {
  RL_HOST_DEVICE static float exp2(float x) { return exp2f(x); }
  RL_HOST_DEVICE static float log2(float x) { return log2f(x); }
  RL_HOST_DEVICE static float reciprocal(float x) { return 1.0F / x; }
  RL_HOST_DEVICE static float at_least(float x, float bound) { return x < bound ? bound : x; }
  RL_HOST_DEVICE static float at_most(float x, float bound) { return x > bound ? bound : x; }
};

inline constexpr float kLog2E = 1.44269504F;

// Returns x / (1 + 2^exponent), which is x times a sigmoid.
template <class Math>
RL_HOST_DEVICE float times_sigmoid(float x, float exponent) {
  return x * Math::reciprocal(1.0F + Math::exp2(exponent));
}

template <class Math>
RL_HOST_DEVICE float gelu_tanh(float x) {
  constexpr float kLinear = -2.0F * 0.797884561F * kLog2E;
  return times_sigmoid<Math>(x, x * fmaf(x * x, kLinear * 0.044715F, kLinear));
}

// The exact (erf) GELU, computed as relu(x) - |x| P(Z > |x|) in a third of erff's instructions. The
// polynomial is a minimax fit of log2 P(Z > t); it adds under 2e-7 of absolute error, and at t = 16 the tail
// is 2^-90.
template <class Math>
RL_HOST_DEVICE float gelu(float x) {
  const float t = fminf(fabsf(x), 16.0F);
  float log_tail = 3.13344317e-05F;
  log_tail = fmaf(log_tail, t, -0.000747914368F);
  log_tail = fmaf(log_tail, t, 0.00798845384F);
  log_tail = fmaf(log_tail, t, -0.0532303974F);
  log_tail = fmaf(log_tail, t, -0.458938152F);
  log_tail = fmaf(log_tail, t, -1.15113747F);
  log_tail = fmaf(log_tail, t, -1.0F);
  return fmaf(-t, Math::exp2(log_tail), Math::at_least(x, 0.0F));
}

// Calls `visit` with the activation as a function of one value, so that the choice is made once, outside the
// caller's loop. For kNone it does not call `visit`. The caller multiplies a gated activation's result by
// gate_factor.
template <class Math, class Visitor>
RL_HOST_DEVICE void visit_activation(const Activation& activation, Visitor&& visit) {
  switch (activation.kind) {
    case ActivationKind::kNone: return;
    case ActivationKind::kRelu: return visit([](float x) { return Math::at_least(x, 0.0F); });
    case ActivationKind::kSquaredRelu:
      return visit([](float x) { return Math::at_least(x, 0.0F) * Math::at_least(x, 0.0F); });
    case ActivationKind::kGeglu:
    case ActivationKind::kGelu: return visit([](float x) { return gelu<Math>(x); });
    case ActivationKind::kGegluTanh:
    case ActivationKind::kGeluTanh: return visit([](float x) { return gelu_tanh<Math>(x); });
    case ActivationKind::kSilu:
    case ActivationKind::kSwiglu:
      return visit([limit = activation.limit, slope = -kLog2E * activation.alpha](float x) {
        const float clamped = Math::at_most(x, limit);
        return times_sigmoid<Math>(clamped, slope * clamped);
      });
  }
}

template <class Math>
RL_HOST_DEVICE float gate_factor(float up, const Activation& activation) {
  return Math::at_least(Math::at_most(up, activation.limit), -activation.limit) + activation.up_offset;
}

}  // namespace ridgeline
