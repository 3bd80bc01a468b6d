# How every .cu file is compiled.
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
# For all but Hopper's own kernels. Later cards compile the PTX when they first load it.
set(SOFTFUSE_ANY_GPU 80-real 90 CACHE STRING "CUDA architectures of the portable kernels")
# From 9.0 on, launches overlap, which code for an earlier card does not allow for.
if(SOFTFUSE_ANY_GPU MATCHES "(^|;)8[0-9](-virtual)?(;|$)")
  message(FATAL_ERROR "SOFTFUSE_ANY_GPU is ${SOFTFUSE_ANY_GPU}; give each entry under 90 as 8x-real")
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
if(SOFTFUSE_CCACHE AND NOT DEFINED CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${SOFTFUSE_CCACHE})
endif()
# nvcc -E hides the host's side of __CUDA_ARCH__, so ccache must hash the files and not its output.
set(CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/refuse_slow_code.sh
    env CCACHE_DEPEND=1 ${CMAKE_CUDA_COMPILER_LAUNCHER})
# The standard is a flag, since CMake before 3.25.2 does not know that nvcc has it.
set(nvcc_flags -std=c++20 --use_fast_math --expt-relaxed-constexpr -Xfatbin=-compress-all -Xptxas=-v)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
