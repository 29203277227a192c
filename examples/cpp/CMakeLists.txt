# Uses an installed onepass, or with -DONEPASS_SOURCE_DIR=<checkout> builds it as a subdirectory.
cmake_minimum_required(VERSION 3.22)
project(onepass_example LANGUAGES CXX)

if(ONEPASS_SOURCE_DIR)
  add_subdirectory("${ONEPASS_SOURCE_DIR}" onepass)
else()
  find_package(onepass 0.1 REQUIRED)
endif()

add_executable(example example.cc)
target_link_libraries(example PRIVATE onepass::onepass)
