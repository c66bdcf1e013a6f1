# An installed GoogleTest is used if there is one.
include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_executable(ridgeline_unit_tests
  attention_plan_test.cpp core_test.cpp groups_test.cpp overlap_test.cpp plan_test.cpp replay_test.cpp)
target_link_libraries(ridgeline_unit_tests PRIVATE ridgeline_ops GTest::gtest_main)
add_test(NAME unit COMMAND ridgeline_unit_tests)

if(with_cuda AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(NOT TARGET ridgeline_emulator)
    add_subdirectory(../emulator emulator)
  endif()
  add_executable(ridgeline_emulated_tests emulator_test.cpp grouped_scheduler_test.cpp)
  target_link_libraries(ridgeline_emulated_tests PRIVATE ridgeline_emulator GTest::gtest_main)
  add_test(NAME emulated COMMAND ridgeline_emulated_tests)
endif()

# These see only the public headers and the shared library.
add_executable(ridgeline_api_tests api_test.cpp)
target_link_libraries(ridgeline_api_tests PRIVATE ridgeline::ridgeline GTest::gtest_main)
add_test(NAME api COMMAND ridgeline_api_tests)
if(with_cuda)
  target_sources(ridgeline_api_tests PRIVATE gpu_api_test.cpp)
  target_link_libraries(ridgeline_api_tests PRIVATE CUDA::cudart_static)
endif()

add_executable(ridgeline_c_example "${PROJECT_SOURCE_DIR}/examples/linear.c")
target_link_libraries(ridgeline_c_example PRIVATE ridgeline::ridgeline)
add_test(NAME c_example COMMAND ridgeline_c_example)
set_tests_properties(c_example PROPERTIES PASS_REGULAR_EXPRESSION "^0 6.5\n$")
