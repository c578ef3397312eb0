# Defines rocke_llvm: the headers and static archives of LLVM 22 and LLD.
#
# The archives are named by path. The packages' own CMake targets would bring in the shared libLLVM
# and libraries that rocke never calls (libxml2, z3, libedit).
if(llvm_prefix)
  set(where PATHS "${llvm_prefix}/bin" NO_DEFAULT_PATH)
  set(given ", which LLVM_DIR (${llvm_prefix}) does not hold")
else()
  set(where HINTS /usr/lib/llvm-22/bin /usr/lib64/llvm22/bin)
endif()
foreach(name llvm-config-22 llvm-config)
  find_program(candidate ${name} ${where} NO_CACHE)
  execute_process(COMMAND "${candidate}" --version OUTPUT_VARIABLE version ERROR_QUIET)
  if(version MATCHES "^22\\." AND NOT llvm_config)
    set(llvm_config "${candidate}")
  endif()
  unset(candidate)
endforeach()

if(llvm_config)
  foreach(part bindir includedir libdir)
    execute_process(COMMAND "${llvm_config}" --${part} OUTPUT_VARIABLE llvm_${part}
                    OUTPUT_STRIP_TRAILING_WHITESPACE)
  endforeach()
  file(GLOB llvm_archives "${llvm_libdir}/libLLVM*.a")
  file(GLOB lld_archives "${llvm_libdir}/liblldELF.a" "${llvm_libdir}/liblldCommon.a")
endif()
rocke_need(llvm_archives "LLVM 22 with its static libraries${given}" llvm-22-dev llvmdev=22)
rocke_need(lld_archives "the static libraries of LLD 22" "liblld-22-dev lld-22" lld=22)

# A wheel may rely on the system's zlib, but not on its zstd.
find_library(ROCKE_ZSTD NAMES libzstd.a zstd HINTS "${llvm_libdir}")
rocke_need(ROCKE_ZSTD zstd libzstd-dev zstd-static)

add_library(rocke_llvm INTERFACE)
target_include_directories(rocke_llvm SYSTEM INTERFACE "${llvm_includedir}")
target_link_libraries(rocke_llvm INTERFACE -Wl,--start-group ${lld_archives} ${llvm_archives}
                      -Wl,--end-group ZLIB::ZLIB "${ROCKE_ZSTD}")

# LLD links these archives in a second; GNU ld takes a minute.
if(EXISTS "${llvm_bindir}/ld.lld")
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/linker")
  file(CREATE_LINK "${llvm_bindir}/ld.lld" "${PROJECT_BINARY_DIR}/linker/ld.lld" SYMBOLIC)
  add_link_options("-B${PROJECT_BINARY_DIR}/linker" -fuse-ld=lld)
endif()
