#include "backend/webgpu/kernels/self_check.h"

#include <cmath>
#include <cstdio>
#include <limits>
#include <memory>
#include <random>
#include <vector>

#include "backend/webgpu/runtime/transfer.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

template <class T>
auto on_device(Gpu& gpu, const std::vector<T>& values) {
  const auto release = [&gpu](std::byte* address) { gpu.buffers.release(address); };
  std::unique_ptr<std::byte, decltype(release)> memory(gpu.buffers.allocate(values.size() * sizeof(T)),
                                                       release);
  upload(gpu, memory.get(), reinterpret_cast<const std::byte*>(values.data()), values.size() * sizeof(T));
  return memory;
}

// Returns what is wrong, or "".
std::string compare(Gpu& gpu, int64_t rows, int64_t columns, float tolerance, const CheckedLaunch& launch) {
  std::minstd_rand random;
  std::vector<uint16_t> operands(kCheckValues);
  for (uint16_t& bits : operands) bits = round_to_float16(static_cast<float>(random() % 5) - 2);
  const auto data = on_device(gpu, operands);
  const auto result_of = [&](bool use_matrices) {
    std::vector<float> result(rows * columns, std::numeric_limits<float>::quiet_NaN());
    const auto out = on_device(gpu, result);
    Recorder recorder(gpu, Recorder::Mode::kLaunch, {}, nullptr);
    launch(recorder, data.get(),
           {"out", out.get(), Dtype::kFloat32, {1, 1, rows, columns}, {0, 0, columns, 1}}, use_matrices);
    download(gpu, reinterpret_cast<std::byte*>(result.data()), out.get(), result.size() * sizeof(float));
    return result;
  };
  const std::vector<float> expected = result_of(false);
  std::vector<float> got;
  try {
    got = result_of(true);
  } catch (const Exception& error) {
    gpu.connection.check();
    return error.what();
  }
  for (size_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(got[i] - expected[i]) <= tolerance))
      return concatenate("it gave ", got[i], " where the plain kernel gave ", expected[i]);
  }
  return "";
}

}  // namespace

bool passes_check(Gpu& gpu, const std::string& kernel, int64_t rows, int64_t columns, float tolerance,
                  const CheckedLaunch& launch) {
  if (const auto found = gpu.verdicts.find(kernel); found != gpu.verdicts.end()) return found->second;
  const std::string fault = compare(gpu, rows, columns, tolerance, launch);
  if (!fault.empty()) {
    std::fprintf(stderr, "ridgeline: warning: on %s, a slower kernel replaces '%s', since %s\n",
                 gpu.capabilities().name.c_str(), kernel.c_str(), fault.c_str());
  }
  return gpu.verdicts[kernel] = fault.empty();
}

}  // namespace ridgeline::webgpu
