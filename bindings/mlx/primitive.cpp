// Any call of ridgeline's as a primitive of MLX. This file knows no operation: it passes MLX's buffers to a
// deferred call. It is built twice, with and without RIDGELINE_MLX_CUDA.
#include <mlx/backend/cpu/encoder.h>
#include <mlx/primitives.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ridgeline/deferred.h"

#ifdef RIDGELINE_MLX_CUDA
#include <mlx/backend/cuda/device.h>
#endif

namespace {

namespace mx = mlx::core;
namespace nb = nanobind;

using Arrays = std::vector<mx::array>;
using SharedCall = std::shared_ptr<rl_deferred_call>;

void raise_if(const char* failure) {
  if (failure != nullptr) throw std::invalid_argument(failure);
}

// The arrays' addresses and strides. It does not own their memory, which MLX keeps until the work is done.
class Bound {
 public:
  template <class AddressOf>
  Bound(const Arrays& inputs, const Arrays& outputs, AddressOf address_of) {
    for (const Arrays* arrays : {&inputs, &outputs}) {
      for (mx::array array : *arrays) {
        addresses_.push_back(array.size() == 0 ? nullptr : address_of(array));
        strides_.push_back(array.strides());
      }
    }
  }

  std::vector<rl_deferred_array> arrays() const {
    std::vector<rl_deferred_array> bound(addresses_.size());
    for (size_t i = 0; i < bound.size(); ++i)
      bound[i] = {.data = addresses_[i], .strides = strides_[i].data()};
    return bound;
  }

 private:
  std::vector<void*> addresses_;
  std::vector<mx::Strides> strides_;
};

class Call : public mx::Primitive {
 public:
  Call(mx::Stream stream, std::string name, SharedCall call)
      : Primitive(stream), name_(std::move(name)), call_(std::move(call)) {}

  const char* name() const override { return name_.c_str(); }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    allocate(outputs);
    const Bound bound(inputs, outputs, [](mx::array& array) { return array.data<void>(); });
    mx::array workspace = allocate_workspace(bound);
    auto& encoder = mx::cpu::get_command_encoder(stream());
    encoder.dispatch([call = call_, bound, scratch = workspace.data<void>()] {
      raise_if(call->launch(call.get(), bound.arrays().data(), nullptr, scratch));
    });
    encoder.add_temporary(std::move(workspace));
  }

#ifdef RIDGELINE_MLX_CUDA
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    auto& encoder = mx::cu::get_command_encoder(stream());
    encoder.device().make_current();
    allocate(outputs);
    if (std::ranges::all_of(outputs, [](const mx::array& array) { return array.size() == 0; })) return;
    const Bound bound(inputs, outputs, [](mx::array& array) { return mx::gpu_ptr<void>(array); });
    // Nothing may be allocated while the stream is captured.
    mx::array workspace = allocate_workspace(bound);
    encoder.add_temporary(workspace);
    for (const mx::array& input : inputs) encoder.set_input_array(input);
    for (const mx::array& output : outputs) encoder.set_output_array(output);
    auto capture = encoder.capture_context();
    const char* failure =
        call_->launch(call_.get(), bound.arrays().data(), static_cast<cudaStream_t>(encoder.stream()),
                      mx::gpu_ptr<void>(workspace));
    capture.discard = failure != nullptr;
    raise_if(failure);
  }
#else
  void eval_gpu(const Arrays& /*inputs*/, Arrays& /*outputs*/) override {
    throw std::logic_error(name_ + " was put on a GPU's stream, but this module runs only on the CPU");
  }
#endif

 private:
  // MLX exports only this allocator, whose memory both the CPU and a GPU can reach.
  static void allocate(Arrays& outputs) {
    for (mx::array& output : outputs) output.set_data(mx::allocator::malloc(output.nbytes()));
  }

  mx::array allocate_workspace(const Bound& bound) const {
    size_t bytes = 0;
    raise_if(call_->workspace_size(call_.get(), bound.arrays().data(), &bytes));
    // MLX's sizes have 32 bits.
    constexpr int kRow = 256;
    mx::array workspace({static_cast<int>(bytes / kRow + 1), kRow}, mx::uint8, nullptr, {});
    workspace.set_data(mx::allocator::malloc(workspace.nbytes()));
    return workspace;
  }

  std::string name_;
  SharedCall call_;
};

Arrays make_results(const std::string& name, const nb::capsule& capsule, const Arrays& inputs,
                    const std::vector<std::vector<int>>& shapes, const std::vector<mx::Dtype>& dtypes,
                    mx::Stream stream) {
  const auto* given =
      static_cast<rl_deferred_call*>(PyCapsule_GetPointer(capsule.ptr(), RL_DEFERRED_CAPSULE));
  if (given == nullptr) {
    PyErr_Clear();
    throw nb::import_error("ridgeline-mlx was built for another release of ridgeline, so install it again");
  }
  std::vector<mx::Shape> sizes;
  sizes.reserve(shapes.size());
  for (const auto& shape : shapes) sizes.emplace_back(shape.begin(), shape.end());
  const auto primitive = std::make_shared<Call>(stream, name, SharedCall(given->copy(given), given->release));
  return mx::array::make_arrays(std::move(sizes), dtypes, primitive, inputs);
}

}  // namespace

// NOLINTNEXTLINE: nanobind's macro defines the module.
NB_MODULE(RIDGELINE_MLX_MODULE, module) { module.def("make_results", make_results); }
