# A library for torch.ops.load_library, built against the PyTorch in ONEPASS_TORCH_DIR.

function(onepass_add_torch_extension name)
  if(NOT EXISTS "${ONEPASS_TORCH_DIR}/include/torch/library.h")
    message(FATAL_ERROR "ONEPASS_TORCH_DIR must be the folder of the torch package")
  endif()
  add_library(${name} MODULE EXCLUDE_FROM_ALL "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/operators.cc" ${ARGN})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_include_directories(${name} SYSTEM PRIVATE "${ONEPASS_TORCH_DIR}/include")
  target_compile_options(${name} PRIVATE ${ONEPASS_WARNINGS})
  # PyTorch is loaded first, so its libraries need no search path.
  set_target_properties(${name} PROPERTIES SKIP_BUILD_RPATH ON)
  target_link_directories(${name} PRIVATE "${ONEPASS_TORCH_DIR}/lib")
  target_link_libraries(${name} PRIVATE torch_cpu c10)
endfunction()
