# What `cmake --install` gives to find_package(ridgeline): the shared library, its headers, and DLPack's one
# header, in a folder of its own so that it never replaces another copy.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/ridgeline")
set(dlpack_folder "${CMAKE_INSTALL_INCLUDEDIR}/ridgeline/third_party")
# Source that was written for an earlier minor version still compiles.
write_basic_package_version_file(ridgelineConfigVersion.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS ridgeline EXPORT ridgeline COMPONENT library
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}" "${dlpack_folder}")
install(DIRECTORY include/ridgeline TYPE INCLUDE COMPONENT library)
install(FILES "${DLPACK_INCLUDE_DIR}/dlpack/dlpack.h" DESTINATION "${dlpack_folder}/dlpack" COMPONENT library)
install(EXPORT ridgeline NAMESPACE ridgeline:: FILE ridgelineConfig.cmake DESTINATION "${package_folder}"
  COMPONENT library)
install(FILES "${PROJECT_BINARY_DIR}/ridgelineConfigVersion.cmake" DESTINATION "${package_folder}" COMPONENT library)
