// Times the Hopper GEMM's configurations on this card, as data for fitting the cost model.
//
//   ridgeline_sweep [SLACK [MOST [fp8]]] < shapes > times.csv
//
// Each input line is "M N K". Up to MOST configurations predicted within SLACK times the best are run, with a
// bias, and each result is compared with the fallback kernel's. Operands are bf16, or E4M3 with 1x128 and
// 128x128 scales.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "core/error.h"
#include "cuda/gemm/fallback.h"
#include "cuda/gemm/launch.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "plan/gemm/cost_model.h"

namespace ridgeline::gpu {
namespace {

constexpr Dtype kDtype = Dtype::kBfloat16;
constexpr size_t kPoolBytes = size_t{6} << 30;
constexpr int kBlocks = 1024;
constexpr int kThreads = 256;

RL_DEVICE float hashed_uniform(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return static_cast<float>((x >> 40) + 1) * 0x1p-24F;
}

// With `fp8` each word is two values. It is still a finite bf16, so it can serve as a bias.
__global__ void draw_normals(uint16_t* values, size_t count, bool fp8) {
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += size_t{kBlocks} * kThreads) {
    const uint64_t seed = (i + 1) * 0x9e3779b97f4a7c15U;
    const float radius = sqrtf(-2 * logf(hashed_uniform(seed)));
    const float x = radius * cospif(2 * hashed_uniform(~seed));
    const float y = radius * sinpif(2 * hashed_uniform(~seed));
    values[i] = fp8 ? E4m3::round(x) | E4m3::round(y) << 8 : round_to_bfloat16(x);
  }
}

__global__ void draw_scales(float* scales, size_t count) {
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += size_t{kBlocks} * kThreads)
    scales[i] = (1 + hashed_uniform((i + 1) * 0x9e3779b97f4a7c15U)) / 8;
}

__global__ void count_mismatches(const uint16_t* got, const uint16_t* expected, size_t count,
                                 int* mismatches) {
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += size_t{kBlocks} * kThreads) {
    const float want = widen_bfloat16(expected[i]);
    if (!(fabsf(widen_bfloat16(got[i]) - want) <= 0.05F + fabsf(want) / 100)) atomicAdd(mismatches, 1);
  }
}

class Sweep {
 public:
  explicit Sweep(Dtype operand_type) : gpu_(properties(0)), operand_type_(operand_type) {
    for (std::byte** pool : {&inputs_, &scales_, &outputs_, &expected_})
      check(cudaMalloc(pool, kPoolBytes), "allocating");
    check(cudaMalloc(&mismatches_, sizeof(int)), "allocating");
    check(cudaStreamCreate(&stream_), "creating a stream");
    for (cudaEvent_t* event : {&start_, &stop_}) check(cudaEventCreate(event), "creating an event");
    draw_normals<<<kBlocks, kThreads, 0, stream_>>>(reinterpret_cast<uint16_t*>(inputs_), kPoolBytes / 2,
                                                    is_float8(operand_type));
    draw_scales<<<kBlocks, kThreads, 0, stream_>>>(reinterpret_cast<float*>(scales_), kPoolBytes / 4);
  }

  void run(int64_t m, int64_t n, int64_t k, double slack, size_t most) {
    m_ = m;
    n_ = n;
    k_ = k;
    launch_fallback(queue(), problem(0, expected_), gpu_.sm_count);
    GpuGemmPlan plan = plan_gpu_gemm(problem(0, outputs_), gpu_, {});
    const auto predict = [&](const HopperConfig& config) {
      return estimate_microseconds(plan.shape, config, gpu_);
    };
    const double best = predict(plan.config);
    std::vector<HopperConfig> configs = legal_configs(plan.shape, gpu_);
    std::sort(configs.begin(), configs.end(), [&](auto& x, auto& y) { return predict(x) < predict(y); });
    configs.resize(std::min(configs.size(), most));
    for (const HopperConfig& config : configs) {
      if (predict(config) > slack * best) break;
      plan.config = config;
      const double time = microseconds(plan, best);
      if (mismatches(plan) != 0) fail(Failure::kDevice, name_of(config), " is wrong on ", m, 'x', n, 'x', k);
      std::cout << m << ',' << n << ',' << k << ',' << name_of(config) << ',' << time << '\n';
    }
    std::cout.flush();
  }

 private:
  Queue queue() const { return {0, gpu_, stream_}; }
  int64_t operand_bytes(int64_t rows) const { return round_up(rows * k_ * size_of(operand_type_), 1024); }
  int64_t input_bytes() const {
    return operand_bytes(m_) + operand_bytes(n_) + round_up(n_ * size_of(kDtype), 1024);
  }
  int64_t output_bytes() const { return round_up(m_ * n_ * size_of(kDtype), 1024); }

  GemmProblem problem(int64_t set, std::byte* results) const {
    GemmProblem product{.m = m_, .n = n_, .k = k_};
    std::byte* a = inputs_ + set * input_bytes();
    std::byte* b = a + operand_bytes(m_);
    const auto operand = [&](std::byte* values, int64_t block_rows) -> Operand {
      const Matrix matrix{values, operand_type_, k_, 1};
      if (!is_float8(operand_type_)) return {matrix};
      return {
          matrix, {scales_ + (values - inputs_), Dtype::kFloat32, ceil_div(k_, 128), 1}, {}, block_rows, 128};
    };
    product.a = operand(a, 1);
    product.b = operand(b, 128);
    product.epilogue.bias = {b + operand_bytes(n_), kDtype, 0, 1};
    product.out = {results, kDtype, n_, 1};
    return product;
  }

  // The median replay of a graph of launches on different operands, each from a flushed L2 and a rested card.
  double microseconds(const GpuGemmPlan& plan, double predicted) {
    const int launches = std::clamp(static_cast<int>(600 / predicted), 2, 40);
    const int64_t sets = std::min<int64_t>(launches, kPoolBytes / input_bytes());
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capturing");
    for (int i = 0; i < launches; ++i) launch_gemm(queue(), problem(i % sets, outputs_), plan, nullptr);
    check(cudaStreamEndCapture(stream_, &graph), "capturing");
    check(cudaGraphInstantiate(&executable, graph), "instantiating");
    check(cudaGraphUpload(executable, stream_), "uploading");

    std::array<float, 3> milliseconds{};
    for (float& sample : milliseconds) {
      const auto* cold = reinterpret_cast<const uint16_t*>(inputs_ + kPoolBytes) - gpu_.l2_bytes;
      count_mismatches<<<kBlocks, kThreads, 0, stream_>>>(cold, cold, gpu_.l2_bytes, mismatches_);
      check(cudaEventRecord(start_, stream_), "timing");
      check(cudaGraphLaunch(executable, stream_), "replaying");
      check(cudaEventRecord(stop_, stream_), "timing");
      check(cudaEventSynchronize(stop_), "running");
      check(cudaEventElapsedTime(&sample, start_, stop_), "timing");
      if (predicted > 40) std::this_thread::sleep_for(std::chrono::duration<float, std::milli>(2 * sample));
    }
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
    std::sort(milliseconds.begin(), milliseconds.end());
    return 1e3 * milliseconds[1] / launches;
  }

  int mismatches(const GpuGemmPlan& plan) {
    check(cudaMemsetAsync(outputs_, 0xff, output_bytes(), stream_), "poisoning");
    check(cudaMemsetAsync(mismatches_, 0, sizeof(int), stream_), "clearing");
    launch_gemm(queue(), problem(0, outputs_), plan, nullptr);
    count_mismatches<<<kBlocks, kThreads, 0, stream_>>>(reinterpret_cast<const uint16_t*>(outputs_),
                                                        reinterpret_cast<const uint16_t*>(expected_), m_ * n_,
                                                        mismatches_);
    int count = 0;
    check(cudaMemcpy(&count, mismatches_, sizeof(int), cudaMemcpyDeviceToHost), "checking");
    return count;
  }

  const Gpu& gpu_;
  Dtype operand_type_;
  std::byte* inputs_ = nullptr;
  std::byte* scales_ = nullptr;
  std::byte* outputs_ = nullptr;
  std::byte* expected_ = nullptr;
  int* mismatches_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
  int64_t m_ = 0;
  int64_t n_ = 0;
  int64_t k_ = 0;
};

}  // namespace
}  // namespace ridgeline::gpu

int main(int argc, char** argv) {
  try {
    const double slack = argc > 1 ? std::stod(argv[1]) : 1.5;
    const size_t most = argc > 2 ? std::stoul(argv[2]) : 40;
    const bool fp8 = argc > 3 && std::string(argv[3]) == "fp8";
    ridgeline::gpu::Sweep sweep(fp8 ? ridgeline::Dtype::kFloat8E4m3 : ridgeline::Dtype::kBfloat16);
    for (int64_t m = 0, n = 0, k = 0; std::cin >> m >> n >> k;) sweep.run(m, n, k, slack, most);
  } catch (const std::exception& error) {
    std::cerr << "ridgeline_sweep: " << error.what() << '\n';
    return 1;
  }
}
