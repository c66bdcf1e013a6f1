// How an operation describes itself. The C ABI, the Python extension and the XLA handler are generic over
// this.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "dispatch/array_name.h"
#include "dispatch/quantized.h"

namespace ridgeline {

class Program;

struct InputSpec {
  std::string_view name;
  InputKind kind = InputKind::kPlain;
  bool optional = false;
  bool may_be_out = false;  // `out` may be exactly this array.
};

// A number, or one of a list of names. An empty name stands for a number that the operation does not take.
struct AttributeSpec {
  std::string_view name;
  std::span<const std::string_view> choices = {};

  bool is_choice() const { return !choices.empty(); }
  // Throws, listing the choices.
  int index_of(std::string_view choice) const;
};

struct AttributeValue {
  double number = 0;
  int choice = 0;
};

inline constexpr int kMaxInputs = 9;
inline constexpr int kMaxQuantized = 3;  // In one call, with the result.
inline constexpr int kMaxAttributes = 12;

using Attributes = std::array<AttributeValue, kMaxAttributes>;

// In the schema's order. An absent input is null, and so is a result until it has been allocated.
struct Arguments {
  std::array<const Tensor*, kMaxInputs> inputs{};
  Attributes attributes{};
  const Tensor* out = nullptr;
  const Tensor* second = nullptr;
};

struct ResultSpec {
  Dims shape;
  Dtype dtype = Dtype::kFloat32;
  Device device;
  std::optional<QuantizedSpec> quantized = {};
  Dims strides = {};                    // For a new plain result, if not row-major.
  std::optional<PartSpec> second = {};  // Another result, which is always new and row-major in Python.
};

// "auto" is out's type if there is one, and otherwise the usual one. The others follow the order of Dtype.
inline constexpr std::array<std::string_view, 4> kOutDtypeChoices = {"auto", kDtypeNames[0], kDtypeNames[1],
                                                                     kDtypeNames[2]};

Dtype result_dtype(const Arguments& arguments, int out_dtype_choice, Dtype usual);

struct Operation {
  std::string_view name;
  std::span<const InputSpec> inputs;
  std::span<const AttributeSpec> attributes;
  // Checks the shapes and types of the inputs, and gives the result's.
  ResultSpec (*infer)(const Arguments& arguments);
  // Adds the problems that compute a checked result. It is empty only if it has scales or a second result
  // beside it.
  void (*lower)(const Arguments& arguments, Program& program);
  std::string_view second_name = {};
  InputKind out_kind = InputKind::kOperand;
};

extern const Operation kLinear;
extern const Operation kMatmul;
extern const Operation kAddmm;
extern const Operation kFill;
extern const Operation kQuantize;
extern const Operation kDequantize;
extern const Operation kGroupedLinear;
extern const Operation kGroupedMatmul;
extern const Operation kMoe;
extern const Operation kAttention;
extern const Operation kAttentionVarlen;
extern const Operation kAttentionPaged;
extern const Operation kConv2d;
extern const Operation kTransformFilters;
extern const Operation kGroupNorm;
extern const Operation kLayerNorm;
extern const Operation kRmsNorm;
extern const Operation kMlp;
extern const Operation kSum;
extern const Operation kSplit;
extern const Operation kFoldIn;
extern const Operation kBits;
extern const Operation kUniform;
extern const Operation kNormal;
extern const Operation kBernoulli;
extern const Operation kNormalSum;

std::span<const Operation* const> all_operations();

}  // namespace ridgeline
