# find_package(rocke) gives rocke::rocke, rocke::runtime, rocke::core and rocke_add_bundle().
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/rocke-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/RockeBundle.cmake")
