#include "backend/webgpu/launch/dispatch.h"

#include "backend/webgpu/launch/shader_text.h"
#include "core/error.h"

namespace ridgeline::webgpu {
namespace {

// In the order of Unit.
constexpr std::array kUnitTypes = {"u32", "vec2u", "vec4u", "atomic<u32>"};

Variables variables_of(const View& view, const Access& access, Unit unit) {
  const auto flag = [](bool value) { return value ? "1" : "0"; };
  const int bytes = size_of(view.dtype);
  return {{"X", view.name},
          {"BINDING", concatenate("binding", access.binding)},
          {"PRESENT", flag(access.binding >= 0)},
          {"WRITTEN", flag(view.written)},
          {"VECTORIZED", flag(access.vectorized)},
          {"CHUNKED", flag(view.vector_width == 8)},
          {"BYTES", std::to_string(bytes)},
          {"TWO_BYTES", flag(bytes == 2)},
          {"FOUR_BYTES", flag(bytes == 4)},
          {"EIGHT_BYTES", flag(bytes == 8)},
          {"FLOAT16", flag(view.dtype == Dtype::kFloat16)},
          {"BFLOAT16", flag(view.dtype == Dtype::kBfloat16)},
          {"TWO_WORDS", flag(unit == Unit::kTwoWords)},
          {"FOUR_WORDS", flag(unit == Unit::kFourWords)},
          {"WORD", flag(unit == Unit::kWord)},
          {"ATOMIC", flag(unit == Unit::kAtomicWord)}};
}

}  // namespace

Dispatch& Dispatch::use_matrices() {
  const MatrixShape shape = recorder_.capabilities().matrix.value_or(MatrixShape{});
  uses_matrices_ = true;
  files_.push_back("subgroup_matrices");
  return constant("HALF_OPERANDS", shape.half_operands ? 1 : 0)
      .constant("FRAGMENT", shape.m)
      .constant("SUBGROUP_SIZE", shape.subgroup_size)
      .constant("CHUNK", shape.chunk());
}

// Every launch of one entry point names the same constants, parameters and arrays, in the same order.
std::string Dispatch::key(const BoundViews& bound) const {
  std::string key;
  key.reserve(256);
  for (const char* file : files_) key.append(file) += ' ';
  for (const Constant& each : constants_)
    key.append(reinterpret_cast<const char*>(&each.value), sizeof(each.value));
  for (int i = 0; i < views_.size(); ++i) {
    const auto [binding, vectorized, first] = bound.accesses[i];
    if (binding < 0) {
      key += '-';
      continue;
    }
    key += {static_cast<char>(binding), static_cast<char>(views_[i].dtype), static_cast<char>(vectorized),
            static_cast<char>(bound.units[binding]), static_cast<char>(bound.bindings[binding].writable)};
  }
  return key;
}

std::string Dispatch::text(const BoundViews& bound) const {
  std::string text;
  if (uses_matrices_) {
    // The offsets of matrix loads depend on the subgroup's index, which WGSL cannot know to be uniform in it.
    text =
        "enable f16;\nenable subgroups;\nenable chromium_experimental_subgroup_matrix;\n"
        "diagnostic(off, chromium.subgroup_matrix_uniformity);\n";
  }
  Variables variables;
  for (const auto& [name, value] : constants_) {
    variables[name] = std::to_string(value);
    text += concatenate("const ", name, " = ", value, ";\n");
  }
  text += "struct Params {\n";
  for (const Param& param : params_) text += concatenate("  ", param.name, ": ", param.type, ",\n");
  for (const View& view : views_) {
    text += concatenate("  ", view.name, "_first: i32,\n");
    for (int axis = 0; axis < kAxes; ++axis)
      text += concatenate("  ", view.name, "_stride", axis, ": i32,\n");
  }
  text += "}\n@group(0) @binding(0) var<uniform> p: Params;\n";
  for (int i = 0; i < bound.bindings.size(); ++i) {
    text += concatenate("@group(0) @binding(", i + 1, ") var<storage, ",
                        bound.bindings[i].writable ? "read_write" : "read", "> binding", i, ": array<",
                        kUnitTypes[static_cast<size_t>(bound.units[i])], ">;\n");
  }
  expand(shader_source("common"), {}, text);
  for (int i = 0; i < views_.size(); ++i) {
    const Access& access = bound.accesses[i];
    const Unit unit = access.binding < 0 ? Unit::kWord : bound.units[access.binding];
    expand(shader_source("array"), variables_of(views_[i], access, unit), text);
  }
  for (const char* file : files_) expand(shader_source(file), variables, text);
  return text;
}

void Dispatch::run(int64_t workgroups) {
  if (!recorder_.launches() || workgroups == 0) return;
  if (workgroups > kGridWidth * 65535)
    fail(Failure::kUnsupportedDevice, "the call needs ", workgroups,
         " workgroups, which is too many for WebGPU");
  integer("workgroups", workgroups).word("zero", 0);
  Gpu& gpu = recorder_.gpu();
  const BoundViews bound =
      bind({views_.begin(), views_.end()}, gpu.buffers, gpu.capabilities().binding_bytes);
  const std::span<const Binding> bindings(bound.bindings.begin(), bound.bindings.end());
  Pipeline& pipeline = gpu.pipelines[key(bound)];
  if (pipeline.handle == nullptr) pipeline = gpu.queue.compile(files_[0], text(bound), bindings);

  SmallVector<uint32_t, 128> words;
  for (const Param& param : params_) words.push_back(param.bits);
  for (int i = 0; i < views_.size(); ++i) {
    words.push_back(static_cast<uint32_t>(bound.accesses[i].first));
    for (int axis = 0; axis < kAxes; ++axis)
      words.push_back(views_[i].sizes[axis] > 1 ? static_cast<uint32_t>(views_[i].strides[axis]) : 0);
  }
  gpu.queue.dispatch(pipeline, bindings, {words.begin(), words.end()}, workgroups);
}

}  // namespace ridgeline::webgpu
