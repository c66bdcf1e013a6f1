// Reading DLPack's descriptions of arrays.
#pragma once

#include <dlpack/dlpack.h>

#include <string_view>

#include "core/tensor.h"

namespace ridgeline {

// These throw, naming the argument, for what no operation takes.
Device device_from_dlpack(std::string_view name, DLDevice device);
void read_dlpack(std::string_view name, const DLTensor& source, Tensor& tensor);

[[noreturn]] void refuse_dtype(std::string_view name, std::string_view dtype);

}  // namespace ridgeline
