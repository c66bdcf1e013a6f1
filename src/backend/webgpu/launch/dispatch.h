// One launch of a kernel. Its shader is compiled on first use, once for each set of constants, dtypes and
// kinds of access. Sizes and strides are parameters, so a new shape compiles nothing.
#pragma once

#include <initializer_list>

#include "backend/webgpu/launch/bindings.h"
#include "backend/webgpu/launch/recorder.h"

namespace ridgeline::webgpu {

// The workgroup size of every kernel that uses no subgroup matrices.
inline constexpr int kThreads = 256;

class Dispatch {
 public:
  // The shader is these files of shaders/ joined, after common.wgsl. The first has the entry point.
  Dispatch(Recorder& recorder, std::initializer_list<const char*> files) : recorder_(recorder) {
    for (const char* file : files) files_.push_back(file);
  }

  // A WGSL constant, which is also a variable of the text's expansion.
  Dispatch& constant(const char* name, int64_t value) {
    constants_.push_back({name, static_cast<int32_t>(value)});
    return *this;
  }
  // The constants and the types that describe the device's subgroup matrices.
  Dispatch& use_matrices();

  // These become fields of the shader's uniform `p`.
  Dispatch& integer(const char* name, int64_t value) {
    return add(name, "i32", static_cast<uint32_t>(value));
  }
  Dispatch& word(const char* name, uint32_t value) { return add(name, "u32", value); }
  Dispatch& real(const char* name, float value) { return add(name, "f32", same_bits<uint32_t>(value)); }

  Dispatch& array(const View& view) {
    views_.push_back(view);
    return *this;
  }

  void run(int64_t workgroups);
  // For a kernel whose threads each take one item. It can read their number as `p.items`.
  void run_items(int64_t items) { integer("items", items).run(ceil_div(items, kThreads)); }

 private:
  struct Constant {
    const char* name;
    int32_t value;
  };
  struct Param {
    const char* name;
    const char* type;
    uint32_t bits;
  };

  Dispatch& add(const char* name, const char* type, uint32_t bits) {
    params_.push_back({name, type, bits});
    return *this;
  }
  std::string key(const BoundViews& bound) const;
  std::string text(const BoundViews& bound) const;

  Recorder& recorder_;
  SmallVector<const char*, 6> files_;
  SmallVector<Constant, 32> constants_;
  SmallVector<Param, 48> params_;
  SmallVector<View, kMostViews> views_;
  bool uses_matrices_ = false;
};

}  // namespace ridgeline::webgpu
