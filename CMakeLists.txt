cmake_minimum_required(VERSION 3.22)
project(onepass VERSION 0.1.0 LANGUAGES CXX)

option(ONEPASS_BUILD_TESTS "Build the C++ tests" OFF)
option(ONEPASS_BUILD_PYTHON "Build the Python extension" OFF)
option(ONEPASS_WERROR "Treat warnings as errors" OFF)
set(ONEPASS_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(ONEPASS_TARGETS "" CACHE STRING "Highway targets beside the baseline, such as HWY_AVX2 (default: all)")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(ONEPASS_SANITIZE)
  add_compile_options(-fsanitize=${ONEPASS_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${ONEPASS_SANITIZE})
endif()
set(ONEPASS_WARNINGS -Wall -Wextra -Wshadow -Wno-psabi $<$<BOOL:${ONEPASS_WERROR}>:-Werror>)

include(cmake/Dependencies.cmake)
onepass_find_headers(highway
  HEADER hwy/base.h
  VERSION_REGEX "#define HWY_MAJOR 1\n#define HWY_MINOR ([4-9]|[1-9][0-9])\n"
  URL https://github.com/google/highway/archive/refs/tags/1.4.0.tar.gz
  CONDA libhwy=1.4.0)
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS src/cpu/*.cc src/core/*.cc src/ops/*.cc)
add_library(onepass STATIC ${sources})
add_library(onepass::onepass ALIAS onepass)
target_compile_features(onepass PUBLIC cxx_std_20)
target_include_directories(onepass PUBLIC include PRIVATE src)
# Kernels spell out each fused multiply-add, so that the compiler cannot change a result's bits.
target_compile_options(onepass PRIVATE ${ONEPASS_WARNINGS} -ffp-contract=off -fno-math-errno)
# They also unroll and specialize themselves: -O3 would only make them larger.
target_compile_options(onepass PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(onepass PRIVATE $<BUILD_INTERFACE:highway> Threads::Threads)
if(ONEPASS_TARGETS)
  target_compile_definitions(onepass PRIVATE "ONEPASS_TARGETS=(${ONEPASS_TARGETS})")
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(onepass PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found: calls without an executor will use one thread")
endif()

if(ONEPASS_BUILD_PYTHON)
  add_subdirectory(src/python)
endif()
if(ONEPASS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
