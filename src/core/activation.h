// Activation functions, for every back end. `Math` supplies exp2 and the reciprocal, so that a GPU kernel can
// use its special-function unit (about 2 ulp) on the same formulas.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/host_device.h"

namespace ridgeline {

enum class ActivationKind : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu, kSwiglu, kGeglu };

struct Activation {
  ActivationKind kind = ActivationKind::kNone;
  // SwiGLU's parameters. These defaults give the plain form.
  float alpha = 1.0F;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0.0F;

  RL_HOST_DEVICE bool gated() const {
    return kind == ActivationKind::kSwiglu || kind == ActivationKind::kGeglu;
  }
};

struct LibraryMath {
  RL_HOST_DEVICE static float exp2(float x) { return exp2f(x); }
  RL_HOST_DEVICE static float reciprocal(float x) { return 1.0F / x; }
};

inline constexpr float kLog2E = 1.44269504F;

// Comparisons, not fminf and fmaxf, here and below: a NaN must come out as a NaN.
RL_HOST_DEVICE float relu(float x) { return x < 0.0F ? 0.0F : x; }

// x / (1 + 2^exponent): x times a sigmoid.
template <class Math>
RL_HOST_DEVICE float times_sigmoid(float x, float exponent) {
  return x * Math::reciprocal(1.0F + Math::exp2(exponent));
}

template <class Math>
RL_HOST_DEVICE float silu(float x) {
  return times_sigmoid<Math>(x, -kLog2E * x);
}

template <class Math>
RL_HOST_DEVICE float gelu_tanh(float x) {
  constexpr float kLinear = -2.0F * 0.797884561F * kLog2E;
  return times_sigmoid<Math>(x, x * fmaf(x * x, kLinear * 0.044715F, kLinear));
}

// The erf form, as relu(x) - |x| P(Z > |x|), in a third of erff's instructions. The polynomial is a minimax
// fit of log2 P(Z > t); it adds under 2e-7 of absolute error, and at t = 16 the tail is 2^-90.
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
  return fmaf(-t, Math::exp2(log_tail), relu(x));
}

template <class Math>
RL_HOST_DEVICE float swiglu(float gate, float up, const Activation& activation) {
  const float limit = activation.limit;
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
  return times_sigmoid<Math>(gate, -kLog2E * activation.alpha * gate) * (up + activation.up_offset);
}

// Calls `visit` with the activation as a function of (value, up), so that the choice is made once, outside
// the caller's loop. Only gated activations read `up`.
template <class Math, class Visitor>
RL_HOST_DEVICE void visit_plain_activation(const Activation& activation, Visitor&& visit) {
  switch (activation.kind) {
    case ActivationKind::kRelu: return visit([](float x, float) { return relu(x); });
    case ActivationKind::kGelu: return visit([](float x, float) { return gelu<Math>(x); });
    case ActivationKind::kGeluTanh: return visit([](float x, float) { return gelu_tanh<Math>(x); });
    case ActivationKind::kSilu: return visit([](float x, float) { return silu<Math>(x); });
    default: return;
  }
}

template <class Math, class Visitor>
RL_HOST_DEVICE void visit_gated_activation(const Activation& activation, Visitor&& visit) {
  if (activation.kind == ActivationKind::kGeglu) {
    visit([](float gate, float up) { return gelu<Math>(gate) * up; });
  } else {
    visit([&](float gate, float up) { return swiglu<Math>(gate, up, activation); });
  }
}

}  // namespace ridgeline
