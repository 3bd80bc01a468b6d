# Runs the sm80 kernels, and those that all GPUs share, on the host, without CUDA or a GPU.
#
#   machine/   the emulated GPU: fibres, barriers, warp instructions, shared memory
#   include/   takes the place of CUDA's headers, and of those under src/ that hold inline PTX
#   sources/   wraps the sources that need a declaration before them, and replaces device.cpp
#   cases/     the tests

# The sanitizers cannot follow its switches of stack, and under QEMU it would only be slow.
if(CMAKE_CROSSCOMPILING OR CMAKE_CXX_FLAGS MATCHES -fsanitize)
  return()
endif()

set(src ${PROJECT_SOURCE_DIR}/src)
include_directories(include . ${src} ${PROJECT_SOURCE_DIR}/include)

# The only part that is optimised: it does the arithmetic, and the rest takes longer to compile than
# to run.
file(GLOB machine CONFIGURE_DEPENDS machine/*.cpp)
add_library(emulator_machine OBJECT ${machine})
target_compile_options(emulator_machine PRIVATE -O3)

# Compiles .cu files as C++. Their warnings are left to nvcc.
function(add_emulated name)
  add_library(${name} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_compile_options(${name} PRIVATE -O0 -w -fno-strict-aliasing
                         -include ${CMAKE_CURRENT_SOURCE_DIR}/include/cuda_language.h)
  set_property(TARGET ${name} PROPERTY EXPORT_COMPILE_COMMANDS OFF)
endfunction()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS
     sources/*.cu ${src}/arch/cuda/*.cu ${src}/arch/cuda/*.cpp)
list(REMOVE_ITEM kernels ${src}/arch/cuda/device.cpp ${src}/arch/cuda/attention/plan.cu)
# The library's objects serve as they are, but for the two that ask whether it has CUDA.
add_emulated(emulator_kernels ${kernels} ${src}/arch/sm80/attention_backward/round.cu
             ${src}/api/registry.cpp ${src}/api/index_checks.cpp)
target_compile_definitions(emulator_kernels PRIVATE SOFTFUSE_WITH_CUDA=1)

add_emulated(emulator_tiny_kernels cases/machine_test.cu)
target_link_libraries(emulator_tiny_kernels PRIVATE GTest::gmock)

file(GLOB cases CONFIGURE_DEPENDS cases/*.cpp)
add_executable(emulator_tests ${cases})
target_compile_options(emulator_tests PRIVATE -O0)
get_property(host_parts GLOBAL PROPERTY SOFTFUSE_PARTS)
list(FILTER host_parts INCLUDE REGEX "^(host|cpu)")
foreach(part IN LISTS host_parts)
  target_sources(emulator_tests PRIVATE
                 "$<FILTER:$<TARGET_OBJECTS:${part}>,EXCLUDE,/api/(registry|index_checks)\\.>")
endforeach()
find_package(Threads REQUIRED)
target_link_libraries(emulator_tests PRIVATE emulator_machine emulator_kernels emulator_tiny_kernels
                      GTest::gmock_main Threads::Threads)
# A loop that spins on memory never yields, so it is not seen as a deadlock.
gtest_discover_tests(emulator_tests TEST_PREFIX Emulator. NO_PRETTY_VALUES PROPERTIES TIMEOUT 120)
