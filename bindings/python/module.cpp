// ridgeline._native: the table of entries, and those that only describe the library.
#include "backend/cuda/plan/attention/portable_tiles.h"
#include "backend/cuda/plan/gemm/portable_tiles.h"
#include "backend/cuda/plan/gemm/tiles.h"
#include "python/call.h"
#include "python/deferred.h"
#include "python/described.h"
#include "python/device_memory.h"
#include "python/gil.h"
#include "python/ndarrays.h"
#include "python/pytorch.h"
#include "python/simulator.h"
#include "xla/handler.h"

namespace ridgeline::python {
namespace {

PyObject* borrowed_bool(bool value) { return value ? Py_True : Py_False; }

// The fields of each part of a schema are in the order of its class in _schema.py.
Object describe_input(const InputSpec& input) {
  const bool quantizable = input.kind == ArrayKind::kOperand || input.kind == ArrayKind::kOperandOrBareFp8;
  return own(PyTuple_Pack(6, make_string(input.name).get(), borrowed_bool(input.optional),
                          borrowed_bool(quantizable), borrowed_bool(input.written),
                          borrowed_bool(input.autocast), make_string(input.derived_from).get()));
}

Object describe_attribute(const AttributeSpec& attribute) {
  // In the order of AttributeType, and as PyTorch's schemas spell them.
  constexpr std::array kTypes = {"float", "int", "bool", "str", "int[]"};
  return own(PyTuple_Pack(3, make_string(attribute.name).get(),
                          make_string(kTypes[static_cast<size_t>(attribute.type)]).get(),
                          tuple_of(attribute.choices, make_string).get()));
}

Object describe_result(const ResultSpec& result) {
  return own(PyTuple_Pack(4, make_string(result.name).get(), borrowed_bool(result.required),
                          make_string(result.format_attribute).get(),
                          make_string(result.block_attribute).get()));
}

Object schemas() {
  return tuple_of(all_operations(), [](const Operation* operation) {
    return own(PyTuple_Pack(5, make_string(operation->name).get(),
                            tuple_of(operation->inputs, describe_input).get(),
                            tuple_of(operation->attributes, describe_attribute).get(),
                            tuple_of(operation->results, describe_result).get(),
                            borrowed_bool(operation->weight.axes != WeightSpec::kNone)));
  });
}

Object try_direct(PyObject* const* slots) {
  Object results = try_ndarrays(slots);
  return results != nullptr ? std::move(results) : try_torch(slots);
}

Object dtypes() { return tuple_of(kDtypeNames, make_string); }

Object formats() {
  return tuple_of(kFormats, [](const FormatSpec& format) {
    return own(Py_BuildValue("(Ni)", make_string(format.name).release(), format.block_columns));
  });
}

// Takes a kind's name. Listing a WebGPU device opens it, so the kinds are asked for one by one.
Object devices(PyObject* const* arguments) {
  const int kind =
      AttributeSpec::choice("the kind of device", kDeviceKindNames).index_of(text_of(arguments[0]));
  const Backend* backend = backend_for(static_cast<DeviceKind>(kind));
  const std::vector<DeviceDescription> all =
      backend != nullptr ? backend->devices() : std::vector<DeviceDescription>();
  return tuple_of(all, [](const DeviceDescription& device) {
    const std::string kind_name(kDeviceKindNames[static_cast<size_t>(device.device.kind)]);
    return own(Py_BuildValue(
        "{ss,si,ss,ss,ss,si,sL,sd,ss}", "kind", kind_name.c_str(), "index", device.device.index, "name",
        device.name.c_str(), "architecture", device.architecture.c_str(), "path", device.path.c_str(),
        "processors", device.processors, "cache_bytes", static_cast<long long>(device.cache_bytes),
        "bytes_per_second", device.bytes_per_second, "unusable_because", device.unusable_because.c_str()));
  });
}

Object tiles() {
  return tuple_of(kTiles, [](const Tile& tile) {
    return own(Py_BuildValue("(NiiO)", make_string(kind_of(tile)).release(), tile.rows, tile.columns,
                             tile.ping_pong ? Py_True : Py_False));
  });
}

Object portable_tiles() {
  return tuple_of(kPortableTiles, [](const PortableTile& tile) {
    return own(Py_BuildValue("(iiO)", tile.rows, tile.columns, tile.scaled() ? Py_True : Py_False));
  });
}

template <const auto& kTable>
Object attention_tiles() {
  return tuple_of(kTable, [](const AttentionTile& tile) {
    return own(Py_BuildValue("(iiiiiOOi)", static_cast<int>(tile.kind), tile.head_dim, tile.head_dim_v,
                             tile.rows(), tile.keys, tile.takes_mask ? Py_True : Py_False,
                             tile.needs_mask ? Py_True : Py_False, tile.reduction_buffer_parts));
  });
}

Object built_with_cuda() { return own(PyBool_FromLong(backend_for(DeviceKind::kCuda) != nullptr ? 1 : 0)); }

Object version() { return make_string(RIDGELINE_VERSION); }

Object xla_handlers() {
  return tuple_of(ridgeline::xla_handlers(),
                  [](void* handler) { return own(PyCapsule_New(handler, nullptr, nullptr)); });
}

template <Object (*kBody)()>
PyObject* query_entry(PyObject* /*module*/, PyObject* /*unused*/) noexcept {
  try {
    return kBody().release();
  } catch (...) {
    return raise_current_exception();
  }
}

template <Object (*kBody)()>
PyMethodDef query(const char* name) noexcept {
  return {name, query_entry<kBody>, METH_NOARGS, nullptr};
}

template <Object (*kBody)(PyObject* const*), Py_ssize_t kArgumentCount>
PyObject* tool_entry(PyObject* /*module*/, PyObject* const* slots, Py_ssize_t count) noexcept {
  if (count != kArgumentCount) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", kArgumentCount);
  try {
    return kBody(slots).release();
  } catch (...) {
    return raise_current_exception();
  }
}

template <auto kEntry>
PyMethodDef with_arguments(const char* name) noexcept {
  // Python's table holds every kind of entry as one pointer type.
  const auto erased = reinterpret_cast<void (*)()>(kEntry);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {query<schemas>("schemas"),
                         query<dtypes>("dtypes"),
                         query<formats>("formats"),
                         with_arguments<tool_entry<devices, 1>>("devices"),
                         query<tiles>("tiles"),
                         query<portable_tiles>("portable_tiles"),
                         query<attention_tiles<kAttentionTiles>>("attention_tiles"),
                         query<attention_tiles<kPortableAttentionTiles>>("portable_attention_tiles"),
                         query<attention_tiles<kFp8CacheTiles>>("fp8_cache_tiles"),
                         query<built_with_cuda>("built_with_cuda"),
                         query<version>("version"),
                         query<xla_handlers>("xla_handlers"),
                         with_arguments<call_entry<check_described, kOptionsSlot>>("check"),
                         with_arguments<call_entry<infer_described, kCallSlots>>("infer"),
                         with_arguments<call_entry<list_kernels, kCallSlots>>("kernels"),
                         with_arguments<call_entry<defer, kCallSlots>>("defer"),
                         with_arguments<call_entry<dense_workspace, kCallSlots>>("dense_workspace"),
                         {"plan_prepared", plan_prepared, METH_VARARGS, nullptr},
                         with_arguments<call_entry<try_direct, kCallSlots>>("try_direct"),
                         with_arguments<call_entry<run_torch, kCallSlots>>("run_torch"),
                         with_arguments<tool_entry<offer_webgpu, 2>>("offer_webgpu"),
                         query<lose_webgpu_device>("lose_webgpu_device"),
                         with_arguments<tool_entry<device_allocate, 1>>("device_allocate"),
                         with_arguments<tool_entry<copy_to_device, 3>>("copy_to_device"),
                         with_arguments<tool_entry<copy_to_host, 3>>("copy_to_host"),
                         with_arguments<tool_entry<host_checksum, 2>>("host_checksum"),
                         query<device_synchronize>("device_synchronize"),
                         with_arguments<call_entry<try_torch_guessing, kCallSlots>>("try_torch_guessing"),
                         query<class_names>("class_names"),
                         with_arguments<tool_entry<build_architecture, 4>>("architecture"),
                         with_arguments<tool_entry<simulate_works, 5>>("simulate"),
                         with_arguments<tool_entry<explain_timeline, 6>>("explain"),
                         {"bind_quantized", bind_quantized, METH_O, nullptr},
                         {"bind_prepared", bind_prepared, METH_O, nullptr},
                         {"bind_ndarrays", bind_ndarrays, METH_VARARGS, nullptr},
                         {"bind_torch", bind_torch, METH_VARARGS, nullptr},
                         {}};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "ridgeline._native", nullptr, -1, methods};

}  // namespace
}  // namespace ridgeline::python

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): Python fixes this name.
PyMODINIT_FUNC PyInit__native() {
  try {
    ridgeline::python::WithoutGil::find_main_thread();
  } catch (...) {
    return ridgeline::python::raise_current_exception();
  }
  return PyModule_Create(&ridgeline::python::definition);
}
