# The CUDA back end. Its kernels are the object libraries ridgeline_cuda (any GPU) and ridgeline_hopper (sm_90a). Its
# host code, cuda_host_sources, is optimised together with the operations.
include(GenerateWgmma)
find_package(CUDAToolkit 12.5 REQUIRED)

set(generated "${PROJECT_BINARY_DIR}/generated")
ridgeline_generate_wgmma("${generated}/wgmma_shapes.inc")

# One source file for each row of the tile table, so that they compile in parallel.
set(tile_table "${PROJECT_SOURCE_DIR}/src/plan/gemm/tiles.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${tile_table}")
file(STRINGS "${tile_table}" tile_rows REGEX "^ +Tile{")
list(LENGTH tile_rows tile_count)
math(EXPR last_tile "${tile_count} - 1")
set(hopper_sources "")
foreach(tile RANGE ${last_tile})
  file(CONFIGURE OUTPUT "${generated}/tile_${tile}.cu" CONTENT "#include \"cuda/gemm/kernels.cuh\"
template const void* ridgeline::gpu::hopper_gemm_kernel<${tile}>(const ridgeline::HopperShape&);
")
  list(APPEND hopper_sources "${generated}/tile_${tile}.cu")
endforeach()

add_library(ridgeline_hopper OBJECT ${hopper_sources})
set_target_properties(ridgeline_hopper PROPERTIES
  CUDA_ARCHITECTURES 90a-real
  CUDA_COMPILER_LAUNCHER "${CMAKE_COMMAND};-P;${CMAKE_CURRENT_LIST_DIR}/CheckPtxas.cmake;--")
target_compile_options(ridgeline_hopper PRIVATE -Xptxas=-v)

set(cuda_host_sources
  src/cuda/backend.cpp
  src/cuda/gemm/launch.cpp
  src/cuda/gemm/scale_feed.cpp
  src/cuda/runtime/device.cpp
  src/cuda/runtime/driver.cpp
  src/cuda/runtime/launch.cpp
  src/cuda/runtime/tensor_map.cpp)

add_library(ridgeline_cuda OBJECT
  src/cuda/fill/fill.cu
  src/cuda/gemm/fallback.cu
  src/cuda/gemm/repack.cu
  src/cuda/gemm/transpose.cu
  src/cuda/moe/moe.cu
  src/cuda/quantize/dequantize.cu
  src/cuda/quantize/quantize.cu
  src/cuda/runtime/cluster_probe.cu)
set_target_properties(ridgeline_cuda PROPERTIES CUDA_ARCHITECTURES "80;90-real")

foreach(target ridgeline_cuda ridgeline_hopper)
  target_link_libraries(${target} PRIVATE ridgeline_settings CUDA::cudart_static)
  target_include_directories(${target} PRIVATE "${generated}")
  target_compile_definitions(${target} PRIVATE $<$<BOOL:${RIDGELINE_CHECKED}>:RIDGELINE_CHECKED>)
  # The epilogue's rounding is specified, so multiplications and additions fuse only where the source says.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false -Xfatbin=-compress-all>)
  if(RIDGELINE_WERROR)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
  endif()
endforeach()
if(RIDGELINE_WERROR)
  set_property(TARGET ridgeline_hopper PROPERTY CUDA_COMPILER_LAUNCHER
    "${CMAKE_COMMAND};-DSTRICT=ON;-P;${CMAKE_CURRENT_LIST_DIR}/CheckPtxas.cmake;--")
endif()
