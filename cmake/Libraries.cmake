# The libraries that users link.
file(STRINGS "${PROJECT_SOURCE_DIR}/include/rocke/base.h" abi REGEX "define ROCKE_ABI_VERSION")
string(REGEX MATCH "[0-9]+" ROCKE_ABI_VERSION "${abi}")

# rocke_take_objects(<archive> <layer>...)
function(rocke_take_objects archive)
  foreach(layer IN LISTS ARGN)
    target_sources(${archive} PRIVATE $<TARGET_OBJECTS:${layer}>)
  endforeach()
endfunction()

# Makes <target> known as rocke::<name>, here and once installed.
function(rocke_public target name)
  add_library(rocke::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(${target} INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
endfunction()

# rocke_shared_library(<target> <name> <export list>)
function(rocke_shared_library target name exports)
  set(exports "${CMAKE_CURRENT_SOURCE_DIR}/${exports}")
  add_library(${target} SHARED)
  rocke_public(${target} ${name})
  set_target_properties(${target} PROPERTIES SOVERSION ${ROCKE_ABI_VERSION} LINK_DEPENDS "${exports}")
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  # Drivers, loaded kernels and exit handlers outlive a dlclose, so the library must as well.
  target_link_options(${target} PRIVATE -Wl,--gc-sections -Wl,-z,nodelete
                      "-Wl,--version-script=${exports}")
  if(NOT ROCKE_SANITIZE AND NOT ROCKE_SANITIZE_THREADS)
    target_link_options(${target} PRIVATE -Wl,--no-undefined)
  endif()
endfunction()
