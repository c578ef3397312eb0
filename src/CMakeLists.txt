# The core needs no LLVM, no GPU runtime and no Python. Each layer sees those before it.
set(core "")
include(ir/OpTable.cmake)
foreach(layer support target ir passes tile kernels emit dispatch)
  rocke_layer(${layer} ${core})
  list(APPEND core ${layer})
endforeach()
target_compile_definitions(rocke_support PRIVATE ROCKE_VERSION="${PROJECT_VERSION}")
list(TRANSFORM core PREPEND rocke_ OUTPUT_VARIABLE core_objects)
add_library(rocke_core STATIC)
target_link_libraries(rocke_core PRIVATE ${core_objects})

rocke_layer(runtime ${core})

rocke_layer(toolchain ${core} runtime)
target_link_libraries(rocke_toolchain PRIVATE rocke_llvm)

set(upper runtime toolchain)

# The ops see every layer before them.
rocke_layer(ops ${core} ${upper})
list(APPEND upper ops)

# librocke.so holds everything, with LLVM linked in once and hidden.
list(TRANSFORM upper PREPEND rocke_ OUTPUT_VARIABLE upper_objects)
add_library(rocke SHARED)
target_link_libraries(rocke PRIVATE ${core_objects} ${upper_objects} rocke_llvm Threads::Threads
                                    ${CMAKE_DL_LIBS})
target_link_options(rocke PRIVATE -Wl,--gc-sections
                    "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
if(NOT ROCKE_SANITIZE)
  target_link_options(rocke PRIVATE -Wl,--no-undefined)
endif()

if(TARGET rocke_emulator)
  target_compile_definitions(rocke_ops PRIVATE ROCKE_HAS_EMULATOR)
endif()

if(ROCKE_PYTHON)
  add_subdirectory(python)
endif()
