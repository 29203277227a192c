onepass_find_headers(onnxruntime_headers
  HEADER onnxruntime_c_api.h
  VERSION_REGEX "#define ORT_API_VERSION (2[3-9]|[3-9][0-9])\n"
  URL https://github.com/microsoft/onnxruntime/releases/download/v1.24.2/onnxruntime-linux-x64-1.24.2.tgz
  SUBDIR onnxruntime/core/session
  CONDA "onnxruntime-cpp=1.24.2=*cpu"
  PINNED *_c_api.h
  SHA256 6d7a377071fd5f70d4db9bb0d2ca8c888d24b298c3dca11d369e76630d0c3196)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
# The nodes run on their session's threads. So the library's one file that uses OpenMP is compiled
# again without it, and the linker then leaves OpenMP out.
add_library(onepass_ort MODULE ${sources} "${PROJECT_SOURCE_DIR}/src/runtime/executor.cc")
target_include_directories(onepass_ort PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_options(onepass_ort PRIVATE ${ONEPASS_WARNINGS} $<$<CONFIG:Release>:-O2>)
target_link_libraries(onepass_ort PRIVATE onepass onnxruntime_headers)
if(NOT APPLE)
  # ONNX Runtime unloads a library with its session options, while threads still hold its scratch.
  target_link_options(onepass_ort PRIVATE "LINKER:-z,nodelete" "LINKER:--exclude-libs,ALL" "LINKER:--as-needed")
endif()
install(TARGETS onepass_ort LIBRARY DESTINATION onepass COMPONENT python)
