# The test double of the CUDA driver, and the native tests that use it. They link to it, so that is
# what the back end finds when it loads libcuda.so.1.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  file(GLOB cuda_double_sources CONFIGURE_DEPENDS test/cuda/double/*.cc)
  add_library(cuda_double SHARED ${cuda_double_sources})
  set_target_properties(cuda_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  target_include_directories(cuda_double PRIVATE native)
  target_link_libraries(cuda_double PRIVATE Threads::Threads)

  target_sources(native_tests PRIVATE test/cuda/checks.cc test/cuda/cuda_test.cc)
  target_link_libraries(native_tests PRIVATE cuda_double)
endif()
