find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# Built for speed, since a repeated call of an op spends a fifth of its host time here.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN rocke ${sources})
rocke_join_sources(_native ${sources})
rocke_sees(_native ${core} ${upper} python)
target_include_directories(_native SYSTEM PRIVATE "${dlpack_include}")
target_link_libraries(_native PRIVATE rocke)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
# A RUNPATH would hide the interpreter's own search path. Under conda, the system's older libstdc++
# would then be loaded, and PyTorch could not be imported after rocke.
target_link_options(_native PRIVATE LINKER:--disable-new-dtags)

# Type stubs, generated from the bindings.
set(stub "${CMAKE_CURRENT_BINARY_DIR}/_native.pyi")
nanobind_add_stub(rocke_stubs MODULE _native OUTPUT "${stub}"
                  PYTHON_PATH "$<TARGET_FILE_DIR:_native>" DEPENDS _native)
# And from the op table.
set(package "${PROJECT_SOURCE_DIR}/python/rocke")
set(ops_stub "${CMAKE_CURRENT_BINARY_DIR}/_table_ops.pyi")
set(writer "${PROJECT_SOURCE_DIR}/tools/builder_stub.py")
add_custom_command(OUTPUT "${ops_stub}"
                   COMMAND "${CMAKE_COMMAND}" -E env "PYTHONPATH=${package}/.."
                           "${Python_EXECUTABLE}" -B "${writer}" "${ops_stub}"
                   DEPENDS "${writer}" "${package}/core/ops.json" "${package}/core/_op_methods.py")
add_custom_target(rocke_ops_stub ALL DEPENDS "${ops_stub}")

if(SKBUILD)
  install(TARGETS _native rocke LIBRARY DESTINATION rocke NAMELINK_SKIP)
  install(FILES "${stub}" DESTINATION rocke)
  install(FILES "${ops_stub}" DESTINATION rocke/core)
  # From bin/ to the package: in a prefix of each usual layout, under --target, and in the wheel.
  set(python "python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
  set(homes lib/${python}/site-packages lib64/${python}/site-packages lib/${python}/dist-packages . ..)
  list(TRANSFORM homes REPLACE "^(.+)$" "$ORIGIN/../\\1/rocke")
  set_target_properties(rocke-bundle rocke-replay PROPERTIES INSTALL_RPATH "${homes}")
  install(TARGETS rocke-bundle rocke-replay DESTINATION "${SKBUILD_SCRIPTS_DIR}")
endif()

# Links the extension into the source package, which an editable install imports.
add_custom_target(rocke_in_place DEPENDS rocke_stubs rocke_ops_stub
                  COMMAND ln -sf "$<TARGET_FILE:_native>" "${stub}" "${package}/"
                  COMMAND ln -sf "${ops_stub}" "${package}/core/")
