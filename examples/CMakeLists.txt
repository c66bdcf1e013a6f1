# The C and C++ examples, against an installed ridgeline:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.20)
project(ridgeline_examples LANGUAGES C CXX)
find_package(ridgeline 0.2 REQUIRED)

add_executable(linear linear.c)
target_link_libraries(linear PRIVATE ridgeline::ridgeline)

add_executable(mlp mlp.cpp)
target_compile_features(mlp PRIVATE cxx_std_17)
target_link_libraries(mlp PRIVATE ridgeline::ridgeline)
