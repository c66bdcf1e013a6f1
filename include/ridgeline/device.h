/* Memory on a WebGPU device, which is {kDLWebGPU, 0}. For CUDA, use CUDA's own allocator and streams.
 *
 * The environment variable RIDGELINE_WEBGPU_LIBRARY must hold the path of wgpu-native or Dawn.
 *
 * A handle is the `data` of a DLTensor, with any `byte_offset`, or the `workspace` of an rl_context. It is
 * not a pointer. Copies and operations are queued, and run in the order of their calls, from whichever
 * thread. */
#ifndef RIDGELINE_DEVICE_H_
#define RIDGELINE_DEVICE_H_

#include "ridgeline/ridgeline.h"

#ifdef __cplusplus
extern "C" {
#endif

RL_API rl_status rl_device_allocate(DLDevice device, size_t size, void** handle);

/* Operations that use the memory may still be queued. A null handle is ignored. */
RL_API rl_status rl_device_free(DLDevice device, void* handle);

/* Writes the first `size` bytes, and zeros after them up to a multiple of 4. The host's memory may be reused
 * at once. */
RL_API rl_status rl_copy_to_device(DLDevice device, void* handle, const void* host, size_t size);

/* These two wait until all that was queued is done. Nothing need start before one of them is called. */
RL_API rl_status rl_copy_to_host(DLDevice device, void* host, const void* handle, size_t size);
RL_API rl_status rl_device_synchronize(DLDevice device);

#ifdef __cplusplus
}
#endif

#endif /* RIDGELINE_DEVICE_H_ */
