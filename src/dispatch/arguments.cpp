#include "dispatch/arguments.h"

#include "core/error.h"
#include "dispatch/schema.h"

namespace ridgeline {

std::string_view Arguments::input_name(int index) const { return operation->inputs[index].name; }

Device Arguments::device() const {
  for (const Tensor* input : inputs) {
    if (input != nullptr) return input->device;
  }
  return out() != nullptr ? out()->device : Device{};
}

std::array<int64_t, 2> Arguments::pair(int index) const {
  const Integers& list = integers(index);
  if (list.size() == 2) return {list[0], list[1]};
  fail(Failure::kInvalidValue, operation->attributes[index].name, " has ", list.size(),
       " numbers, but must have two");
}

int64_t checked_count(std::string_view name, int64_t value, int64_t least) {
  if (value >= least && value <= INT32_MAX) return value;
  fail(Failure::kInvalidValue, name, " is ", value, ", but must be a whole number from ", least,
       " to 2^31 - 1");
}

Dtype result_dtype(const Arguments& arguments, int out_dtype_choice, Dtype usual) {
  if (out_dtype_choice > 0) return static_cast<Dtype>(out_dtype_choice - 1);
  return arguments.out() != nullptr ? arguments.out()->dtype : usual;
}

}  // namespace ridgeline
