# The CUDA back end's sources: hopper_sources, portable_sources, cuda_sources (any GPU) and cuda_host_sources.
include(GenerateTiles)
set(generated "${PROJECT_BINARY_DIR}/generated")

# The driver loads a file's kernels together, so a release has a file for each tile. Half of a file's compile time
# goes on headers, so builds for tests put several tiles in one.
set(tiles_share_files OFF)
if(RIDGELINE_CHECKED OR RIDGELINE_CUDA STREQUAL "EMULATED")
  set(tiles_share_files ON)
endif()

find_sources(hopper_sources src/backend/cuda/sm90/*.cu)
add_gemm_tiles(hopper_sources NAME hopper_gemm TABLE backend/cuda/plan/gemm/tiles.h TYPE Tile BUCKETS 11
  NAMESPACE ridgeline::gpu FUNCTION hopper_gemm_kernel PARAMETERS "const GemmShape&"
  DECLARED_IN backend/cuda/sm90/gemm/params.h DEFINED_IN backend/cuda/sm90/gemm/FAMILY_kernels.cuh)
add_indexed_tiles(hopper_sources attention backend/cuda/plan/attention/tiles.h AttentionTile{
  backend/cuda/sm90/attention/kernel.cuh "attention_kernel<TILE>(ridgeline::Dtype, ridgeline::gpu::AttentionVariant)")

find_sources(portable_sources src/backend/cuda/sm80/*.cu)
add_gemm_tiles(portable_sources NAME portable_gemm TABLE backend/cuda/plan/gemm/portable_tiles.h TYPE PortableTile
  BUCKETS 1 NAMESPACE ridgeline::gpu::portable FUNCTION gemm_kernel PARAMETERS "Dtype, LoadKind"
  DECLARED_IN backend/cuda/sm80/gemm/params.h DEFINED_IN backend/cuda/sm80/gemm/kernel.cuh)
add_indexed_tiles(portable_sources portable_attention backend/cuda/plan/attention/portable_tiles.h portable_tile
  backend/cuda/sm80/attention/kernel.cuh "portable_attention_kernel<TILE>(ridgeline::Dtype)")

find_sources(cuda_sources src/backend/cuda/common/*.cu)
list(FILTER cuda_sources EXCLUDE REGEX cluster_probe)

find_sources(cuda_host_sources src/backend/cuda/*.cpp)
list(FILTER cuda_host_sources EXCLUDE REGEX /plan/)
set_source_files_properties(${cuda_host_sources} PROPERTIES INCLUDE_DIRECTORIES "${generated}")
