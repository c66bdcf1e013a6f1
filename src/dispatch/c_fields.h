// The parameters of a call to the C ABI, and the fields of its options, by their names in ridgeline.h.
#pragma once

#include <concepts>
#include <string_view>
#include <variant>

#include "core/error.h"
#include "dispatch/arguments.h"
#include "ridgeline/ridgeline.h"

namespace ridgeline {

// Throws unless a struct has the size that it has in this library's header.
template <class Struct>
void check_struct_size(std::string_view name, const Struct& given) {
  if (given.struct_size == sizeof(Struct)) return;
  fail(Failure::kInvalidValue, name, ".struct_size is ", given.struct_size, ", but must be ", sizeof(Struct),
       ": set it, and compile against the header of ridgeline " RIDGELINE_VERSION);
}

// An entry adds every field, the operation's `adapt_c_fields` may rewrite some, and then each input,
// attribute and result of the schema takes the field of its name.
class CFields {
 public:
  using Value = std::variant<const DLTensor*, const rl_quantization*, double, int64_t, Integers>;

  void add(std::string_view name, const DLTensor* array) { fields_.push_back({name, array}); }
  void add(std::string_view name, const rl_quantization* quantization) {
    if (quantization != nullptr) check_struct_size(name, *quantization);
    fields_.push_back({name, quantization});
  }
  void add(std::string_view name, double number) { fields_.push_back({name, number}); }
  void add(std::string_view name, std::integral auto number) {
    fields_.push_back({name, static_cast<int64_t>(number)});
  }
  void add(std::string_view name, const Integers& numbers) { fields_.push_back({name, numbers}); }
  template <std::integral Number, size_t kCount>
  void add(std::string_view name, const Number (&list)[kCount]) {
    Integers numbers;
    for (const Number number : list) numbers.push_back(number);
    add(name, numbers);
  }

  // Removes the field whose name is the two parts joined. If there is none, the value is zero.
  template <class T>
  T take(std::string_view name, std::string_view suffix = {}) {
    for (Field& field : fields_) {
      if (field.name.size() != name.size() + suffix.size() || !field.name.starts_with(name) ||
          !field.name.ends_with(suffix))
        continue;
      field.name = {};
      return std::get<T>(field.value);
    }
    return {};
  }

  // Returns the field's value without removing the field.
  template <class T>
  T& at(std::string_view name) {
    return std::get<T>(find(name).value);
  }

  void rename(std::string_view name, std::string_view new_name) { find(name).name = new_name; }

  // Nothing that a caller sets may be ignored, so a field that was not taken is a bug in the library.
  void check_all_taken() const {
    for (const Field& field : fields_) {
      if (!field.name.empty()) throw std::logic_error(concatenate("the schema has no ", field.name));
    }
  }

 private:
  struct Field {
    std::string_view name;
    Value value;
  };

  Field& find(std::string_view name) {
    Field* found = std::ranges::find(fields_, name, &Field::name);
    if (found == fields_.end()) throw std::logic_error(concatenate("the C ABI has no ", name));
    return *found;
  }

  SmallVector<Field, 28> fields_;
};

}  // namespace ridgeline
