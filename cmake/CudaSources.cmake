# The CUDA back end's sources: hopper_sources, cuda_sources (any GPU) and cuda_host_sources.
set(generated "${PROJECT_BINARY_DIR}/generated")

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

set(cuda_sources
  src/cuda/fill/fill.cu
  src/cuda/gemm/fallback.cu
  src/cuda/gemm/gather_rows.cu
  src/cuda/gemm/repack.cu
  src/cuda/gemm/transpose.cu
  src/cuda/moe/moe.cu
  src/cuda/quantize/dequantize.cu
  src/cuda/quantize/quantize.cu)

set(cuda_host_sources
  src/cuda/backend.cpp
  src/cuda/gemm/launch.cpp
  src/cuda/gemm/scale_feed.cpp
  src/cuda/runtime/device.cpp
  src/cuda/runtime/driver.cpp
  src/cuda/runtime/launch.cpp
  src/cuda/runtime/tensor_map.cpp)
