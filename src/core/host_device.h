// Marks functions that one source provides to both the host and the GPU.
#pragma once

#ifdef __CUDACC__
#define RL_HOST_DEVICE __host__ __device__ __forceinline__
#define RL_DEVICE __device__ __forceinline__
#else
#define RL_HOST_DEVICE inline
#endif
