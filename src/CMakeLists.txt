# The core needs no LLVM, no GPU runtime and no Python. Each layer sees those before it.
set(core "")
include(ir/OpTable.cmake)
include(dispatch/ShippedTuning.cmake)
foreach(layer support target ir passes tile kernels emit lang dispatch recipe)
  rocke_layer(${layer} ${core})
  list(APPEND core ${layer})
endforeach()
target_compile_definitions(rocke_support PRIVATE ROCKE_VERSION="${PROJECT_VERSION}")
target_link_libraries(rocke_support PRIVATE ZLIB::ZLIB)
# A bundle names the sources that built its kernels: those of the layers up to the language.
set(builders support target ir passes tile kernels lang)
list(TRANSFORM builders APPEND /*)
file(GLOB_RECURSE builders CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" ${builders})
list(FILTER builders INCLUDE REGEX "\\.(h|cpp|json)$")
set(digest "${PROJECT_BINARY_DIR}/generated/source_digest.cpp")
add_custom_command(OUTPUT "${digest}" DEPENDS ${builders} recipe/SourceDigest.cmake
                   COMMAND "${CMAKE_COMMAND}" "-DSOURCES=${builders}" "-DOUTPUT=${digest}"
                           -P recipe/SourceDigest.cmake
                   WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" VERBATIM)
target_sources(rocke_recipe PRIVATE "${digest}")
list(TRANSFORM core PREPEND rocke_ OUTPUT_VARIABLE core_objects)

rocke_layer(runtime ${core})

# The C ABI is one folder for each library that has it: see capi/boundary.h.
set(door capi/boundary.h capi/core/handles.h capi/runtime/handles.h)
rocke_layer(capi/base ${core} ${door} emulator/emulator.h runtime/device.h)
rocke_layer(capi/core ${core} ${door})

add_library(rocke_core STATIC)
rocke_take_objects(rocke_core ${core_objects} rocke_capi_base rocke_capi_core)
# A C program's link does not bring the C++ runtime by itself.
target_link_libraries(rocke_core INTERFACE stdc++ m z Threads::Threads ${CMAKE_DL_LIBS})
rocke_public(rocke_core core)

if(NOT ROCKE_COMPILER_BUILT)
  return()
endif()

rocke_layer(toolchain ${core} runtime)
target_link_libraries(rocke_toolchain PRIVATE rocke_llvm)

rocke_layer(machine ${core} toolchain)

# The emulator checks the compiler, so it shares no fact about a GPU with it.
rocke_layer(emulator support/error.h support/failed_assertion.h support/fork.h support/format.h
            support/launch.h support/lds_array.h support/system.h support/text.h target/names.h
            runtime/code_object.h runtime/device.h toolchain/decoder.h toolchain/lds_map.h
            toolchain/line_table.h)

rocke_layer(analysis support runtime toolchain emulator)

set(upper runtime toolchain machine emulator analysis)

# The ops see every layer before them.
rocke_layer(ops ${core} ${upper})
list(APPEND upper ops)

rocke_layer(serve ${core} ${upper})
list(APPEND upper serve)

foreach(part runtime lean full)
  rocke_layer(capi/${part} ${core} ${upper} ${door})
endforeach()

# These are most of librocke_runtime.so, and do little in a launch that repeats.
if(NOT ROCKE_SANITIZE)
  set(small -Os)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
    # GCC takes a function that is not inlined to cost less than it does with its unwind tables.
    set(small -Oz --param=uninlined-function-insns=20 --param=max-inline-insns-size=1)
  endif()
  foreach(layer support target ir passes tile kernels emit lang dispatch recipe serve)
    target_compile_options(rocke_${layer} PRIVATE "$<$<CONFIG:Release>:${small}>")
  endforeach()
  # Each lambda that a std::function holds would bring its type's name.
  foreach(layer tile kernels)
    target_compile_options(rocke_${layer} PRIVATE -fno-rtti)
  endforeach()
endif()

# librocke.so holds everything, with LLVM linked in once and hidden.
list(TRANSFORM upper PREPEND rocke_ OUTPUT_VARIABLE upper_objects)
rocke_shared_library(rocke rocke exports.map)
target_link_libraries(rocke PRIVATE ${core_objects} ${upper_objects} rocke_capi_base rocke_capi_core
                                    rocke_capi_runtime rocke_capi_full rocke_llvm)

# librocke_runtime.so takes from an archive only the files that its C functions reach. If one of
# those came to need LLVM, the link would fail.
add_library(rocke_parts STATIC)
rocke_take_objects(rocke_parts ${core_objects} rocke_runtime rocke_ops rocke_serve)
rocke_shared_library(rocke_lean runtime runtime_exports.map)
set_target_properties(rocke_lean PROPERTIES OUTPUT_NAME rocke_runtime)
target_link_libraries(rocke_lean PRIVATE rocke_capi_base rocke_capi_runtime rocke_capi_lean
                                         rocke_parts ZLIB::ZLIB)
if(NOT ROCKE_SANITIZE AND NOT ROCKE_SANITIZE_THREADS)
  target_link_options(rocke_lean PRIVATE $<$<CONFIG:Release>:-s>)
  if(EXISTS "${PROJECT_BINARY_DIR}/linker/ld.lld")
    target_link_options(rocke_lean PRIVATE -Wl,--icf=all)
  endif()
endif()

add_library(rocke_command OBJECT commands/command.cpp)
rocke_sees(rocke_command ${core} commands)
foreach(name bundle replay)
  add_executable(rocke-${name} commands/${name}.cpp)
  rocke_sees(rocke-${name} ${core} serve/compile.h commands)
  target_link_libraries(rocke-${name} PRIVATE rocke_command rocke)
  set_target_properties(rocke-${name} PROPERTIES EXPORT_NAME ${name}
                        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  add_executable(rocke::${name} ALIAS rocke-${name})
endforeach()

if(ROCKE_PYTHON)
  add_subdirectory(python)
endif()
