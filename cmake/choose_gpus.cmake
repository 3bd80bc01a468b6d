# Settles SOFTFUSE_GPUS into what is compiled. It needs nvcc_version, and sets:
#
#   portable_architectures  those of the kernels that all GPUs share, as CMake names them
#   gpu_majors              the major compute capabilities that have machine code
#   ptx_major               that of the PTX which later cards compile, or 0
#   with_hopper_kernels
set(known_gpus 80 90 90a 100 120)
set(every_gpu 80 90a 100 120)

function(find_capabilities result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE answer ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${answer}")
  set(gpus "")
  foreach(capability IN LISTS capabilities)
    string(REGEX REPLACE "\\..*" "0" gpu ${capability})
    if(gpu EQUAL 90)
      list(APPEND gpus 90a)
    elseif(gpu IN_LIST known_gpus)
      list(APPEND gpus ${gpu})
    elseif(gpu GREATER 90)
      list(APPEND gpus 90) # For its PTX
    endif()
  endforeach()
  set(${result} ${gpus} PARENT_SCOPE)
endfunction()

string(REPLACE "," ";" gpus "${SOFTFUSE_GPUS}")
if(gpus STREQUAL "native")
  find_capabilities(gpus)
endif()
# Without a card to go by, the build may be for any.
if(NOT gpus OR gpus STREQUAL "all")
  set(gpus ${every_gpu})
endif()
list(REMOVE_DUPLICATES gpus)
list(SORT gpus COMPARE NATURAL)

set(with_hopper_kernels OFF)
set(portable_architectures "")
set(gpu_majors "")
set(ptx_major 0)
foreach(gpu IN LISTS gpus)
  if(NOT gpu IN_LIST known_gpus)
    list(JOIN known_gpus ", " names)
    message(FATAL_ERROR "softfuse: SOFTFUSE_GPUS names ${gpu}; it must be native, all, or some of ${names}")
  endif()
  if(gpu STREQUAL "90a")
    set(with_hopper_kernels ON)
  endif()
  string(REGEX REPLACE "0a?$" "" major ${gpu})
  if(major IN_LIST gpu_majors)
    continue()
  endif()
  list(APPEND gpu_majors ${major})
  # From 9.0 on, launches overlap, which code for an earlier card does not allow for.
  if(major GREATER 8 AND ptx_major EQUAL 0)
    set(ptx_major ${major})
    list(APPEND portable_architectures ${major}0)
  else()
    list(APPEND portable_architectures ${major}0-real)
  endif()
endforeach()

list(JOIN gpus "," gpu_names)
# The ptxas of CUDA 12 crashes on some of them, and serialises the wgmma of others.
if(with_hopper_kernels AND nvcc_version VERSION_LESS 13.0)
  string(REPLACE "90a" "90" without "${gpu_names}")
  message(FATAL_ERROR "softfuse: Hopper's own kernels need CUDA 13, and nvcc is from CUDA ${nvcc_version}."
          " Set CUDA_HOME to a newer toolkit. Or leave Hopper the slower portable kernels:\n"
          "  pip install . -C cmake.define.SOFTFUSE_GPUS=${without}\n"
          "  cmake -DSOFTFUSE_GPUS=${without} ...\n")
endif()
message(STATUS "softfuse: SOFTFUSE_GPUS is ${gpu_names}")
