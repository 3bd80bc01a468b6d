# Settles SOFTFUSE_CUDA to ON or OFF, and finds nvcc. A GPU is never left unused without a word.
set(oldest_cuda 12.8)

function(fail_for_cuda)
  message(FATAL_ERROR "softfuse: " ${ARGV}
          " Set CUDA_HOME to a CUDA toolkit of version ${oldest_cuda} or later."
          " For a build without the GPU kernels:\n"
          "  pip install . -C cmake.define.SOFTFUSE_CUDA=OFF\n"
          "  cmake -DSOFTFUSE_CUDA=OFF ...\n")
endfunction()

function(find_nvcc result)
  if(CMAKE_CUDA_COMPILER)
    set(program ${CMAKE_CUDA_COMPILER})
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    get_filename_component(program "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS ignored)
    if(NOT program)
      fail_for_cuda("CUDACXX is $ENV{CUDACXX}, and there is no such program.")
    endif()
  else()
    # Not cached, so that a new CUDA_HOME counts after a refusal.
    find_program(program nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin NO_CACHE
                 NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH NO_CMAKE_SYSTEM_PATH)
    set(CMAKE_CUDA_COMPILER ${program} PARENT_SCOPE)
  endif()
  set(${result} ${program} PARENT_SCOPE)
endfunction()

# Before CMake tries the compiler: an old one would fail there on our architectures instead.
function(check_nvcc_version nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    fail_for_cuda("the CUDA compiler is ${nvcc}, which does not run or is not nvcc.")
  elseif(CMAKE_MATCH_1 VERSION_LESS oldest_cuda)
    fail_for_cuda("${nvcc} is from CUDA ${CMAKE_MATCH_1}, which is too old.")
  endif()
  set(nvcc_version ${CMAKE_MATCH_1} PARENT_SCOPE)
endfunction()

function(find_gpu result)
  if(SOFTFUSE_TORCH)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    # Unlike is_available, device_count does not need a driver as new as this PyTorch.
    set(ask -c "import torch\nprint('GPUs:', torch.cuda.device_count() if torch.version.cuda else 0)")
    # pip's isolated build puts a PyTorch of its own on PYTHONPATH. -E reaches the user's, if any.
    execute_process(COMMAND ${Python_EXECUTABLE} -E ${ask} OUTPUT_VARIABLE answer ERROR_QUIET)
    if(NOT answer MATCHES "GPUs:")
      execute_process(COMMAND ${Python_EXECUTABLE} ${ask} OUTPUT_VARIABLE answer ERROR_QUIET)
    endif()
  else()
    execute_process(COMMAND nvidia-smi -L OUTPUT_VARIABLE answer ERROR_QUIET)
  endif()
  string(REGEX MATCH "GPUs: [1-9]|GPU 0:" found "${answer}")
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

if(SOFTFUSE_CUDA)
  find_nvcc(nvcc)
  set(no_nvcc "there is no nvcc under CUDA_HOME ('$ENV{CUDA_HOME}') or CUDA_PATH, or on the PATH.")
  if(nvcc)
    check_nvcc_version("${nvcc}")
    if(CMAKE_CUDA_COMPILER)
      set(CMAKE_CUDA_COMPILER "${CMAKE_CUDA_COMPILER}" CACHE FILEPATH "nvcc")
    endif()
    set(SOFTFUSE_CUDA ON)
    message(STATUS "softfuse: building the GPU kernels with ${nvcc}")
  elseif(NOT SOFTFUSE_CUDA STREQUAL AUTO)
    fail_for_cuda("the GPU kernels are asked for, but ${no_nvcc}")
  else()
    find_gpu(gpu)
    if(gpu)
      fail_for_cuda("this machine has a GPU, but ${no_nvcc}")
    endif()
    set(SOFTFUSE_CUDA OFF)
    message(STATUS "softfuse: no nvcc and no GPU to use; building for the CPU only")
  endif()
endif()
