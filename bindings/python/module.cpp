// ridgeline._native: the table of entries, and those that only describe the library.
#include "backend/cuda/plan/attention/portable_tiles.h"
#include "backend/cuda/plan/gemm/portable_tiles.h"
#include "backend/cuda/plan/gemm/tiles.h"
#include "python/call.h"
#include "python/exported.h"
#include "python/gil.h"
#include "python/pytorch.h"
#include "python/simulator.h"
#include "xla/handler.h"

namespace ridgeline::python {
namespace {

Object schemas() {
  return tuple_of(all_operations(), [](const Operation* operation) {
    const Object inputs = tuple_of(operation->inputs, [](const InputSpec& input) {
      const auto flag = [](bool value) { return value ? Py_True : Py_False; };
      const bool operand = input.kind == InputKind::kOperand || input.kind == InputKind::kOperandOrBareFp8;
      return own(PyTuple_Pack(3, make_string(input.name).get(), flag(input.optional), flag(operand)));
    });
    const Object attributes = tuple_of(operation->attributes, [](const AttributeSpec& attribute) {
      return own(
          PyTuple_Pack(2, make_string(attribute.name).get(), tuple_of(attribute.choices, make_string).get()));
    });
    return own(PyTuple_Pack(4, make_string(operation->name).get(), inputs.get(), attributes.get(),
                            make_string(operation->second_name).get()));
  });
}

Object dtypes() { return tuple_of(kDtypeNames, make_string); }

Object formats() {
  return tuple_of(kFormats, [](const FormatSpec& format) {
    return own(Py_BuildValue("(Ni)", make_string(format.name).release(), format.block_columns));
  });
}

Object devices() {
  std::vector<DeviceDescription> all;
  for (const DeviceKind kind : {DeviceKind::kCuda, DeviceKind::kCpu}) {
    if (const Backend* backend = backend_for(kind)) {
      for (const DeviceDescription& device : backend->devices()) all.push_back(device);
    }
  }
  return tuple_of(all, [](const DeviceDescription& device) {
    return own(Py_BuildValue(
        "{ss,si,ss,ss,ss,si,sL,sd,ss}", "kind", device.device.kind == DeviceKind::kCpu ? "cpu" : "cuda",
        "index", device.device.index, "name", device.name.c_str(), "architecture",
        device.architecture.c_str(), "path", device.path.c_str(), "processors", device.processors,
        "cache_bytes", static_cast<long long>(device.cache_bytes), "bytes_per_second",
        device.bytes_per_second, "unusable_because", device.unusable_because.c_str()));
  });
}

Object tiles() {
  return tuple_of(kTiles, [](const Tile& tile) {
    return own(Py_BuildValue("(NiiO)", make_string(name_of(tile.family, tile.role)).release(), tile.rows,
                             tile.columns, tile.ping_pong ? Py_True : Py_False));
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
    return own(Py_BuildValue("(iiiiOi)", tile.head_dim, tile.head_dim_v, tile.rows(), tile.keys,
                             tile.takes_mask ? Py_True : Py_False, tile.reduction_buffer_parts));
  });
}

Object built_with_cuda() { return own(PyBool_FromLong(backend_for(DeviceKind::kCuda) != nullptr ? 1 : 0)); }

Object version() { return make_string(RIDGELINE_VERSION); }

Object xla_handlers() {
  return tuple_of(std::array{DeviceKind::kCpu, DeviceKind::kCuda},
                  [](DeviceKind kind) { return own(PyCapsule_New(xla_handler(kind), nullptr, nullptr)); });
}

template <Object (*kBody)()>
PyObject* query_entry(PyObject* /*module*/, PyObject* /*unused*/) noexcept {
  try {
    return kBody().release();
  } catch (...) {
    return raise_current_exception(nullptr);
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
    return raise_current_exception(nullptr);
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
                         query<devices>("devices"),
                         query<tiles>("tiles"),
                         query<portable_tiles>("portable_tiles"),
                         query<attention_tiles<kAttentionTiles>>("attention_tiles"),
                         query<attention_tiles<kPortableAttentionTiles>>("portable_attention_tiles"),
                         query<built_with_cuda>("built_with_cuda"),
                         query<version>("version"),
                         query<xla_handlers>("xla_handlers"),
                         with_arguments<call_entry<check_exported, kOptionsSlot>>("check"),
                         with_arguments<call_entry<list_kernels, kCallSlots>>("kernels"),
                         with_arguments<call_entry<run_exported, kCallSlots + 2>>("run"),
                         with_arguments<call_entry<run_torch, kCallSlots>>("run_torch"),
                         with_arguments<call_entry<try_torch, kCallSlots>>("try_torch"),
                         with_arguments<call_entry<try_torch_guessing, kCallSlots>>("try_torch_guessing"),
                         query<class_names>("class_names"),
                         with_arguments<tool_entry<build_architecture, 4>>("architecture"),
                         with_arguments<tool_entry<simulate_works, 5>>("simulate"),
                         with_arguments<tool_entry<explain_timeline, 6>>("explain"),
                         {"bind_quantized", bind_quantized, METH_O, nullptr},
                         {"bind_prepared", bind_prepared, METH_O, nullptr},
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
    return ridgeline::python::raise_current_exception(nullptr);
  }
  return PyModule_Create(&ridgeline::python::definition);
}
