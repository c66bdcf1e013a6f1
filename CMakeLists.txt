cmake_minimum_required(VERSION 3.26)
project(ridgeline VERSION 0.1.0 LANGUAGES C CXX)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(CheckLanguage)

set(RIDGELINE_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, AUTO (if nvcc is found), or EMULATED (for tests)")
option(RIDGELINE_CHECKED "Give every barrier wait in the GPU kernels a deadline" OFF)
option(RIDGELINE_WERROR "Fail on compiler warnings, register spills and serialised wgmma" OFF)
option(RIDGELINE_PYTHON "Build the Python extension" OFF)
option(RIDGELINE_DEVELOPER "Build the C++ tests and the tuning tools" OFF)
set(RIDGELINE_SANITIZE "" CACHE STRING "Sanitizers for the host code, as -fsanitize takes them")

find_program(CCACHE ccache)
foreach(language C CXX CUDA)
  if(CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER "${CCACHE}")
  endif()
endforeach()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(RIDGELINE_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${RIDGELINE_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${RIDGELINE_SANITIZE})
endif()

if(RIDGELINE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
else()
  find_package(Python COMPONENTS Interpreter)
endif()
include(PackageHeaders)
find_package_headers(DLPACK_INCLUDE_DIR tvm_ffi dlpack/dlpack.h)
add_library(ridgeline_dlpack INTERFACE)
target_include_directories(ridgeline_dlpack SYSTEM INTERFACE "${DLPACK_INCLUDE_DIR}")

add_library(ridgeline_settings INTERFACE)
target_include_directories(ridgeline_settings INTERFACE src include)
target_compile_options(ridgeline_settings INTERFACE
  $<$<COMPILE_LANGUAGE:C,CXX>:-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off>
  $<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<BOOL:${RIDGELINE_WERROR}>>:-Werror>)
# GCC on x86 clears and copies structs with `rep`, whose start-up time is a sixth of planning a product.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mstringop-strategy=libcall has_stringop_strategy)
if(has_stringop_strategy)
  target_compile_options(ridgeline_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-mstringop-strategy=libcall>)
endif()
# A call from Python makes dozens of small calls back into the interpreter.
check_cxx_compiler_flag(-fno-plt has_no_plt)
if(has_no_plt)
  target_compile_options(ridgeline_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fno-plt>)
endif()

# A new source file needs no line here.
function(find_sources variable)
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/")
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" ${ARGN})
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

find_sources(plan_sources src/backend/cuda/plan/*.cpp)
add_library(ridgeline_plan STATIC ${plan_sources})
target_link_libraries(ridgeline_plan PUBLIC ridgeline_settings)

find_sources(sim_sources src/sim/*.cpp)
add_library(ridgeline_sim STATIC ${sim_sources})
target_link_libraries(ridgeline_sim PUBLIC ridgeline_plan)

# The micro-kernel is compiled once for each instruction set, and is the only code that may fuse a multiply-add.
set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags -mavx512f -mavx512bw)
endif()
set(backend_objects "")
foreach(isa ${instruction_sets})
  add_library(ridgeline_${isa} OBJECT src/backend/cpu/micro/microkernel.cpp)
  target_include_directories(ridgeline_${isa} PRIVATE src)
  target_compile_definitions(ridgeline_${isa} PRIVATE RIDGELINE_ISA=${isa})
  target_compile_options(ridgeline_${isa} PRIVATE ${${isa}_flags} -Wall -Wextra -ffp-contract=fast)
  list(APPEND backend_objects $<TARGET_OBJECTS:ridgeline_${isa}>)
endforeach()

set(with_cuda ${RIDGELINE_CUDA})
if(RIDGELINE_CUDA STREQUAL "AUTO")
  check_language(CUDA)
  set(with_cuda ${CMAKE_CUDA_COMPILER})
endif()
if(with_cuda)
  if(RIDGELINE_CUDA STREQUAL "EMULATED")
    include(EmulatedBackend)
  else()
    enable_language(CUDA)
    include(CudaBackend)
  endif()
  list(APPEND backend_objects $<TARGET_OBJECTS:ridgeline_cuda> $<TARGET_OBJECTS:ridgeline_hopper>
    $<TARGET_OBJECTS:ridgeline_portable>)
else()
  message(STATUS "ridgeline: building for the CPU only")
endif()

# Everything below the bindings.
find_package(Threads REQUIRED)
find_sources(ops_sources src/dispatch/*.cpp src/ops/*.cpp)
list(FILTER ops_sources EXCLUDE REGEX /c_)
find_sources(cpu_sources src/backend/cpu/*.cpp)
list(FILTER cpu_sources EXCLUDE REGEX /micro/)
if(RIDGELINE_CUDA STREQUAL "EMULATED")
  set(cpu_sources "")
endif()
add_library(ridgeline_ops STATIC ${backend_objects} ${cpu_sources} ${ops_sources})
# Operations and kernels register themselves, so no symbol refers to their files.
set(whole_library "$<LINK_LIBRARY:WHOLE_ARCHIVE,ridgeline_ops>")
# Otherwise GCC will not vectorise their branches and square roots, and its link-time optimiser brings errno back.
# No value changes.
set_source_files_properties(src/backend/cpu/activation.cpp src/backend/cpu/pack.cpp src/backend/cpu/streaming.cpp
  PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
# Its wide vectors never cross a call.
set_source_files_properties(src/backend/cpu/conv/winograd.cpp PROPERTIES COMPILE_OPTIONS -Wno-psabi)
set_source_files_properties(src/backend/cpu/random.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-trapping-math;-fno-math-errno;-fno-lto" SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(ridgeline_ops PUBLIC ridgeline_plan ridgeline_dlpack Threads::Threads)
target_compile_definitions(ridgeline_ops PUBLIC RIDGELINE_VERSION="${PROJECT_VERSION}")
if(with_cuda)
  target_sources(ridgeline_ops PRIVATE ${cuda_host_sources})
  target_compile_definitions(ridgeline_ops PRIVATE RIDGELINE_WITH_CUDA)
  target_link_libraries(ridgeline_ops PUBLIC ${cuda_runtime})
endif()
# Keeps the static CUDA runtime's symbols from meeting another copy's in the same process.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(ridgeline_ops INTERFACE LINKER:--exclude-libs,ALL)
endif()

# A call crosses a dozen small functions in as many files, and its host time is counted in tenths of a microsecond.
include(CheckIPOSupported)
set(has_lto OFF)
if(CMAKE_BUILD_TYPE STREQUAL "Release")
  check_ipo_supported(RESULT has_lto LANGUAGES CXX)
endif()
set_target_properties(ridgeline_plan ridgeline_ops PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${has_lto})

if(RIDGELINE_PYTHON)
  find_package_headers(XLA_INCLUDE_DIR jaxlib xla/ffi/api/ffi.h)
  Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
    bindings/python/call.cpp
    bindings/python/exported.cpp
    bindings/python/module.cpp
    bindings/python/pytorch.cpp
    bindings/python/signature.cpp
    bindings/python/simulator.cpp
    bindings/xla/handler.cpp)
  target_include_directories(_native PRIVATE bindings)
  target_include_directories(_native SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
  target_link_libraries(_native PRIVATE ${whole_library} ridgeline_sim)
  set_target_properties(_native PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${has_lto})
  install(TARGETS _native DESTINATION ridgeline COMPONENT python)
endif()

add_library(ridgeline SHARED src/dispatch/c_api.cpp src/ops/attention/c_attention.cpp src/dispatch/c_call.cpp src/ops/conv/c_conv.cpp
  src/ops/norm/c_norm.cpp src/ops/random/c_random.cpp)
target_include_directories(ridgeline PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(ridgeline PUBLIC $<BUILD_INTERFACE:ridgeline_dlpack> PRIVATE ${whole_library})
set_target_properties(ridgeline PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
# The standard library's templates would be exported too.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: rl_*; local: *; };")
  target_link_options(ridgeline PRIVATE "LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map")
endif()
add_library(ridgeline::ridgeline ALIAS ridgeline)
include(Install)

if(RIDGELINE_DEVELOPER)
  add_executable(ridgeline_fit tools/tune/fit.cpp)
  target_link_libraries(ridgeline_fit PRIVATE ridgeline_plan)
  if(with_cuda)
    add_executable(ridgeline_sweep tools/tune/sweep.cu)
    set_target_properties(ridgeline_sweep PROPERTIES CUDA_ARCHITECTURES 90-real)
    target_link_libraries(ridgeline_sweep PRIVATE ${whole_library})
  endif()
  # The standard headers are half the time of a sanitized or cross build. clang-tidy cannot read GCC's precompiled
  # ones, so the build that it checks has none.
  if(RIDGELINE_SANITIZE OR CMAKE_CROSSCOMPILING)
    foreach(target ridgeline_plan ridgeline_sim ridgeline_ops ridgeline)
      target_precompile_headers(${target} PRIVATE
        <algorithm> <array> <cmath> <functional> <memory> <optional> <span> <sstream> <string> <vector>)
    endforeach()
  endif()
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
