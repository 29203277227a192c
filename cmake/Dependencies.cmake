# Finds what onepass builds with. Each dependency is looked for in this order: installed, the pinned
# upstream release, conda-forge. Downloads go to ONEPASS_DEPS_DIR and are reused.

set(ONEPASS_DEPS_DIR "${PROJECT_BINARY_DIR}/deps" CACHE PATH "Where downloaded dependencies are kept")

# Sets `result` to the directory under one of the remaining arguments, or under the system's
# prefixes, whose ARG_HEADER matches ARG_VERSION_REGEX.
function(_onepass_locate result)
  foreach(root IN LISTS ARGN CMAKE_PREFIX_PATH CMAKE_INCLUDE_PATH CMAKE_SYSTEM_PREFIX_PATH)
    foreach(directory "${root}/include" "${root}/${ARG_SUBDIR}/include" "${root}/include/${ARG_SUBDIR}" "${root}")
      if(EXISTS "${directory}/${ARG_HEADER}")
        file(READ "${directory}/${ARG_HEADER}" text)
        if(text MATCHES "${ARG_VERSION_REGEX}")
          set(${result} "${directory}" PARENT_SCOPE)
          return()
        endif()
      endif()
    endforeach()
  endforeach()
  set(${result} "" PARENT_SCOPE)
endfunction()

function(_onepass_download url destination)
  set(archive "${destination}.tar.gz")
  file(DOWNLOAD "${url}" "${archive}" STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 10 TIMEOUT 60)
  list(GET status 0 code)
  if(code EQUAL 0)
    file(MAKE_DIRECTORY "${destination}")
    execute_process(COMMAND "${CMAKE_COMMAND}" -E tar xf "${archive}"
                    WORKING_DIRECTORY "${destination}" OUTPUT_QUIET ERROR_QUIET)
  endif()
  file(REMOVE "${archive}")
endfunction()

# The pin is of the headers and not of an archive, so that it holds on every platform: it is the
# SHA-256 of the SHA-256s of the files in ARG_PINNED, joined in the order of their names.
function(_onepass_check_pin directory)
  list(TRANSFORM ARG_PINNED PREPEND "${directory}/" OUTPUT_VARIABLE patterns)
  file(GLOB files ${patterns})
  list(SORT files)
  set(hashes "")
  foreach(header IN LISTS files)
    file(SHA256 "${header}" hash)
    string(APPEND hashes "${hash}")
  endforeach()
  string(SHA256 hash "${hashes}")
  if(NOT hash STREQUAL ARG_SHA256)
    message(FATAL_ERROR "The headers in ${directory} have the hash ${hash}, and not the pinned "
                        "${ARG_SHA256}. Remove them to download them again.")
  endif()
endfunction()

# Defines the interface target `name` and sets <name>_INCLUDE_DIR.
#   HEADER, VERSION_REGEX  a header, and what it holds in a version that will do
#   URL, SUBDIR            the upstream archive, and a folder that holds include/ or lies in it
#   CONDA                  the conda-forge package
#   PINNED, SHA256         patterns of headers, and their hash in that package
#   SAME_UPSTREAM          the upstream archive is known to have that hash too
function(onepass_find_headers name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "SAME_UPSTREAM" "HEADER;VERSION_REGEX;URL;SUBDIR;CONDA;SHA256" "PINNED")
  set(upstream "${ONEPASS_DEPS_DIR}/${name}-upstream")
  set(conda "${ONEPASS_DEPS_DIR}/${name}-conda")
  file(GLOB unpacked "${upstream}/*")
  _onepass_locate(directory ${${name}_ROOT} $ENV{CONDA_PREFIX} ${unpacked} "${conda}")
  if(NOT directory)
    message(STATUS "Fetching ${ARG_URL}")
    _onepass_download("${ARG_URL}" "${upstream}")
    file(GLOB unpacked "${upstream}/*")
    _onepass_locate(directory ${unpacked})
  endif()
  find_program(ONEPASS_CONDA NAMES micromamba mamba conda)
  if(NOT directory AND ONEPASS_CONDA)
    message(STATUS "Fetching ${ARG_CONDA} from conda-forge")
    file(REMOVE_RECURSE "${conda}")
    execute_process(COMMAND "${ONEPASS_CONDA}" create --yes --quiet --prefix "${conda}" --no-deps
                            --override-channels --channel conda-forge "${ARG_CONDA}" OUTPUT_QUIET)
    _onepass_locate(directory "${conda}")
  endif()
  if(NOT directory)
    message(FATAL_ERROR
      "onepass needs ${ARG_HEADER} from ${ARG_CONDA}. It is not installed, and neither ${ARG_URL} "
      "nor conda-forge gave it. Install it and pass -D${name}_ROOT=<prefix>, or put micromamba "
      "on PATH.")
  endif()
  cmake_path(IS_PREFIX conda "${directory}" from_conda)
  cmake_path(IS_PREFIX upstream "${directory}" from_upstream)
  if(from_conda OR (from_upstream AND ARG_SAME_UPSTREAM))
    _onepass_check_pin("${directory}")
  endif()
  message(STATUS "Found ${name}: ${directory}")
  add_library(${name} INTERFACE IMPORTED)
  target_include_directories(${name} INTERFACE "${directory}")
  set(${name}_INCLUDE_DIR "${directory}" CACHE INTERNAL "")
endfunction()
