#include "backend/webgpu/runtime/library.h"

#include <dlfcn.h>

#include "core/error.h"

namespace ridgeline::webgpu {

Library::Library(const Provider& provider) {
  const auto get_proc_address = reinterpret_cast<WGPUProcGetProcAddress>(provider.get_proc_address);
  void* handle = nullptr;
  if (get_proc_address == nullptr) {
    handle = dlopen(provider.path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail(Failure::kUnsupportedDevice, dlerror());
    device_poll = reinterpret_cast<decltype(device_poll)>(dlsym(handle, "wgpuDevicePoll"));
    create_trusted_module = reinterpret_cast<decltype(create_trusted_module)>(
        dlsym(handle, "wgpuDeviceCreateShaderModuleTrusted"));
  }
  const auto find = [&](const char* name) {
    void* function =
        handle != nullptr ? dlsym(handle, name) : reinterpret_cast<void*>(get_proc_address(view_of(name)));
    if (function == nullptr) fail(Failure::kUnsupportedDevice, provider.path, " has no function ", name);
    return function;
  };
#define RL_LOAD(name) name = reinterpret_cast<decltype(name)>(find("wgpu" #name));
  RL_WEBGPU_FUNCTIONS(RL_LOAD)
#undef RL_LOAD
}

}  // namespace ridgeline::webgpu
