cmake_minimum_required(VERSION 3.22)
project(rocke VERSION 0.1.0 LANGUAGES C CXX)

option(ROCKE_PYTHON "Build the Python extension" ON)
option(ROCKE_TESTS "Build the C++ tests" OFF)
option(ROCKE_SANITIZE "Build with ASan and UBSan" OFF)
option(ROCKE_WERROR "Treat warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Flags)
include(Dependencies)
include(Layers)

add_subdirectory(src)
if(ROCKE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
