// The WebGPU device's memory, for Python's DeviceArray. Addresses are integers.
#pragma once

#include "python/object.h"

namespace ridgeline::python {

// Takes (a library's path, the address of a wgpuGetProcAddress or 0).
Object offer_webgpu(PyObject* const* arguments);
Object lose_webgpu_device();

// Takes a size in bytes. Returns (a capsule that owns the memory, its address).
Object device_allocate(PyObject* const* arguments);
// These take (the address to write, the address to read, a size in bytes).
Object copy_to_device(PyObject* const* arguments);
Object copy_to_host(PyObject* const* arguments);
Object device_synchronize();

// Takes (a host address, a size in bytes). It shows whether a copy on the device is still current.
Object host_checksum(PyObject* const* arguments);

}  // namespace ridgeline::python
