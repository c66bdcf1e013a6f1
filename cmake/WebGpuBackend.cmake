# The WebGPU back end, as the object library ridgeline_webgpu. It needs only webgpu.h, since it loads an
# implementation at run time.
find_package_headers(WEBGPU_INCLUDE_DIR wgpu webgpu.h resources)
find_sources(webgpu_sources src/backend/webgpu/*.cpp)
find_sources(shaders src/backend/webgpu/shaders/*.wgsl)
set(embedded "${PROJECT_BINARY_DIR}/generated/shaders.cpp")
add_custom_command(OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${PROJECT_SOURCE_DIR}/src/backend/webgpu/shaders" "-DOUTPUT=${embedded}"
    -P "${CMAKE_CURRENT_LIST_DIR}/EmbedShaders.cmake"
  DEPENDS ${shaders} "${CMAKE_CURRENT_LIST_DIR}/EmbedShaders.cmake")
add_library(ridgeline_webgpu OBJECT ${webgpu_sources} "${embedded}")
target_link_libraries(ridgeline_webgpu PRIVATE ridgeline_settings)
target_include_directories(ridgeline_webgpu SYSTEM PRIVATE "${WEBGPU_INCLUDE_DIR}")
