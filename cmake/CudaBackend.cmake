# The CUDA back end. Its kernels are the object libraries ridgeline_cuda (any GPU), ridgeline_hopper (sm_90a) and
# ridgeline_portable (in its place on other GPUs). Its host code, cuda_host_sources, is optimised together with the
# operations.
include(CudaSources)
include(GenerateWgmma)
find_package(CUDAToolkit 12.5 REQUIRED)
set(cuda_runtime CUDA::cudart_static)

ridgeline_generate_wgmma("${generated}/wgmma_shapes.inc")

# CheckPtxas runs the rest of the command line, which starts with any other launcher. ccache replays ptxas's notes.
set(check_ptxas "${CMAKE_COMMAND}" "-DSTRICT=${RIDGELINE_WERROR}" -P "${CMAKE_CURRENT_LIST_DIR}/CheckPtxas.cmake" --
  ${CMAKE_CUDA_COMPILER_LAUNCHER})
add_library(ridgeline_hopper OBJECT ${hopper_sources})
set_target_properties(ridgeline_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real CUDA_COMPILER_LAUNCHER "${check_ptxas}")
target_compile_options(ridgeline_hopper PRIVATE -Xptxas=-v)

add_library(ridgeline_cuda OBJECT ${cuda_sources} src/backend/cuda/common/runtime/cluster_probe.cu)
set_target_properties(ridgeline_cuda PROPERTIES CUDA_ARCHITECTURES "80;90-real")

# The code for sm_90 comes from Ampere's PTX, as the driver would make it for a later card.
add_library(ridgeline_portable OBJECT ${portable_sources})
set_target_properties(ridgeline_portable PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(ridgeline_portable PRIVATE "--generate-code=arch=compute_80,code=[compute_80,sm_80,sm_90]")

foreach(target ridgeline_cuda ridgeline_hopper ridgeline_portable)
  target_link_libraries(${target} PRIVATE ridgeline_settings CUDA::cudart_static)
  target_include_directories(${target} PRIVATE "${generated}")
  target_compile_definitions(${target} PRIVATE $<$<BOOL:${RIDGELINE_CHECKED}>:RIDGELINE_CHECKED>)
  # The epilogue's rounding is specified, so multiplications and additions fuse only where the source says.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false -Xfatbin=-compress-all>)
  if(RIDGELINE_WERROR)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
  endif()
endforeach()
