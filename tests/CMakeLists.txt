# rocke_test_program(<name> <source>...)
function(rocke_test_program name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/tests")
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE rocke rocke_headers)
endfunction()

# rocke_add_test(<name> <command>...)
function(rocke_add_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  # LLVM's headers poison memory that its archives, built without ASan, then reuse.
  set_property(TEST ${name} PROPERTY ENVIRONMENT ASAN_OPTIONS=allow_user_poisoning=0)
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT ROCKE_CACHE_MB=0 ROCKE_TUNING=none
               ROCKE_STRICT=1)
  set_property(TEST ${name} PROPERTY TIMEOUT 900)
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "/runtime/drivers/")
rocke_test_program(rocke_tests ${sources})
set_target_properties(rocke_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(rocke_tests PRIVATE GTest::gtest_main)

# A few shards, since a process for each test would spend its time loading LLVM.
foreach(shard RANGE 3)
  rocke_add_test(engine.${shard} rocke_tests --gtest_brief=1)
  set_property(TEST engine.${shard} APPEND PROPERTY ENVIRONMENT
               GTEST_TOTAL_SHARDS=4 GTEST_SHARD_INDEX=${shard})
endforeach()

# A program of its own, so that ThreadSanitizer needs no other test built.
rocke_test_program(thread_tests capi/threads.cpp)
target_link_libraries(thread_tests PRIVATE GTest::gtest_main)
rocke_add_test(threads thread_tests --gtest_brief=1)
if(ROCKE_SANITIZE_THREADS)
  target_compile_options(thread_tests PRIVATE -fsanitize=thread -g1)
  rocke_add_test(threads.control thread_tests --gtest_also_run_disabled_tests --gtest_filter=*Race*)
  set_property(TEST threads.control PROPERTY PASS_REGULAR_EXPRESSION
               "ThreadSanitizer: data race.* in rocke_recipe_parameters")
endif()
set_source_files_properties(capi/threads.cpp recipe/recipe_fuzz.cpp recipe/text_fuzz.cpp PROPERTIES
                            COMPILE_DEFINITIONS KEPT_FILES="${CMAKE_CURRENT_SOURCE_DIR}/recipe/data")

add_subdirectory(runtime/drivers)

# Each *_fuzz.cpp is a libFuzzer program. The test is a short run that is the same every time.
file(GLOB_RECURSE fuzzers CONFIGURE_DEPENDS *_fuzz.cpp)
if(NOT ROCKE_FUZZ)
  # Compiled all the same, so that clang-tidy sees them.
  add_library(rocke_fuzzers OBJECT ${fuzzers})
  target_include_directories(rocke_fuzzers PRIVATE "${PROJECT_SOURCE_DIR}/src" .)
  target_compile_options(rocke_fuzzers PRIVATE -O0)
  target_link_libraries(rocke_fuzzers PRIVATE rocke rocke_headers)
else()
  foreach(source IN LISTS fuzzers)
    get_filename_component(name "${source}" NAME_WE)
    rocke_test_program(${name} "${source}")
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
    # A seed alone does not repeat a run: compared values include addresses, which vary.
    rocke_add_test(${name} ${name} -seed=1 -runs=5000 -max_len=16384 -len_control=0 -use_cmp=0
                   -use_memmem=0 -reload=0 -verbosity=0 -print_funcs=0)
  endforeach()
endif()
