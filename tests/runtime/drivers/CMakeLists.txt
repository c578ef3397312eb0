# Stand-ins for libamdhip64 and libcuda, compiled against the vendors' own headers. They are linked
# into a program of their own, where rocke finds them as it would find PyTorch's copies.
rocke_python_package(triton triton)
find_path(hip_include hip/hip_runtime_api.h HINTS "${triton}/backends/amd/include" /opt/rocm/include
          NO_CACHE)
find_path(cuda_include cuda.h HINTS "${triton}/backends/nvidia/include" /usr/local/cuda/include
          NO_CACHE)

function(rocke_fake_driver vendor library)
  if(NOT ${vendor}_include)
    message(WARNING "The ${vendor} tests are left out for want of its header: pip install triton")
    return()
  endif()
  add_library(fake_${vendor} SHARED fake_${vendor}.cpp)
  set_target_properties(fake_${vendor} PROPERTIES OUTPUT_NAME ${library})
  target_include_directories(fake_${vendor} PRIVATE "${PROJECT_SOURCE_DIR}/src" ../..)
  target_include_directories(fake_${vendor} SYSTEM PRIVATE "${${vendor}_include}")
  target_compile_options(fake_${vendor} PRIVATE -O0)
  target_link_libraries(fake_${vendor} PRIVATE rocke rocke_headers)

  rocke_test_program(${vendor}_tests ${vendor}_test.cpp)
  target_link_libraries(${vendor}_tests PRIVATE fake_${vendor} GTest::gtest_main)
  rocke_add_test(${vendor} ${vendor}_tests --gtest_brief=1)
endfunction()

rocke_fake_driver(cuda cuda)
rocke_fake_driver(hip amdhip64)
