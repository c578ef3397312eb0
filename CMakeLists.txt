cmake_minimum_required(VERSION 3.22)

# The version is written once, in the Python package.
file(STRINGS python/rocke/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(rocke VERSION ${version} LANGUAGES NONE)

option(ROCKE_PYTHON "Build the Python extension" ON)
option(ROCKE_TESTS "Build the C++ tests" OFF)
option(ROCKE_SANITIZE "Build with ASan and UBSan" OFF)
option(ROCKE_SANITIZE_THREADS "Build the code that threads share with ThreadSanitizer" OFF)
option(ROCKE_WERROR "Treat warnings as errors" OFF)
set(ROCKE_APART "" CACHE STRING "Folders of src/ to compile file by file, without optimisation")

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Dependencies)
include(Embed)
include(Flags)
include(Layers)
include(Libraries)
include(RockeBundle)

add_subdirectory(src)
include(Install)
if(ROCKE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
