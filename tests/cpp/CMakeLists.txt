find_package(GTest QUIET)
if(NOT GTest_FOUND)
  onepass_find_headers(gtest
    HEADER gtest/gtest.h
    VERSION_REGEX "GTEST_SKIP"
    URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    SUBDIR googletest
    CONDA gtest=1.14.0
    PINNED gtest/*.h
    SHA256 4ef10c6d0b13427d16fccd519fcebea0ace876f8070b250e5108dc7322cd93ec)
  cmake_path(GET gtest_INCLUDE_DIR PARENT_PATH root)
  if(EXISTS "${root}/src/gtest-all.cc")
    add_library(gtest_built STATIC "${root}/src/gtest-all.cc" "${root}/src/gtest_main.cc")
    target_include_directories(gtest_built PRIVATE "${root}")
    target_link_libraries(gtest_built PUBLIC gtest Threads::Threads)
    add_library(GTest::gtest_main ALIAS gtest_built)
  else()
    find_package(GTest CONFIG REQUIRED PATHS "${root}" NO_DEFAULT_PATH)
  endif()
endif()

file(GLOB support CONFIGURE_DEPENDS support/*.cc)
add_library(onepass_test_support STATIC ${support})
target_include_directories(onepass_test_support PUBLIC . "${PROJECT_SOURCE_DIR}/src")
target_compile_options(onepass_test_support PUBLIC ${ONEPASS_WARNINGS} -O1)
target_link_libraries(onepass_test_support PUBLIC onepass GTest::gtest_main Threads::Threads)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cc)
add_executable(onepass_tests ${sources})
target_link_libraries(onepass_tests PRIVATE onepass_test_support highway)
set_source_files_properties(cpu/gemm/amx_test.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

target_link_options(onepass_tests PRIVATE "LINKER:--wrap=aligned_alloc,--wrap=mmap")

# The tests for ThreadSanitizer alone, which build far sooner than all.
add_executable(onepass_concurrent_tests EXCLUDE_FROM_ALL runtime/robustness_test.cc support/array.cc
               support/programs.cc)
target_include_directories(onepass_concurrent_tests PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(onepass_concurrent_tests PRIVATE onepass GTest::gtest_main Threads::Threads)
target_link_options(onepass_concurrent_tests PRIVATE "LINKER:--wrap=aligned_alloc,--wrap=mmap")

add_executable(onepass_program_scaling EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/bench/program_scaling.cc")
target_link_libraries(onepass_program_scaling PRIVATE onepass_test_support)

# The build of the short checks: common headers are parsed once, and only the library is sanitized.
if(CMAKE_BUILD_TYPE STREQUAL "Quick")
  set(common <algorithm> <array> <cmath> <functional> <memory> <span> <sstream> <string> <vector>)
  target_precompile_headers(onepass PRIVATE ${common})
  target_precompile_headers(onepass_test_support PUBLIC ${common} <random> <gtest/gtest.h>)
  target_compile_options(onepass_test_support PUBLIC -fno-sanitize=all)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    # GCC 12 crashes on arm_sve.h after a precompiled header.
    file(GLOB_RECURSE files "${PROJECT_SOURCE_DIR}/src/cpu/*.cc")
    foreach(file IN LISTS files)
      file(STRINGS "${file}" is_kernel REGEX "hwy/|dispatch.h")
      if(is_kernel)
        set_source_files_properties("${file}" TARGET_DIRECTORY onepass PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
      endif()
    endforeach()
  endif()
endif()

if(ONEPASS_SANITIZE STREQUAL "thread")
  add_test(NAME concurrent COMMAND onepass_concurrent_tests --gtest_brief=1 --gtest_filter=Concurrent.*)
  return()
endif()

include(GoogleTest)
gtest_discover_tests(onepass_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
