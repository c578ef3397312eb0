# rocke_sees(<target> <folder or header>...)
#
# Gives <target> an include path that holds only the named parts of src/, so an include that
# crosses the layering does not compile.
function(rocke_sees target)
  set(view "${PROJECT_BINARY_DIR}/layers/${target}")
  file(REMOVE_RECURSE "${view}")
  foreach(part IN LISTS ARGN)
    get_filename_component(parent "${view}/${part}" DIRECTORY)
    file(MAKE_DIRECTORY "${parent}")
    file(CREATE_LINK "${PROJECT_SOURCE_DIR}/src/${part}" "${view}/${part}" SYMBOLIC)
  endforeach()
  target_include_directories(${target} PRIVATE "${view}")
  target_link_libraries(${target} PRIVATE rocke_headers)
endfunction()

# rocke_layer(<folder> <folder or header that it may include>...)
#
# Compiles every source under src/<folder> into the object library rocke_<folder>.
function(rocke_layer folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp")
  add_library(rocke_${folder} OBJECT ${sources})
  rocke_sees(rocke_${folder} ${folder} ${ARGN})
  # Coverage slows code down, so only the layers that read untrusted input get it.
  if(ROCKE_FUZZ AND folder MATCHES "^(ir|runtime)$")
    target_compile_options(rocke_${folder} PRIVATE -fsanitize=fuzzer-no-link)
  endif()
endfunction()

# Header-only dependencies. fmt's out-of-line part is compiled once, in support/format.cpp.
add_library(rocke_headers INTERFACE)
target_link_libraries(rocke_headers INTERFACE nlohmann_json::nlohmann_json)
target_include_directories(rocke_headers SYSTEM INTERFACE
  $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
