#include "python/device_memory.h"

#include "backend/cpu/checksum.h"
#include "backend/webgpu/backend.h"
#include "core/error.h"
#include "dispatch/program.h"
#include "python/gil.h"

namespace ridgeline::python {
namespace {

constexpr Device kDevice{DeviceKind::kWebGpu, 0};

std::byte* address_of(PyObject* integer) {
  void* address = PyLong_AsVoidPtr(integer);
  if (address == nullptr && PyErr_Occurred() != nullptr) throw PythonError();
  return static_cast<std::byte*>(address);
}

void release(PyObject* capsule) {
  try {
    required_memory(kDevice).release(kDevice.index,
                                     static_cast<std::byte*>(PyCapsule_GetPointer(capsule, nullptr)));
  } catch (const Exception&) {  // NOLINT(bugprone-empty-catch)
    // A forked process has no device to release it on.
  }
}

template <auto kCopy>
Object copy(PyObject* const* arguments) {
  std::byte* to = address_of(arguments[0]);
  const std::byte* from = address_of(arguments[1]);
  const auto bytes = static_cast<size_t>(integer_of(arguments[2]));
  {
    const WithoutGil unlocked;
    (required_memory(kDevice).*kCopy)(kDevice.index, to, from, bytes);
  }
  return share(Py_None);
}

}  // namespace

Object offer_webgpu([[maybe_unused]] PyObject* const* arguments) {
#ifdef RIDGELINE_WITH_WEBGPU
  webgpu::offer({std::string(text_of(arguments[0])), address_of(arguments[1])});
#endif
  return share(Py_None);
}

Object lose_webgpu_device() {
#ifdef RIDGELINE_WITH_WEBGPU
  webgpu::lose_device();
#endif
  return share(Py_None);
}

Object device_allocate(PyObject* const* arguments) {
  std::byte* address =
      required_memory(kDevice).allocate(kDevice.index, static_cast<size_t>(integer_of(arguments[0])));
  const Object owner = own(PyCapsule_New(address, nullptr, release));
  return own(PyTuple_Pack(2, owner.get(), own(PyLong_FromVoidPtr(address)).get()));
}

Object copy_to_device(PyObject* const* arguments) { return copy<&DeviceMemory::copy_to_device>(arguments); }

Object copy_to_host(PyObject* const* arguments) { return copy<&DeviceMemory::copy_to_host>(arguments); }

Object host_checksum(PyObject* const* arguments) {
  const std::span bytes(address_of(arguments[0]), static_cast<size_t>(integer_of(arguments[1])));
  uint64_t checksum = 0;
  {
    const WithoutGil unlocked;
    checksum = cpu::checksum(bytes);
  }
  return own(PyLong_FromUnsignedLongLong(checksum));
}

Object device_synchronize() {
  {
    const WithoutGil unlocked;
    required_memory(kDevice).synchronize(kDevice.index);
  }
  return share(Py_None);
}

}  // namespace ridgeline::python
