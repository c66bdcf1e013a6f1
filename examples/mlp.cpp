// Runs a two-layer MLP on the CPU through the C++ API, with a workspace of the size that the call asks for.
#include <cstddef>
#include <cstdio>
#include <ridgeline/ridgeline.hpp>
#include <vector>

namespace {

struct Matrix {
  int64_t shape[2];
  std::vector<float> values;

  DLTensor view() { return {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0}; }
};

}  // namespace

int main() try {
  Matrix x{{1, 3}, {1, 2, 3.5}};
  Matrix w1{{2, 3}, {1, 0, -1, 1, 1, 1}};
  Matrix w2{{2, 2}, {1, 1, 1, -1}};
  Matrix out{{1, 2}, {0, 0}};

  ridgeline::MlpOptions options;
  options.activation = RL_ACTIVATION_RELU;
  ridgeline::Context context;
  std::vector<std::byte> workspace(
      ridgeline::mlp_workspace_size(context, out.view(), x.view(), w1.view(), w2.view(), options));
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  ridgeline::mlp(context, out.view(), x.view(), w1.view(), w2.view(), options);
  std::printf("%g %g\n", out.values[0], out.values[1]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
