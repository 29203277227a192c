# The kernels, unchanged, over the host model. Only `make test-ascend` builds and runs these, so
# the sanitized and cross builds leave them out.

set(ascend "${PROJECT_SOURCE_DIR}/ascend")
file(GLOB sources CONFIGURE_DEPENDS model/*.cc "${ascend}/host/*.cc" "${ascend}/kernels/*.cc"
  "${ascend}/ge/op_kernel/*.cpp")
add_library(onepass_ascend_model STATIC EXCLUDE_FROM_ALL ${sources} calls.cc graph_launch.cc)
target_include_directories(onepass_ascend_model PUBLIC model "${ascend}")
target_compile_options(onepass_ascend_model PRIVATE -ffp-contract=off)
target_link_libraries(onepass_ascend_model PUBLIC onepass_test_support Threads::Threads)
set_source_files_properties(model/core.cc model/cube_unit.cc model/global_memory.cc model/vector_unit.cc
  PROPERTIES COMPILE_OPTIONS -O2)

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
add_executable(onepass_ascend_tests EXCLUDE_FROM_ALL ${tests})
target_link_libraries(onepass_ascend_tests PRIVATE onepass_ascend_model)
target_compile_definitions(onepass_ascend_tests PRIVATE
  "ONEPASS_ASCEND_PAGE=\"${PROJECT_SOURCE_DIR}/docs/ascend.md\"")
# They only set calls up, and take longer to optimize than to run.
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O0)

add_executable(onepass_ascend_compare_on_model EXCLUDE_FROM_ALL compare.cc)
target_link_libraries(onepass_ascend_compare_on_model PRIVATE onepass_ascend_model)

if(ONEPASS_GE_LIBRARIES)
  add_subdirectory(ge)
endif()

if(ONEPASS_TORCH_DIR)
  include("${ascend}/torch/Extension.cmake")
  onepass_add_torch_extension(onepass_ascend_torch_on_model torch/device.cc)
  target_include_directories(onepass_ascend_torch_on_model PRIVATE . torch)
  target_compile_options(onepass_ascend_torch_on_model PRIVATE -O0)
  target_link_libraries(onepass_ascend_torch_on_model PRIVATE onepass_ascend_model)
endif()
