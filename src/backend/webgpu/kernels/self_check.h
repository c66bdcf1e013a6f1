// Subgroup matrices are experimental, and differ between adapters in ways that we cannot test. So a matrix
// kernel must give the plain kernel's result on a small problem before it is first used.
#pragma once

#include <functional>
#include <string>

#include "backend/webgpu/launch/recorder.h"

namespace ridgeline::webgpu {

// How many float16 values `data` has. They are whole numbers from -2 to 2.
inline constexpr int64_t kCheckValues = 1 << 16;

// Runs one of the two kernels on operands that lie in `data`, into `out`.
using CheckedLaunch =
    std::function<void(Recorder& recorder, std::byte* data, const View& out, bool use_matrices)>;

// The verdict is kept under the kernel's name. If it fails, or does not compile, this prints one warning.
bool passes_check(Gpu& gpu, const std::string& kernel, int64_t rows, int64_t columns, float tolerance,
                  const CheckedLaunch& launch);

}  // namespace ridgeline::webgpu
