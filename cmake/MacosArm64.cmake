# A toolchain file that cross-compiles for Apple silicon with Zig's Clang. The variable ZIG in the environment
# holds the path of `zig`.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER "$ENV{ZIG}" cc -target aarch64-macos.13.0)
set(CMAKE_CXX_COMPILER "$ENV{ZIG}" c++ -target aarch64-macos.13.0)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
foreach(language C CXX)
  set(CMAKE_${language}_COMPILER_LAUNCHER "")
  set(CMAKE_${language}_ARCHIVE_CREATE "$ENV{ZIG} ar --format=darwin qcs <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_FINISH "")
endforeach()
# Zig ignores -bundle, and would link the Python extension as a program.
set(CMAKE_MODULE_LINKER_FLAGS_INIT -shared)
# Nothing is installed from this build.
set(CMAKE_INSTALL_NAME_TOOL true)
