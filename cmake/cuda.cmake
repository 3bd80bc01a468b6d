# How every .cu file is compiled.
set(CMAKE_CUDA_ARCHITECTURES ${portable_architectures})
enable_language(CUDA)
set(kernel_language CUDA)
# Or the runtime of another toolkit on the system may be linked to this one's headers.
list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
find_package(CUDAToolkit REQUIRED)

set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
if(SOFTFUSE_CCACHE AND NOT DEFINED CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${SOFTFUSE_CCACHE})
endif()
list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER ${kernel_launcher})
# The standard is a flag, since CMake before 3.25.2 does not know that nvcc has it.
set(nvcc_flags -std=c++20 --use_fast_math --expt-relaxed-constexpr -Xfatbin=-compress-all -Xptxas=-v)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
