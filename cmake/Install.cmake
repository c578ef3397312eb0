# The package for C and C++ programs. Every path in it is relative, so the prefix may be moved.
# A wheel has its own rules, in src/python.
if(SKBUILD)
  return()
endif()
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries go, from the prefix")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(installed rocke_core)
set(modules "rocke-core|-lrocke_core -lz -lstdc++ -lm -pthread -ldl|Builds GPU kernels as LLVM IR")
if(ROCKE_COMPILER_BUILT)
  list(APPEND installed rocke rocke_lean rocke-bundle rocke-replay)
  list(APPEND modules "rocke|-lrocke|Builds, compiles and launches GPU kernels"
                      "rocke-runtime|-lrocke_runtime|Launches GPU kernels from a bundle")
  file(RELATIVE_PATH to_libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_target_properties(rocke-bundle rocke-replay PROPERTIES INSTALL_RPATH "$ORIGIN/${to_libraries}")
endif()
install(TARGETS ${installed} EXPORT rocke INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/rocke" TYPE INCLUDE)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/examples/c/" DESTINATION "${CMAKE_INSTALL_DATADIR}/rocke/examples"
        PATTERN build EXCLUDE PATTERN __pycache__ EXCLUDE)
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION "${CMAKE_INSTALL_DATADIR}/rocke")

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/rocke")
install(EXPORT rocke NAMESPACE rocke:: FILE rocke-targets.cmake DESTINATION "${package}")
write_basic_package_version_file("${PROJECT_BINARY_DIR}/rocke-config-version.cmake"
                                 COMPATIBILITY SameMajorVersion)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/rocke-config.cmake" "${CMAKE_CURRENT_LIST_DIR}/RockeBundle.cmake"
              "${PROJECT_BINARY_DIR}/rocke-config-version.cmake" DESTINATION "${package}")

file(RELATIVE_PATH to_headers "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
foreach(module IN LISTS modules)
  string(REPLACE "|" ";" module "${module}")
  list(POP_FRONT module name libraries description)
  configure_file("${CMAKE_CURRENT_LIST_DIR}/rocke.pc.in" "${PROJECT_BINARY_DIR}/${name}.pc" @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/${name}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endforeach()
