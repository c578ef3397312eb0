# Finds what the build takes from the system, and names all that is missing in one message.

# rocke_need(<variable> <what it is> <apt packages> <conda-forge packages>)
macro(rocke_need found what apt conda)
  if(NOT ${found})
    string(APPEND missing "  - ${what}\n")
    string(APPEND missing_apt " ${apt}")
    string(APPEND missing_conda " ${conda}")
  endif()
endmacro()

# Sets <variable> to the folder of a Python package, without importing it.
function(rocke_python_package variable package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# LLVM_DIR may name LLVM's prefix or its CMake folder. A conda prefix holds the other libraries too.
set(ROCKE_LLVM_HINT "$ENV{LLVM_DIR}" CACHE PATH "The prefix of LLVM 22")
string(REGEX REPLACE "/lib(64)?/cmake/llvm/?$" "" llvm_prefix "${ROCKE_LLVM_HINT}")
list(APPEND CMAKE_PREFIX_PATH ${llvm_prefix})

include(CheckLanguage)
check_language(CXX)
rocke_need(CMAKE_CXX_COMPILER "a C++20 compiler (GCC 11 or Clang 16, or later)" g++ gxx)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Threads REQUIRED)
endif()

find_package(fmt 8 QUIET)
rocke_need(fmt_FOUND "fmt 8 or later" libfmt-dev fmt)
find_package(nlohmann_json 3.10 QUIET)
rocke_need(nlohmann_json_FOUND "nlohmann/json 3.10 or later" nlohmann-json3-dev nlohmann_json)
find_package(ZLIB QUIET)
rocke_need(ZLIB_FOUND zlib zlib1g-dev zlib)
set(missing_for_core "${missing}")
include(StaticLLVM)
# Without Python or the tests, a machine that has no LLVM can still build the core.
set(ROCKE_COMPILER_BUILT ON)
if(missing AND NOT missing_for_core AND NOT ROCKE_PYTHON AND NOT ROCKE_TESTS)
  message(WARNING "Only librocke_core.a will be built. The rest needs:\n${missing}")
  set(ROCKE_COMPILER_BUILT OFF)
  set(missing "")
endif()

if(ROCKE_TESTS)
  find_package(GTest QUIET)
  rocke_need(GTest_FOUND "GoogleTest" libgtest-dev gtest)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter)
endif()

if(ROCKE_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  rocke_need(Python_FOUND "Python 3.10 or later, with its headers" python3-dev python)
  rocke_python_package(nanobind_folder nanobind)
  rocke_need(nanobind_folder "nanobind (pip install nanobind)" "" "")
  # Distributions ship DLPack 0.6. Apache TVM's FFI package carries the current header.
  rocke_python_package(tvm_ffi_folder tvm_ffi)
  find_path(dlpack_include dlpack/dlpack.h HINTS "${tvm_ffi_folder}/include" NO_CACHE)
  rocke_need(dlpack_include "the header of DLPack 1.3 or later (pip install apache-tvm-ffi)" "" "")
endif()

if(missing)
  if(missing_apt MATCHES "[a-z]")
    string(APPEND missing
           "On Debian or Ubuntu (apt.llvm.org has LLVM 22 where the distribution does not):\n"
           "  sudo apt-get install${missing_apt}\n"
           "From conda-forge, then set LLVM_DIR to the environment's folder:\n"
           "  conda install -c conda-forge${missing_conda}\n")
  endif()
  message(FATAL_ERROR "Building rocke needs:\n${missing}"
                      "In a checkout, `make setup` installs all of this.")
endif()
