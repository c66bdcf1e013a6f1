# The CUDA back end's sources: hopper_sources, portable_sources, cuda_sources (any GPU) and cuda_host_sources.
set(generated "${PROJECT_BINARY_DIR}/generated")

# The driver loads a file's kernels together, so a release has a file for each tile. Half of a file's compile time
# goes on headers, so builds for tests put several tiles in one.
set(tiles_per_file 1)
if(RIDGELINE_CHECKED OR RIDGELINE_CUDA STREQUAL "EMULATED")
  set(tiles_per_file 7)
endif()

# Instantiates each row of a table of tiles. In `instance`, TILE stands for the row's index.
function(add_tile_sources sources prefix table row_start header instance)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/${table}")
  file(STRINGS "${PROJECT_SOURCE_DIR}/src/${table}" rows REGEX "^ +${row_start}")
  list(LENGTH rows count)
  math(EXPR last "${count} - 1")
  set(includes "")
  foreach(tile RANGE ${last})
    string(REPLACE TILE ${tile} function "${instance}")
    file(CONFIGURE OUTPUT "${generated}/${prefix}_${tile}.cu"
      CONTENT "#include \"${header}\"\ntemplate const void* ridgeline::gpu::${function};\n")
    string(APPEND includes "#include \"${prefix}_${tile}.cu\"\n")
    math(EXPR left "(${last} - ${tile}) % ${tiles_per_file}")
    if(left EQUAL 0)
      file(CONFIGURE OUTPUT "${generated}/${prefix}s_to_${tile}.cu" CONTENT "${includes}")
      list(APPEND ${sources} "${generated}/${prefix}s_to_${tile}.cu")
      set(includes "")
    endif()
  endforeach()
  set(${sources} ${${sources}} PARENT_SCOPE)
endfunction()

set(hopper_sources src/cuda/conv/winograd.cu src/cuda/mlp/mlp.cu)
add_tile_sources(hopper_sources tile plan/gemm/tiles.h Tile{ cuda/gemm/kernels.cuh
  "hopper_gemm_kernel<TILE>(const ridgeline::GemmShape&)")
add_tile_sources(hopper_sources attention plan/attention/tiles.h AttentionTile{ cuda/attention/kernel.cuh
  "attention_kernel<TILE>(ridgeline::Dtype)")

set(portable_sources src/cuda/gemm/portable/add_splits.cu)
add_tile_sources(portable_sources portable_tile plan/gemm/portable_tiles.h PortableTile{ cuda/gemm/portable/kernel.cuh
  "portable::gemm_kernel<TILE>(ridgeline::Dtype, ridgeline::gpu::portable::Feed)")
add_tile_sources(portable_sources portable_attention plan/attention/portable_tiles.h portable_tile
  cuda/attention/portable/kernel.cuh "portable_attention_kernel<TILE>(ridgeline::Dtype)")

set(cuda_sources
  src/cuda/attention/bounds.cu
  src/cuda/attention/fallback.cu
  src/cuda/attention/merge.cu
  src/cuda/conv/depthwise.cu
  src/cuda/conv/depthwise_runs.cu
  src/cuda/conv/fallback.cu
  src/cuda/conv/few_channels.cu
  src/cuda/conv/filter_transform.cu
  src/cuda/conv/unfold.cu
  src/cuda/fill/fill.cu
  src/cuda/gemm/fallback.cu
  src/cuda/gemm/gather_rows.cu
  src/cuda/gemm/repack.cu
  src/cuda/gemm/transpose.cu
  src/cuda/moe/moe.cu
  src/cuda/norm/group_norm.cu
  src/cuda/norm/row_norm.cu
  src/cuda/norm/short_rows.cu
  src/cuda/quantize/dequantize.cu
  src/cuda/quantize/quantize.cu
  src/cuda/random/random.cu
  src/cuda/sum/sum.cu)

set(cuda_host_sources
  src/cuda/attention/launch.cpp
  src/cuda/backend.cpp
  src/cuda/conv/launch.cpp
  src/cuda/gemm/launch.cpp
  src/cuda/gemm/portable/launch.cpp
  src/cuda/gemm/scale_feed.cpp
  src/cuda/runtime/device.cpp
  src/cuda/runtime/driver.cpp
  src/cuda/runtime/launch.cpp
  src/cuda/runtime/tensor_map.cpp)
