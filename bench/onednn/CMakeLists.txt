find_package(dnnl CONFIG REQUIRED)
find_package(benchmark CONFIG REQUIRED)

add_executable(onepass_onednn EXCLUDE_FROM_ALL main.cc contest.cc norms.cc lstm.cc)
target_include_directories(onepass_onednn PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_options(onepass_onednn PRIVATE ${ONEPASS_WARNINGS})
target_link_libraries(onepass_onednn PRIVATE onepass DNNL::dnnl benchmark::benchmark)

# A packaged oneDNN may need a newer C++ library than the compiler has, and then brings it along.
get_target_property(library DNNL::dnnl LOCATION)
cmake_path(GET library PARENT_PATH directory)
target_link_directories(onepass_onednn PRIVATE "${directory}")
