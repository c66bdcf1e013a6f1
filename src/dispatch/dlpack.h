// Reading DLPack's descriptions of arrays.
#pragma once

#include <dlpack/dlpack.h>

#include "core/tensor.h"
#include "dispatch/array_name.h"

namespace ridgeline {

// In the order of Dtype.
inline constexpr std::array<DLDataType, kDtypeNames.size()> kDlpackDtypes = {{{kDLFloat, 16, 1},
                                                                              {kDLBfloat, 16, 1},
                                                                              {kDLFloat, 32, 1},
                                                                              {kDLInt, 32, 1},
                                                                              {kDLFloat8_e4m3fn, 8, 1},
                                                                              {kDLFloat8_e5m2, 8, 1},
                                                                              {kDLFloat8_e8m0fnu, 8, 1},
                                                                              {kDLFloat4_e2m1fn, 4, 2},
                                                                              {kDLUInt, 8, 1},
                                                                              {kDLInt, 8, 1},
                                                                              {kDLInt, 64, 1},
                                                                              {kDLBool, 8, 1},
                                                                              {kDLUInt, 16, 1},
                                                                              {kDLUInt, 32, 1},
                                                                              {kDLUInt, 64, 1},
                                                                              {kDLFloat, 64, 1}}};

inline std::byte* address_of(const DLTensor& view) {
  return view.data == nullptr ? nullptr : static_cast<std::byte*>(view.data) + view.byte_offset;
}

// These throw, naming the argument, for a device, shape or dtype that no operation takes.
Device device_from_dlpack(const ArrayName& name, DLDevice device);
void read_dlpack(const ArrayName& name, const DLTensor& source, Tensor& tensor);

[[noreturn]] void refuse_dtype(const ArrayName& name, std::string_view dtype);

}  // namespace ridgeline
