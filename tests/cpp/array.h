// A DLTensor that owns its shape.
#pragma once

#include <dlpack/dlpack.h>

#include <utility>
#include <vector>

class Array : public DLTensor {
 public:
  Array(void* values, std::vector<int64_t> sizes, DLDataType type = {kDLFloat, 32, 1},
        DLDeviceType place = kDLCPU)
      : DLTensor{}, sizes_(std::move(sizes)) {
    data = values;
    device = {place, 0};
    ndim = static_cast<int32_t>(sizes_.size());
    dtype = type;
    shape = sizes_.data();
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() = default;

 private:
  std::vector<int64_t> sizes_;
};
