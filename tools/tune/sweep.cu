// Times the Hopper GEMM's configurations on this card, as data for fitting the cost model.
//
//   ridgeline_sweep [SLACK [MOST]] < shapes > times.csv
//
// Each input line is "KIND GROUPS M N K", with a kind from gemm_kinds.h. Up to MOST configurations predicted
// within SLACK times the best are run, and each result is compared with the fallback kernel's.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "backend/cuda/common/gemm/fallback.h"
#include "backend/cuda/common/runtime/device.h"
#include "backend/cuda/common/runtime/driver.h"
#include "backend/cuda/gemm.h"
#include "backend/cuda/plan/gemm/cost_model.h"
#include "core/error.h"
#include "gemm_kinds.h"

namespace ridgeline::gpu {
namespace {

constexpr size_t kPoolBytes = size_t{6} << 30;
constexpr int kBlocks = 1024;
constexpr int kThreads = 256;

RL_DEVICE float hashed_uniform(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return static_cast<float>((x >> 40) + 1) * 0x1p-24F;
}

// With `fp8`, each 16-bit word holds two FP8 values, and also serves as four FP4 values.
__global__ void sample_normals(uint16_t* values, size_t count, bool fp8) {
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += size_t{kBlocks} * kThreads) {
    const uint64_t seed = (i + 1) * 0x9e3779b97f4a7c15U;
    const float radius = sqrtf(-2 * logf(hashed_uniform(seed)));
    const float x = radius * cospif(2 * hashed_uniform(~seed));
    const float y = radius * sinpif(2 * hashed_uniform(~seed));
    values[i] = fp8 ? E4m3::round(x) | E4m3::round(y) << 8 : round_to_bfloat16(x);
  }
}

__global__ void sample_scales(float* scales, uint32_t* powers, size_t count) {
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += size_t{kBlocks} * kThreads) {
    const float uniform = hashed_uniform((i + 1) * 0x9e3779b97f4a7c15U);
    scales[i] = (1 + uniform) / 8;
    powers[i] = 0x78787878U + (same_bits<uint32_t>(uniform) * 0x9e3779b9U & 0x03030303U);
  }
}

__global__ void count_mismatches(const uint16_t* got, const uint16_t* expected, size_t count,
                                 int* mismatches) {
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += size_t{kBlocks} * kThreads) {
    const float want = upcast_bfloat16(expected[i]);
    if (!(fabsf(upcast_bfloat16(got[i]) - want) <= 0.05F + fabsf(want) / 100)) atomicAdd(mismatches, 1);
  }
}

class Sweep {
 public:
  Sweep() : gpu_(properties(0)) {
    for (std::byte** pool : {&pools_.bf16, &pools_.narrow, &pools_.fp32_scales, &pools_.ue8m0_scales,
                             &pools_.offsets, &outputs_, &expected_, &workspace_})
      check(cudaMalloc(pool, kPoolBytes), "allocating");
    check(cudaMalloc(&mismatches_, sizeof(int)), "allocating");
    check(cudaStreamCreate(&stream_), "creating a stream");
    for (cudaEvent_t* event : {&start_, &stop_}) check(cudaEventCreate(event), "creating an event");
    for (std::byte* pool : {pools_.bf16, pools_.narrow}) {
      sample_normals<<<kBlocks, kThreads, 0, stream_>>>(reinterpret_cast<uint16_t*>(pool), kPoolBytes / 2,
                                                        pool == pools_.narrow);
    }
    sample_scales<<<kBlocks, kThreads, 0, stream_>>>(reinterpret_cast<float*>(pools_.fp32_scales),
                                                     reinterpret_cast<uint32_t*>(pools_.ue8m0_scales),
                                                     kPoolBytes / 4);
  }

  void run(const TunedGemm& gemm, double slack, size_t most) {
    gemm_ = gemm;
    std::vector<int32_t> offsets;
    for (int64_t group = 0; group <= gemm.groups; ++group)
      offsets.push_back(static_cast<int32_t>(group * gemm.m));
    check(
        cudaMemcpy(pools_.offsets, offsets.data(), offsets.size() * sizeof(int32_t), cudaMemcpyHostToDevice),
        "copying");
    launch_fallback(queue(), problem(0, expected_), gpu_.sm_count);
    const auto predict = [&](const GpuGemmPlan& plan) {
      return estimate_microseconds(plan.shape, plan.config, gpu_);
    };
    std::vector<GpuGemmPlan> plans = gemm.plans(gpu_);
    plans.resize(std::min(plans.size(), most));
    const double best = predict(plans[0]);
    for (const GpuGemmPlan& plan : plans) {
      if (predict(plan) > slack * best) break;
      const std::string row = concatenate(gemm.kind.name, ',', gemm.groups, ',', gemm.m, ',', gemm.n, ',',
                                          gemm.k, ',', name_of(plan.config));
      const double time = microseconds(plan, best);
      if (mismatches(plan) != 0) fail(Failure::kDevice, "wrong result: ", row);
      std::cout << row << ',' << time << '\n';
    }
    std::cout.flush();
  }

 private:
  Queue queue() const { return {0, gpu_, stream_}; }
  GemmProblem problem(int64_t set, std::byte* results) const {
    return gemm_.problem(pools_, set * gemm_.input_bytes(), results);
  }

  // The median time of one launch, from replays of a graph of launches on different operands. Each replay
  // starts from a flushed L2 and a rested card.
  double microseconds(const GpuGemmPlan& plan, double predicted) {
    const int launches = std::clamp(static_cast<int>(600 / predicted), 2, 40);
    const int64_t sets = std::min<int64_t>(launches, kPoolBytes / gemm_.input_bytes());
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capturing");
    for (int i = 0; i < launches; ++i) launch_gemm(queue(), problem(i % sets, outputs_), plan, workspace_);
    check(cudaStreamEndCapture(stream_, &graph), "capturing");
    check(cudaGraphInstantiate(&executable, graph), "instantiating");
    check(cudaGraphUpload(executable, stream_), "uploading");

    std::array<float, 3> milliseconds{};
    for (float& sample : milliseconds) {
      const auto* cold = reinterpret_cast<const uint16_t*>(pools_.bf16 + kPoolBytes) - gpu_.l2_bytes;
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
    const int64_t results = gemm_.rows() * gemm_.n;
    check(cudaMemsetAsync(outputs_, 0xff, results * sizeof(uint16_t), stream_), "poisoning");
    check(cudaMemsetAsync(mismatches_, 0, sizeof(int), stream_), "clearing");
    launch_gemm(queue(), problem(0, outputs_), plan, workspace_);
    count_mismatches<<<kBlocks, kThreads, 0, stream_>>>(reinterpret_cast<const uint16_t*>(outputs_),
                                                        reinterpret_cast<const uint16_t*>(expected_), results,
                                                        mismatches_);
    int count = 0;
    check(cudaMemcpy(&count, mismatches_, sizeof(int), cudaMemcpyDeviceToHost), "checking");
    return count;
  }

  const Gpu& gpu_;
  Pools pools_;
  std::byte* workspace_ = nullptr;
  std::byte* outputs_ = nullptr;
  std::byte* expected_ = nullptr;
  int* mismatches_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
  TunedGemm gemm_{};
};

}  // namespace
}  // namespace ridgeline::gpu

int main(int argc, char** argv) {
  try {
    const double slack = argc > 1 ? std::stod(argv[1]) : 1.5;
    const size_t most = argc > 2 ? std::stoul(argv[2]) : 40;
    ridgeline::gpu::Sweep sweep;
    std::string kind;
    for (int64_t groups = 0, m = 0, n = 0, k = 0; std::cin >> kind >> groups >> m >> n >> k;)
      sweep.run({ridgeline::gemm_kind(kind), groups, m, n, k}, slack, most);
  } catch (const std::exception& error) {
    std::cerr << "ridgeline_sweep: " << error.what() << '\n';
    return 1;
  }
}
