# The package of custom operators for CANN's graph engine. It is a project of its own, because CANN's
# modules take over the installation and the C++ ABI. docs/ascend.md says how to build it.

cmake_minimum_required(VERSION 3.22)
project(onepass_ascend_graph LANGUAGES CXX)

set(ASCEND_COMPUTE_UNIT ascend910b CACHE STRING "Any of ascend910b, ascend950, kirinx90 and kirin9030")
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
if(NOT DEFINED ENV{ASCEND_HOME_PATH})
  message(FATAL_ERROR "The package needs the CANN toolkit: install it, and source its set_env.sh")
endif()
find_package(ASC REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=0)
cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH ascend)
cmake_path(GET ascend PARENT_PATH root)
add_subdirectory("${root}" onepass EXCLUDE_FROM_ALL)

file(GLOB sources CONFIGURE_DEPENDS "${ascend}/host/*.cc")
add_library(planner STATIC ${sources})
target_compile_definitions(planner PRIVATE ONEPASS_ONLY_PLANS)
target_include_directories(planner PUBLIC "${ascend}" "${root}/src")
target_link_libraries(planner PUBLIC onepass intf_pub)

# The kernels include the headers of this tree, so the package holds binaries alone.
npu_op_package(onepass_ops TYPE RUN
  CONFIG VENDOR_NAME onepass INSTALL_PATH "${PROJECT_BINARY_DIR}" ENABLE_SOURCE_PACKAGE False)
# Without JOIN_OP_DEF, a chip would also get the operators that are not defined for it.
npu_op_code_gen(SRC "${PROJECT_SOURCE_DIR}/op_host/definitions.cc" PACKAGE onepass_ops JOIN_OP_DEF True
  OUT_DIR "${ASCEND_AUTOGEN_PATH}" COMPILE_OPTIONS -std=c++20 "-I${ascend}" "-I${root}/include")

npu_op_library(cust_optiling TILING op_host/tiling.cc)
npu_op_library(cust_op_proto GRAPH op_host/inference.cc)
target_link_libraries(cust_optiling PRIVATE planner platform)
target_link_libraries(cust_op_proto PRIVATE planner graph)

npu_op_kernel_sources(kernels KERNEL_DIR .)
npu_op_kernel_options(kernels ALL OPTIONS "-I${ascend}")
npu_op_kernel_library(kernels SRC_BASE "${PROJECT_SOURCE_DIR}/op_kernel" TILING_LIBRARY cust_optiling)
npu_op_package_add(onepass_ops LIBRARY cust_optiling cust_op_proto kernels)
npu_op_package_add(onepass_ops FILES op_graph/onepass_proto.h TYPE GRAPH)

add_library(onepass_fusion MODULE op_graph/fusion_pass.cc)
target_link_libraries(onepass_fusion PRIVATE planner graph register platform)
install(TARGETS onepass_fusion DESTINATION packages/vendors/onepass/custom_fusion_passes)

add_executable(onepass_graph_example EXCLUDE_FROM_ALL "${root}/examples/ascend/quantizer_graph.cc")
target_include_directories(onepass_graph_example PRIVATE op_graph)
target_link_libraries(onepass_graph_example PRIVATE onepass intf_pub graph graph_base ge_runner)
