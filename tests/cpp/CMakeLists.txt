# An installed GoogleTest is used if there is one. Another CPU needs its sources, which Debian also installs.
include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
if(CMAKE_CROSSCOMPILING AND EXISTS /usr/src/googletest)
  set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST /usr/src/googletest)
endif()
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

include_directories(.)
add_executable(ridgeline_unit_tests
  backend/attention_plan_test.cpp core/core_test.cpp problem/groups_test.cpp dispatch/overlap_test.cpp backend/plan_test.cpp dispatch/cached_program_test.cpp)
target_link_libraries(ridgeline_unit_tests PRIVATE ${whole_library} GTest::gtest_main)
add_test(NAME unit COMMAND ridgeline_unit_tests)

if(with_cuda AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(NOT TARGET ridgeline_emulator)
    add_subdirectory(../emulator emulator)
  endif()
  add_executable(ridgeline_emulated_tests backend/emulator_test.cpp backend/grouped_scheduler_test.cpp)
  target_link_libraries(ridgeline_emulated_tests PRIVATE ridgeline_emulator GTest::gtest_main)
  add_test(NAME emulated COMMAND ridgeline_emulated_tests)
endif()

# These see only the public headers and the shared library.
add_executable(ridgeline_api_tests api/api_test.cpp)
target_link_libraries(ridgeline_api_tests PRIVATE ridgeline::ridgeline GTest::gtest_main)
add_test(NAME api COMMAND ridgeline_api_tests)
if(RIDGELINE_WEBGPU)
  target_sources(ridgeline_api_tests PRIVATE api/device_test.cpp)
endif()
if(with_cuda)
  target_sources(ridgeline_api_tests PRIVATE api/gpu_api_test.cpp)
  target_link_libraries(ridgeline_api_tests PRIVATE CUDA::cudart_static)
endif()

add_executable(ridgeline_cpu_tests backend/cpu_kernels_test.cpp)
target_link_libraries(ridgeline_cpu_tests PRIVATE ridgeline::ridgeline GTest::gtest_main)
# The emulator takes the CPU back end's place.
if(NOT RIDGELINE_CUDA STREQUAL "EMULATED")
  foreach(isa ${instruction_sets})
    if(isa STREQUAL "baseline" AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
      set(isa neon)
    endif()
    add_test(NAME cpu_${isa} COMMAND ridgeline_cpu_tests)
    set_tests_properties(cpu_${isa} PROPERTIES
      ENVIRONMENT RIDGELINE_CPU_PATH=${isa} SKIP_REGULAR_EXPRESSION "on this CPU must be one of")
  endforeach()
endif()

# A program that loads a sanitized library must be built in the same way.
if(NOT CMAKE_CROSSCOMPILING AND NOT RIDGELINE_SANITIZE)
  add_test(NAME installed_examples COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}"
    "-DEXAMPLES=${PROJECT_SOURCE_DIR}/examples" "-DGENERATOR=${CMAKE_GENERATOR}"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/InstalledExamples.cmake")
endif()
