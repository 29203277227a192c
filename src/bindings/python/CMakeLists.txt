find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
onepass_find_headers(dlpack
  HEADER dlpack/dlpack.h
  VERSION_REGEX "#define DLPACK_MAJOR_VERSION 1\n.*#define DLPACK_MINOR_VERSION ([3-9]|[1-9][0-9])\n"
  URL https://github.com/dmlc/dlpack/archive/refs/tags/v1.3.tar.gz
  CONDA dlpack=1.3
  PINNED dlpack/dlpack.h
  SHA256 59412115c20b6860f3a28516703fc93372b406009c940aaa59b29a1f001ec835)

# One module serves every Python through the stable ABI. The rest of nanobind is a package of its own.
# Its name becomes a macro, where clang-tidy would take a hyphen for a subtraction.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN onepass
                    BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend ${sources})
target_include_directories(_core PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_options(_core PRIVATE ${ONEPASS_WARNINGS})
target_compile_definitions(_core PRIVATE ONEPASS_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE onepass dlpack Python::NumPy)
install(TARGETS _core LIBRARY DESTINATION onepass COMPONENT python)
