# The Ascend back end, for a machine with the CANN toolkit. docs/ascend.md says how to use it.

if(BUILD_SHARED_LIBS)
  message(FATAL_ERROR "The Ascend back end needs the static library: unset BUILD_SHARED_LIBS")
endif()
set(CMAKE_ASC_ARCHITECTURES dav-2201 CACHE STRING "The NPU's architecture; dav-2201 is Atlas A2")
find_package(ASC QUIET)
if(NOT ASC_FOUND OR NOT DEFINED ENV{ASCEND_HOME_PATH})
  message(FATAL_ERROR "ONEPASS_BUILD_ASCEND needs the CANN toolkit: install it, and source its set_env.sh")
endif()
enable_language(ASC)

# Shared, so that the Ascend C compiler links its own runtime in, and the C++ compiler does the rest.
add_library(onepass_ascend_kernels SHARED kernels/launch.cc)
set_source_files_properties(kernels/launch.cc PROPERTIES LANGUAGE ASC)
set_target_properties(onepass_ascend_kernels PROPERTIES LINKER_LANGUAGE ASC)
target_include_directories(onepass_ascend_kernels PUBLIC .)

file(GLOB sources CONFIGURE_DEPENDS host/*.cc)
add_library(onepass_ascend STATIC ${sources})
target_include_directories(onepass_ascend PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_options(onepass_ascend PRIVATE ${ONEPASS_WARNINGS})
target_link_libraries(onepass_ascend PUBLIC onepass onepass_ascend_kernels)

set(tests "${PROJECT_SOURCE_DIR}/tests")
find_library(ONEPASS_ACL ascendcl HINTS "$ENV{ASCEND_HOME_PATH}/lib64" REQUIRED)
add_executable(onepass_ascend_compare
  "${tests}/ascend/compare.cc" "${tests}/ascend/calls.cc" "${tests}/cpp/support/array.cc")
target_include_directories(onepass_ascend_compare PRIVATE "${tests}/cpp")
target_include_directories(onepass_ascend_compare SYSTEM PRIVATE "$ENV{ASCEND_HOME_PATH}/include")
target_compile_options(onepass_ascend_compare PRIVATE ${ONEPASS_WARNINGS})
target_link_libraries(onepass_ascend_compare PRIVATE onepass_ascend "${ONEPASS_ACL}")

if(ONEPASS_TORCH_NPU_DIR)
  include(torch/Extension.cmake)
  onepass_add_torch_extension(onepass_ascend_torch)
  target_include_directories(onepass_ascend_torch SYSTEM PRIVATE "${ONEPASS_TORCH_NPU_DIR}/include")
  target_link_directories(onepass_ascend_torch PRIVATE "${ONEPASS_TORCH_NPU_DIR}/lib")
  target_link_libraries(onepass_ascend_torch PRIVATE onepass_ascend torch_npu)
endif()
