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

# Instruments each folder that has a lock, an atomic, a memo or a table made at first use, and the
# layers whose objects threads share. The rest are compiled as in a release build, so ccache has
# them. Takes the instrumented files out of <list>.
function(rocke_watch_threads layer list)
  set(watched "")
  foreach(source IN LISTS ${list})
    file(STRINGS "${source}" shares REGEX "mutex|atomic<|Memo<|^ +static const .* = " LIMIT_COUNT 1)
    if(shares OR layer MATCHES "^rocke_(capi_.*|serve|ops|dispatch)$")
      get_filename_component(folder "${source}" DIRECTORY)
      list(APPEND watched "${folder}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES watched)
  foreach(folder IN LISTS watched)
    file(GLOB units "${folder}/*.cpp")
    list(REMOVE_ITEM ${list} ${units})
    if(NOT layer MATCHES "^rocke_(ops|serve)$")
      set_source_files_properties(${units} PROPERTIES HEADER_FILE_ONLY ON)
      list(TRANSFORM units REPLACE "(.+)" "#include \"\\1\"\n")
      string(JOIN "" joined ${units})
      get_filename_component(name "${folder}" NAME)
      set(units "${CMAKE_CURRENT_BINARY_DIR}/watched/${layer}_${name}.cpp")
      file(CONFIGURE OUTPUT "${units}" CONTENT "${joined}" @ONLY)
      target_sources(${layer} PRIVATE "${units}")
    endif()
    set_source_files_properties(${units} PROPERTIES COMPILE_OPTIONS "-fsanitize=thread;-O0;-g1")
    if(folder MATCHES "/emulator/isa$" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      # The sanitizer does not model the fence that stands for a GPU's, and GCC warns of that.
      set_property(SOURCE ${units} APPEND PROPERTY COMPILE_OPTIONS -Wno-tsan)
    endif()
  endforeach()
  set(${list} ${${list}} PARENT_SCOPE)
endfunction()

# Most of a file's compile time goes to the headers that it shares with its neighbours, so the files
# of a folder are compiled as one. Those of a folder in ROCKE_APART are compiled one by one, and
# without optimisation, which is quickest for the folder that is being edited.
function(rocke_join_sources target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    get_filename_component(folder "${source}" DIRECTORY)
    file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}/src" "${folder}")
    if(folder IN_LIST ROCKE_APART)
      set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS -O0)
    else()
      string(MAKE_C_IDENTIFIER "${folder}" group)
      set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

# rocke_layer(<folder> <folder or header that it may include>...)
#
# Compiles every source under src/<folder> into the object library rocke_<folder>.
function(rocke_layer folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp")
  string(MAKE_C_IDENTIFIER "rocke_${folder}" layer)
  add_library(${layer} OBJECT ${sources})
  list(FILTER ARGN EXCLUDE REGEX "^${folder}/")
  rocke_sees(${layer} ${folder} ${ARGN})
  if(folder MATCHES "^(capi/.*|ops)$")
    target_include_directories(${layer} PRIVATE "${PROJECT_SOURCE_DIR}/include")
  endif()
  # No function of the C ABI reaches these two.
  if(ROCKE_SANITIZE_THREADS AND NOT folder MATCHES "^(machine|analysis)$")
    rocke_watch_threads(${layer} sources)
  endif()
  # librocke_runtime.so takes single files from these two.
  if(NOT folder MATCHES "^(ops|serve)$")
    rocke_join_sources(${layer} ${sources})
  endif()
  # Coverage slows code down, so only the layers that read untrusted input get it. The depth of
  # the stack is left out: it varies with the stack's address, so a seeded run would not repeat.
  if(ROCKE_FUZZ AND folder MATCHES "^(ir|lang|dispatch|recipe|runtime)$")
    target_compile_options(${layer} PRIVATE -fsanitize=fuzzer-no-link
                                            -fno-sanitize-coverage=stack-depth)
  endif()
endfunction()

# Header-only dependencies. fmt's out-of-line part is compiled once, in support/format.cpp.
add_library(rocke_headers INTERFACE)
target_link_libraries(rocke_headers INTERFACE nlohmann_json::nlohmann_json)
target_include_directories(rocke_headers SYSTEM INTERFACE
  $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
