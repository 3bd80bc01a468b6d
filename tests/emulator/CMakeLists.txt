# Runs the portable kernels on the host, without a GPU: once as for NVIDIA's, and once as for AMD's.
#
#   machine/        the emulated GPU: fibres, barriers, shared memory
#   include/        takes the place of the compiler's built-in names
#   nvidia/, amd/   each one's instructions, and what takes the place of the headers that use them
#   sources/        wraps the sources that need a declaration before them, and replaces device.cpp
#   cases/          the tests

# The sanitizers cannot follow its switches of stack, and under QEMU it would only be slow.
if(CMAKE_CROSSCOMPILING OR CMAKE_CXX_FLAGS MATCHES -fsanitize OR SOFTFUSE_HIP)
  return()
endif()

set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB machine CONFIGURE_DEPENDS machine/*.cpp)
file(GLOB cases CONFIGURE_DEPENDS cases/*.cpp)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS
     sources/*.cu ${src}/arch/cuda/*.cu ${src}/arch/cuda/*.cpp)
list(REMOVE_ITEM kernels ${src}/arch/cuda/device.cpp ${src}/arch/cuda/status.cpp
     ${src}/arch/cuda/vocab/sort.cu)
# The library's objects serve as they are, but for the two that ask whether it has CUDA.
list(APPEND kernels ${src}/arch/sm80/attention_backward/round.cu ${src}/api/registry.cpp
     ${src}/api/index_checks.cpp)
get_property(host_parts GLOBAL PROPERTY SOFTFUSE_PARTS)
list(FILTER host_parts INCLUDE REGEX "^(host|cpu)")
find_package(Threads REQUIRED)

function(add_emulator vendor)
  cmake_parse_arguments(PARSE_ARGV 1 own "" "TEST_PREFIX;INSTRUCTIONS" "KERNELS;INCLUDE;DEFINE")
  set(name emulator_${vendor})
  add_library(${name}_settings INTERFACE)
  target_include_directories(${name}_settings INTERFACE ${vendor} ${own_INCLUDE} include . ${src}
                             ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(${name}_settings INTERFACE SOFTFUSE_WITH_CUDA=1 ${own_DEFINE})
  target_link_libraries(${name}_settings INTERFACE GTest::gmock)

  # The only part that is optimised: it does the arithmetic, and the rest takes longer to compile
  # than to run.
  add_library(${name}_machine OBJECT ${machine} ${own_INSTRUCTIONS})
  target_compile_options(${name}_machine PRIVATE -O3)

  # Compiles .cu files as C++. Their warnings are left to nvcc.
  add_library(${name}_kernels OBJECT ${kernels} ${own_KERNELS})
  set_source_files_properties(${kernels} ${own_KERNELS} PROPERTIES LANGUAGE CXX)
  target_compile_options(${name}_kernels PRIVATE -O0 -w -fno-strict-aliasing
                         -include ${CMAKE_CURRENT_SOURCE_DIR}/include/cuda_language.h)
  set_property(TARGET ${name}_kernels PROPERTY EXPORT_COMPILE_COMMANDS OFF)

  add_executable(${name} ${cases})
  target_compile_options(${name} PRIVATE -O0)
  foreach(part IN LISTS host_parts)
    target_sources(${name} PRIVATE
                   "$<FILTER:$<TARGET_OBJECTS:${part}>,EXCLUDE,/api/(registry|index_checks)\\.>")
  endforeach()
  foreach(target ${name} ${name}_machine ${name}_kernels)
    target_link_libraries(${target} PRIVATE ${name}_settings)
  endforeach()
  target_link_libraries(${name} PRIVATE ${name}_machine ${name}_kernels GTest::gmock_main Threads::Threads)
  # A loop that spins on memory never yields, so it is not seen as a deadlock.
  gtest_discover_tests(${name} TEST_PREFIX ${own_TEST_PREFIX} NO_PRETTY_VALUES PROPERTIES TIMEOUT 120)
endfunction()

add_emulator(nvidia TEST_PREFIX Emulator.sm80. INSTRUCTIONS nvidia/warp.cpp
             KERNELS nvidia/machine_test.cu ${src}/arch/cuda/status.cpp ${src}/arch/cuda/vocab/sort.cu)
add_emulator(amd TEST_PREFIX Emulator.cdna. INSTRUCTIONS amd/wave.cpp
             KERNELS amd/wave_test.cu ${src}/arch/cdna/sort.cu
             INCLUDE ${src}/arch/cdna/replacements DEFINE SOFTFUSE_WITH_HIP)
# clang-tidy would go through the same cases twice.
set_property(TARGET emulator_amd PROPERTY EXPORT_COMPILE_COMMANDS OFF)
