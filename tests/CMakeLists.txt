find_package(GTest REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(rocke_tests ${sources})
target_include_directories(rocke_tests PRIVATE "${PROJECT_SOURCE_DIR}/src" .)
target_compile_options(rocke_tests PRIVATE -O0)
target_link_libraries(rocke_tests PRIVATE rocke rocke_headers GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(rocke_tests DISCOVERY_MODE PRE_TEST)
