cmake_minimum_required(VERSION 3.26)
project(ridgeline_mlx LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# MLX's own CMake package would require cuDNN's headers in a CUDA build.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import mlx; print(*mlx.__path__[:1], end='')"
  OUTPUT_VARIABLE mlx_folder COMMAND_ERROR_IS_FATAL ANY)
find_library(mlx_library mlx PATHS "${mlx_folder}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

# mlx.core is imported first, so its library is already loaded, and no path to it is recorded.
function(add_module name)
  nanobind_add_module(${name} NB_STATIC NB_DOMAIN mlx NB_SUPPRESS_WARNINGS primitive.cpp)
  target_compile_definitions(${name} PRIVATE RIDGELINE_MLX_MODULE=${name})
  target_include_directories(${name} PRIVATE ../../include)
  target_include_directories(${name} SYSTEM PRIVATE "${mlx_folder}/include")
  target_link_libraries(${name} PRIVATE "${mlx_library}")
  install(TARGETS ${name} DESTINATION ridgeline_mlx)
endfunction()

add_module(_cpu)

# Every build of MLX has the headers of its CUDA back end. They include CUDA's and fmt's.
find_package(CUDAToolkit QUIET)
find_package(fmt QUIET)
if(CUDAToolkit_FOUND AND fmt_FOUND)
  add_module(_cuda)
  target_compile_definitions(_cuda PRIVATE RIDGELINE_MLX_CUDA)
  target_link_libraries(_cuda PRIVATE CUDA::toolkit fmt::fmt-header-only)
else()
  message(STATUS "ridgeline-mlx: building without CUDA, which needs the CUDA toolkit and fmt's headers")
endif()
