file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(onepass_mindspore MODULE ${sources})
target_include_directories(onepass_mindspore PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_options(onepass_mindspore PRIVATE ${ONEPASS_WARNINGS} $<$<CONFIG:Release>:-O2>)
target_link_libraries(onepass_mindspore PRIVATE onepass)
if(NOT APPLE)
  # MindSpore unloads a library with its kernels, while threads still hold its scratch.
  target_link_options(onepass_mindspore PRIVATE "LINKER:-z,nodelete"
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endif()
install(TARGETS onepass_mindspore LIBRARY DESTINATION onepass COMPONENT python)
