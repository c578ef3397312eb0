# Defines rocke_llvm: the headers and static archives of LLVM 22 and LLD.
#
# The archives are named by path. The packages' own CMake targets would bring in the shared libLLVM
# and libraries that rocke never calls (libxml2, z3, libedit).
find_package(LLVM 22.1 REQUIRED CONFIG HINTS "$ENV{LLVM_DIR}" /usr/lib/llvm-22)
find_package(ZLIB REQUIRED)
find_library(ROCKE_ZSTD NAMES libzstd.a zstd HINTS "${LLVM_LIBRARY_DIR}" REQUIRED)
file(GLOB archives "${LLVM_LIBRARY_DIR}/libLLVM*.a")

add_library(rocke_llvm INTERFACE)
target_include_directories(rocke_llvm SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(rocke_llvm INTERFACE
  -Wl,--start-group "${LLVM_LIBRARY_DIR}/liblldELF.a" "${LLVM_LIBRARY_DIR}/liblldCommon.a" ${archives}
  -Wl,--end-group ZLIB::ZLIB "${ROCKE_ZSTD}")

# LLD links these archives in a second; GNU ld takes a minute.
if(EXISTS "${LLVM_TOOLS_BINARY_DIR}/ld.lld")
  add_link_options("-B${LLVM_TOOLS_BINARY_DIR}" -fuse-ld=lld)
endif()
