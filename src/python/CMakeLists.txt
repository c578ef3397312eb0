find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NB_DOMAIN rocke ${sources})
rocke_sees(_native ${core} ${upper} python)
target_include_directories(_native SYSTEM PRIVATE "${dlpack_include}")
target_link_libraries(_native PRIVATE rocke)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS _native rocke LIBRARY DESTINATION rocke)

# Type stubs, generated from the bindings.
set(stub "${CMAKE_CURRENT_BINARY_DIR}/_native.pyi")
nanobind_add_stub(rocke_stubs MODULE _native OUTPUT "${stub}"
                  PYTHON_PATH "$<TARGET_FILE_DIR:_native>" DEPENDS _native)
install(FILES "${stub}" DESTINATION rocke)

# Links the extension into the source package, which an editable install imports.
add_custom_target(rocke_in_place DEPENDS rocke_stubs COMMAND
                  ln -sf "$<TARGET_FILE:_native>" "${stub}" "${PROJECT_SOURCE_DIR}/python/rocke/")
