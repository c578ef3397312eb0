# Finds what the build takes from the system.
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
include(StaticLLVM)
