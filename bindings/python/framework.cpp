#include "python/framework.h"

#include <ranges>

#include "core/error.h"
#include "python/gil.h"
#include "python/signature.h"

namespace ridgeline::python {
namespace {

// `out` is not among them if the caller gave it.
std::vector<NewResult> plan_results(const Framework& framework, PyObject* const* slots,
                                    const ResultTypes& types, Device device) {
  std::vector<NewResult> results;
  for (int i = slots[kOutSlot] != Py_None ? 1 : 0; i < types.size(); ++i) {
    const auto& quantized = types[i].quantized;
    results.push_back({tuple_of(parts_of(types[i]),
                                [&](const ResultType& part) { return framework.allocation(part, device); }),
                       quantized ? std::optional(quantized->scheme) : std::nullopt});
  }
  return results;
}

// Returns what the call returns, and appends each new array's address.
Object allocate_results(const Framework& framework, PyObject* const* slots,
                        const std::vector<NewResult>& planned, Device device, Addresses& addresses) {
  const bool has_out = slots[kOutSlot] != Py_None;
  if (planned.empty()) return share(slots[kOutSlot]);
  PyObject* neighbour = first_array(slots);
  const auto allocate = [&](const NewResult& result) {
    const auto part = [&](Py_ssize_t index) {
      addresses.push_back(nullptr);
      return framework.allocate(item(result.allocations.get(), index), neighbour, device, addresses.back());
    };
    if (!result.scheme) return part(0);
    const auto parts = std::views::iota(Py_ssize_t{0}, PyTuple_Size(result.allocations.get()));
    return make_quantized(tuple_of(parts, part).get(), *result.scheme);
  };
  if (!has_out && planned.size() == 1) return allocate(planned[0]);
  Object list = own(has_out ? Py_BuildValue("[O]", slots[kOutSlot]) : PyList_New(0));
  for (const NewResult& result : planned) {
    if (PyList_Append(list.get(), allocate(result).get()) != 0) throw PythonError();
  }
  return list;
}

Object plan_workspace(const Framework& framework, size_t bytes, Device device) {
  return bytes == 0 ? nullptr : framework.allocation({{static_cast<int64_t>(bytes)}, Dtype::kUint8}, device);
}

void mark_written(const Framework& framework, PyObject* argument) {
  if (argument == Py_None) return;
  PyObject* fields = quantized_fields(argument);
  const Object arrays =
      own(fields != nullptr ? PyTuple_GetSlice(fields, 0, item(fields, 2) == Py_None ? 2 : 3)
                            : PyTuple_Pack(1, argument));
  framework.mark_written(arrays.get());
}

// What a launch needs from the framework. The workspace is freed as soon as the launch is queued. That is
// safe, since PyTorch's and CuPy's allocators reuse a block only on the stream that it came from.
struct Resources {
  Resources(const Framework& framework, PyObject* const* slots, Device device, PyObject* workspace_allocation)
      : stream(framework.current_stream(device)) {
    if (workspace_allocation != nullptr)
      owner = framework.allocate(workspace_allocation, first_array(slots), device, workspace);
    mark_written(framework, slots[kOutSlot]);
    for (size_t i = 0; const InputSpec& spec : operation_at(slots[kOperationSlot]).inputs) {
      if (spec.written) mark_written(framework, item(slots[kInputsSlot], i));
      ++i;
    }
  }

  void* stream;
  Object owner;
  std::byte* workspace = nullptr;
};

// Returns null, with nothing written, if the arrays are not aligned, or do not overlap, as they did.
Object run_cached(const Framework& framework, PyObject* const* slots, const CachedCall& cached,
                  Addresses addresses) {
  Object results = allocate_results(framework, slots, cached.results, cached.device, addresses);
  if (!cached.program.suits(addresses)) return nullptr;
  const Resources resources(framework, slots, cached.device, cached.workspace.get());
  WithoutGil unlocked;
  cached.program.launch(addresses, resources.stream, resources.workspace);
  return results;
}

// A framework with no 8-bit floats makes uint8 in their place, which some formats read differently.
void check_new_scales(const Tensor& result, const ResultType& type) {
  if (result.parts == nullptr) return;
  const auto as_read = [](Dtype dtype) { return dtype == Dtype::kUint8 ? Dtype::kFloat8E8m0 : dtype; };
  if (const Dtype needed = parts_of(type)[1].dtype; as_read(result.parts->scales.dtype) != as_read(needed))
    fail(Failure::kInvalidType, "the scales would be ", name_of(needed),
         ", but these arrays have no such dtype");
}

[[gnu::noinline]] Object run_anew(const Framework& framework, PyObject* const* slots,
                                  const Signature& signature) {
  const auto read = [&](const ArrayName& name, PyObject* array, Tensor& tensor) {
    ArrayView view;
    framework.view(array, view);
    read_dlpack(name, view.tensor, tensor);
    tensor.read_only = view.read_only;
  };
  Call call(slots, signature.attributes(), read);
  const ResultTypes types = check_shapes(call.arguments());
  const Device device = call.arguments().device();
  std::vector<NewResult> planned = plan_results(framework, slots, types, device);
  Addresses addresses;
  Object results = allocate_results(framework, slots, planned, device, addresses);
  for (int i = types.size() - static_cast<int>(planned.size()); i < types.size(); ++i) {
    call.read_argument(Call::kFirstResult + i,
                       types.size() == 1 ? results.get() : PyList_GetItem(results.get(), i), read);
    check_new_scales(*call.arguments().results[i], types[i]);
  }
  check_memory(call.arguments());

  const Program program(call.arguments(), read_options(slots[kOptionsSlot]));
  Object workspace = plan_workspace(framework, program.workspace_bytes(), device);
  const Resources resources(framework, slots, device, workspace.get());
  signature.remember(
      {device, std::move(planned), std::move(workspace), CachedProgram(program, resources.workspace)});
  WithoutGil unlocked;
  program.launch(resources.stream, resources.workspace);
  return results;
}

}  // namespace

PyObject* first_array(PyObject* const* slots) {
  PyObject* found = slots[kOutSlot];
  for (Py_ssize_t i = 0; i < PyTuple_Size(slots[kInputsSlot]); ++i) {
    if (PyObject* input = item(slots[kInputsSlot], i); input != Py_None) {
      found = unprepared(input);
      break;
    }
  }
  if (found == Py_None) return nullptr;
  PyObject* fields = quantized_fields(found);
  return fields != nullptr ? item(fields, 0) : found;
}

Object run(const Framework& framework, PyObject* const* slots, const Signature& signature) {
  if (const auto cached = signature.recall()) {
    if (Object results = run_cached(framework, slots, *cached, signature.addresses())) return results;
  }
  return run_anew(framework, slots, signature);
}

}  // namespace ridgeline::python
