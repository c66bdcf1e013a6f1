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

set(hopper_sources src/backend/cuda/sm90/conv/winograd.cu src/backend/cuda/sm90/mlp/mlp.cu)
add_tile_sources(hopper_sources tile backend/cuda/plan/gemm/tiles.h Tile{ backend/cuda/sm90/gemm/kernels.cuh
  "hopper_gemm_kernel<TILE>(const ridgeline::GemmShape&)")
add_tile_sources(hopper_sources attention backend/cuda/plan/attention/tiles.h AttentionTile{ backend/cuda/sm90/attention/kernel.cuh
  "attention_kernel<TILE>(ridgeline::Dtype)")

set(portable_sources src/backend/cuda/sm80/gemm/add_splits.cu)
add_tile_sources(portable_sources portable_tile backend/cuda/plan/gemm/portable_tiles.h PortableTile{ backend/cuda/sm80/gemm/kernel.cuh
  "portable::gemm_kernel<TILE>(ridgeline::Dtype, ridgeline::gpu::portable::Feed)")
add_tile_sources(portable_sources portable_attention backend/cuda/plan/attention/portable_tiles.h portable_tile
  backend/cuda/sm80/attention/kernel.cuh "portable_attention_kernel<TILE>(ridgeline::Dtype)")

find_sources(cuda_sources src/backend/cuda/common/*.cu)
list(FILTER cuda_sources EXCLUDE REGEX cluster_probe)

find_sources(cuda_host_sources src/backend/cuda/*.cpp)
list(FILTER cuda_host_sources EXCLUDE REGEX /plan/)
