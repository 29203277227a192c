# With CMAKE_UNITY_BUILD, each layer of the library is compiled as one file. That is several times
# as quick, because most of a small file's time goes to the standard headers.

# Highway includes a kernel once for each target, so kernels stay apart. So does the one file that
# uses OpenMP, which the ONNX Runtime library replaces.
function(onepass_group_by_layer target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    file(STRINGS "${source}" stays_apart REGEX "^#include <(hwy/.*|omp.h)>")
    if(NOT stays_apart)
      cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}/src" OUTPUT_VARIABLE path)
      string(REGEX MATCH "^[a-z]+" layer "${path}")
      set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${layer})
    endif()
  endforeach()
endfunction()
