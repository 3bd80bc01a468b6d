include(FetchContent)
include(GoogleTest)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest SYSTEM
  URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_executable(softfuse_tests
  base/element_test.cpp base/gemm_shape_test.cpp base/overlap_test.cpp base/range_test.cpp
  ops/attention/backward_test.cpp ops/attention/offsets_test.cpp ops/attention/schedule_test.cpp
  ops/vocab/loss_plan_test.cpp ops/vocab/loss_test.cpp
  arch/built_gpus_test.cpp arch/threads_test.cpp api/interface_test.cpp)
target_include_directories(softfuse_tests PRIVATE .)
target_link_libraries(softfuse_tests PRIVATE softfuse_objects GTest::gmock_main)
gtest_discover_tests(softfuse_tests)

# Compiled here for its warnings and for clang-tidy, and below as a user would.
add_executable(decode_example ${PROJECT_SOURCE_DIR}/examples/cpp/decode.cpp)
target_link_libraries(decode_example PRIVATE softfuse)

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME Package.Installs
         COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component cpp --prefix ${prefix})
add_test(NAME Package.ServesTheExample
         COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp example
                 --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix}
                 --test-command decode)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.ServesTheExample PROPERTIES FIXTURES_REQUIRED installed)

add_subdirectory(emulator)

if(with_hopper_kernels)
  foreach(fault SERIALISED_WGMMA IGNORED_SETMAXNREG SPILLS)
    add_test(NAME Build.Refuses/${fault}
             COMMAND env LOCAL_BYTES=0 ${CMAKE_CUDA_COMPILER_LAUNCHER} ${CMAKE_CUDA_COMPILER}
                     ${nvcc_flags} -D${fault} -arch=sm_90a -I${PROJECT_SOURCE_DIR}/include
                     -I${PROJECT_SOURCE_DIR}/src -cubin -o ${fault}.cubin
                     ${CMAKE_CURRENT_SOURCE_DIR}/arch/slow_kernels.cu)
    set_tests_properties(Build.Refuses/${fault} PROPERTIES PASS_REGULAR_EXPRESSION "below its speed")
  endforeach()
endif()
