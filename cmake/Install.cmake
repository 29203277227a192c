# Installs the library, its headers and its CMake package, as the component "library".

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/onepass")
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
install(TARGETS onepass EXPORT onepass INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/onepass TYPE INCLUDE)
install(EXPORT onepass NAMESPACE onepass:: FILE onepass-targets.cmake DESTINATION "${package_directory}")

file(CONFIGURE OUTPUT onepass-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
if("@OpenMP_CXX_FOUND@" AND NOT "@BUILD_SHARED_LIBS@")
  find_dependency(OpenMP COMPONENTS CXX)
endif()
include("${CMAKE_CURRENT_LIST_DIR}/onepass-targets.cmake")
]])
write_basic_package_version_file(onepass-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/onepass-config.cmake" "${PROJECT_BINARY_DIR}/onepass-config-version.cmake"
        DESTINATION "${package_directory}")
