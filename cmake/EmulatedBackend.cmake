# The CUDA back end, compiled for the host against tests/emulator. It takes the CPU back end's place.
include(CudaSources)
find_package(CUDAToolkit 12.5 REQUIRED)
add_subdirectory(tests/emulator)
set(cuda_runtime ridgeline_emulator)

# Headers that stand in for our inline PTX and for the toolkit's <cuda/ptx>, by coming first on the include path.
file(GLOB replaced RELATIVE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/src/backend/cuda/common/ptx/*.cuh")
list(TRANSFORM replaced PREPEND "ours/")
foreach(header ${replaced} "toolkit/cuda/ptx")
  file(CONFIGURE OUTPUT "${generated}/${header}" CONTENT "#include \"emulator/instructions.h\"\n")
endforeach()

set_source_files_properties(${hopper_sources} ${portable_sources} ${cuda_sources} PROPERTIES LANGUAGE CXX)
add_library(ridgeline_hopper OBJECT ${hopper_sources})
add_library(ridgeline_cuda OBJECT ${cuda_sources})
add_library(ridgeline_portable OBJECT ${portable_sources})
foreach(target ridgeline_cuda ridgeline_hopper ridgeline_portable)
  target_link_libraries(${target} PRIVATE ridgeline_emulator)
  target_include_directories(${target} BEFORE PRIVATE "${generated}/ours" "${generated}/toolkit")
  target_compile_options(${target} PRIVATE -O1 -w -Wno-psabi -fno-strict-aliasing)
  target_precompile_headers(${target} PRIVATE tests/emulator/instructions.h)
endforeach()
