# The graph's operators on GE's own libraries, which `make test-ascend-ge` is told where to find.

set(package "${ascend}/ge")
add_library(onepass_on_ge OBJECT EXCLUDE_FROM_ALL engine.cc "${package}/op_graph/fusion_pass.cc"
  "${package}/op_host/definitions.cc" "${package}/op_host/inference.cc" "${package}/op_host/tiling.cc")
target_include_directories(onepass_on_ge PUBLIC .. "${package}/op_graph")
target_include_directories(onepass_on_ge SYSTEM PUBLIC ${ONEPASS_GE_INCLUDE_DIRS})
target_link_libraries(onepass_on_ge PUBLIC onepass_ascend_model ${ONEPASS_GE_LIBRARIES})

add_executable(onepass_ge_tests EXCLUDE_FROM_ALL operators_test.cc fusion_test.cc)
add_executable(onepass_graph_example_on_model EXCLUDE_FROM_ALL session.cc
  "${PROJECT_SOURCE_DIR}/examples/ascend/quantizer_graph.cc")
foreach(target onepass_ge_tests onepass_graph_example_on_model)
  target_link_libraries(${target} PRIVATE onepass_on_ge)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF ENABLE_EXPORTS ON)
endforeach()
set_target_properties(onepass_on_ge PROPERTIES UNITY_BUILD OFF)
