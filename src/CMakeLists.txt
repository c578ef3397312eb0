# The core needs no LLVM, no GPU runtime and no Python. Each layer sees those before it.
set(core "")
include(ir/OpTable.cmake)
foreach(layer support target ir passes tile kernels emit lang dispatch)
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

rocke_layer(machine ${core} toolchain)

# The emulator checks the compiler, so it shares no fact about a GPU with it.
rocke_layer(emulator support/error.h support/format.h support/launch.h support/system.h
            support/text.h target/names.h runtime/code_object.h runtime/device.h
            toolchain/decoder.h toolchain/line_table.h)

rocke_layer(analysis support runtime toolchain emulator)

set(upper runtime toolchain machine emulator analysis)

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

if(ROCKE_PYTHON)
  add_subdirectory(python)
endif()
