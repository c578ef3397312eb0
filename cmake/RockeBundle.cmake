# rocke_add_bundle(<target> NAME <symbol> [ARCHS <arch>...] [CALLS <call>...] [RECIPES <file>...]
#                  [KERNELS <file>...] [ARGS <argument of rocke-bundle create>...] [DEPENDS <file>...])
#
# Builds a bundle and embeds it in <target>, whose sources may then include <symbol>.h:
#
#   extern const unsigned char <symbol>[];
#   extern const size_t <symbol>_size;
function(rocke_add_bundle target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" NAME "ARCHS;CALLS;RECIPES;KERNELS;ARGS;DEPENDS")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_NAME MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
    message(FATAL_ERROR "rocke_add_bundle takes a target, NAME and a C identifier, then any of "
                        "ARCHS, CALLS, RECIPES, KERNELS, ARGS and DEPENDS. It was given: ${ARGV}")
  endif()

  set(words "")
  set(lists ARCHS CALLS RECIPES KERNELS)
  set(flags --arch --call --recipe --ir)
  foreach(list flag IN ZIP_LISTS lists flags)
    foreach(value IN LISTS arg_${list})
      if(flag MATCHES "recipe|ir")
        get_filename_component(value "${value}" ABSOLUTE)
        list(APPEND arg_DEPENDS "${value}")
      endif()
      list(APPEND words ${flag} "${value}")
    endforeach()
  endforeach()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${target}.bundles")
  set(bundle "${folder}/${arg_NAME}.cbor")
  add_custom_command(OUTPUT "${bundle}"
                     COMMAND rocke::bundle create -o "${bundle}" ${words} ${arg_ARGS}
                     DEPENDS rocke::bundle ${arg_DEPENDS}
                     WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
                     COMMENT "Building the rocke bundle ${arg_NAME}" VERBATIM)

  file(CONFIGURE OUTPUT "${folder}/${arg_NAME}.h" @ONLY CONTENT [[
#pragma once
#include <stddef.h>
#ifdef __cplusplus
extern "C" {
#endif
extern const unsigned char @arg_NAME@[] __attribute__((visibility("hidden")));
extern const size_t @arg_NAME@_size __attribute__((visibility("hidden")));
#ifdef __cplusplus
}
#endif
]])
  # The assembler takes the file in, which costs nothing however large it is. The path is escaped
  # twice: for the assembler, and for C.
  string(REGEX REPLACE [[(["\])]] [[\\\\\\\1]] path "${bundle}")
  if(CMAKE_C_COMPILER_LOADED)
    set(source "${folder}/${arg_NAME}.c")
  else()
    set(source "${folder}/${arg_NAME}.cpp")
  endif()
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
#include "@arg_NAME@.h"
__asm__(".pushsection .rodata\n"
        ".globl @arg_NAME@, @arg_NAME@_size\n"
        ".hidden @arg_NAME@, @arg_NAME@_size\n"
        "@arg_NAME@: .incbin \"@path@\"\n"
        "1: .balign 8\n"
        "@arg_NAME@_size: .quad 1b - @arg_NAME@\n"
        ".popsection");
]])
  set_source_files_properties("${source}" PROPERTIES OBJECT_DEPENDS "${bundle}" COMPILE_OPTIONS -fno-lto)
  target_sources(${target} PRIVATE "${source}" "${bundle}")
  target_include_directories(${target} PRIVATE "${folder}")
endfunction()
