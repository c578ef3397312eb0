find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NB_DOMAIN rocke ${sources})
rocke_sees(_native ${core} ${upper} python)
target_include_directories(_native SYSTEM PRIVATE "${dlpack_include}")
target_link_libraries(_native PRIVATE rocke)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS _native rocke LIBRARY DESTINATION rocke)
