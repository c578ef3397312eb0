# cmake -S . -B build -DCMAKE_PREFIX_PATH=<where rocke is installed> && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(rocke_examples LANGUAGES C)
find_package(rocke REQUIRED)

add_executable(lower lower.c)
target_link_libraries(lower PRIVATE rocke::core)

# A package that was built without LLVM has only the core.
if(NOT TARGET rocke::rocke)
  return()
endif()

add_executable(replay replay.c)
target_link_libraries(replay PRIVATE rocke::rocke)

set(ARCHS gfx942 gfx950 gfx1151 gfx1201 sm_90a CACHE STRING "The GPUs that `bundled` serves")
add_executable(bundled bundled.c)
target_link_libraries(bundled PRIVATE rocke::runtime)
rocke_add_bundle(bundled NAME kernels ARCHS ${ARCHS}
                 CALLS "gemm a=bf16[64,512] b=bf16[512,64] out=f32[64,64] split_k=2")
