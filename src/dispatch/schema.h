// How an operation describes itself. The C ABI, the Python extension, the PyTorch operators and the XLA
// handler are all generic over this.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "dispatch/arguments.h"
#include "dispatch/array_name.h"
#include "dispatch/shape_rules.h"

namespace ridgeline {

class CFields;
class Program;

struct InputSpec {
  std::string_view name;
  ArrayKind kind = ArrayKind::kPlain;
  bool optional = false;
  bool may_be_out = false;  // The first result may be exactly this array.
  bool written = false;     // The operation changes it in place.
  bool autocast = false;    // PyTorch's autocast casts it.
  bool is_weight = false;   // The C ABI's `constant_weight` applies to it.
  // Names the input that this one was computed from. This one is dropped when autocast casts that input.
  std::string_view derived_from = {};
};

enum class AttributeType : uint8_t { kReal, kInteger, kFlag, kChoice, kIntegers };

struct AttributeSpec {
  std::string_view name;
  AttributeType type = AttributeType::kReal;
  // A choice is stored as its index here. An empty name reserves an index that the operation does not take.
  std::span<const std::string_view> choices = {};

  static constexpr AttributeSpec real(std::string_view name) { return {name}; }
  static constexpr AttributeSpec integer(std::string_view name) { return {name, AttributeType::kInteger}; }
  static constexpr AttributeSpec flag(std::string_view name) { return {name, AttributeType::kFlag}; }
  static constexpr AttributeSpec integers(std::string_view name) { return {name, AttributeType::kIntegers}; }
  static constexpr AttributeSpec choice(std::string_view name, std::span<const std::string_view> choices) {
    return {name, AttributeType::kChoice, choices};
  }

  // Both throw, and name the attribute, if the value does not fit.
  int index_of(std::string_view chosen) const;
  void append(Integers& list, int64_t value) const;
};

// A caller may pass the first result as `out`. Python allocates all others, and a C caller passes them too.
struct ResultSpec {
  std::string_view name = "out";
  ArrayKind kind = ArrayKind::kOperand;
  bool required = false;  // The caller must pass it, since it gives the shape and the dtype.
  // For a result that can be quantised: the attribute that chooses its format, and any that gives its block.
  std::string_view format_attribute = {};
  std::string_view block_attribute = {};
};

inline constexpr ResultSpec kOneResult[] = {{}};

// The weight that `prepare` takes for an operation.
struct WeightSpec {
  enum Axes : uint8_t { kNone, kRowsOfK, kColumnsOfK, kFilters };

  Axes axes = kNone;
  std::string_view shape = {};  // As an error message gives it.
  int least_rank = 0;
  int most_rank = 0;
};

struct Operation {
  std::string_view name;
  std::span<const InputSpec> inputs;
  std::span<const AttributeSpec> attributes;
  std::span<const ResultSpec> results = kOneResult;
  // Throws unless the inputs' shapes and dtypes, and the attributes, fit one another.
  void (*check)(const Arguments& arguments) = nullptr;
  // The shape rule. It may leave out the last results, if the call does not ask for them. It also runs on
  // symbolic sizes, which `check` has not seen, so it reads sizes only through dispatch/shape_rules.h.
  ResultTypes (*infer)(const Arguments& arguments) = nullptr;
  // Adds the problems that compute a checked call. It is not called if every written array is empty.
  void (*lower)(const Arguments& arguments, Program& program) = nullptr;
  // Needed only where the C ABI's parameters and fields do not have the names and meanings of the schema's.
  void (*adapt_c_fields)(CFields& fields) = nullptr;
  WeightSpec weight = {};
};

// An operation's file defines one of these as a global constant, which makes it known to every entry.
class Registered {
 public:
  explicit Registered(const Operation& operation) noexcept;
  Registered(const Registered&) = delete;
  Registered& operator=(const Registered&) = delete;
  ~Registered() = default;

 private:
  Operation operation_;
};

// Lists the operations in the order of their names.
std::span<const Operation* const> all_operations();

// Throws if no operation has that name.
const Operation& operation_named(std::string_view name);

}  // namespace ridgeline
