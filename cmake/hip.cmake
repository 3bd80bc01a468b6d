# How the .cu files are compiled for AMD's GPUs: by the C++ compiler, which must be a clang.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 20)
  message(FATAL_ERROR "softfuse: SOFTFUSE_HIP needs clang 20 or later as the C++ compiler, such as ROCm 7's."
          " Set CXX=amdclang++ for a new build folder.")
endif()

set(known_gpus gfx942 gfx950)
string(REPLACE "," ";" gpus "${SOFTFUSE_GPUS}")
if(gpus MATCHES "^(native|all)$")
  set(gpus ${known_gpus})
endif()
foreach(gpu IN LISTS gpus)
  if(NOT gpu IN_LIST known_gpus)
    message(FATAL_ERROR "softfuse: SOFTFUSE_GPUS names ${gpu}; with SOFTFUSE_HIP it must be all, gfx942 or gfx950")
  endif()
endforeach()
list(JOIN gpus "," gpu_names)

set(rocm HINTS ENV ROCM_PATH /opt/rocm REQUIRED)
find_path(SOFTFUSE_HIP_INCLUDE_DIR hip/hip_runtime_api.h PATH_SUFFIXES include ${rocm})
find_library(SOFTFUSE_HIP_LIBRARY amdhip64 PATH_SUFFIXES lib ${rocm})
find_path(SOFTFUSE_HIP_BITCODE_DIR ocml.bc PATH_SUFFIXES amdgcn/bitcode lib/amdgcn/bitcode ${rocm})

set(hip_flags -x hip --offload-arch=${gpu_names} --gpu-max-threads-per-block=256 --offload-compress
    -nogpuinc --rocm-device-lib-path=${SOFTFUSE_HIP_BITCODE_DIR} -munsafe-fp-atomics
    -fno-strict-aliasing -include ${PROJECT_SOURCE_DIR}/src/arch/cdna/language.cuh
    # A call, a loop over an accumulator that stays rolled, a copy of the kernel's argument, or
    # addresses that are kept across the main loop would each take scratch memory.
    -mllvm=-amdgpu-early-inline-all -mllvm=-amdgpu-function-calls=false
    -mllvm=-pragma-unroll-threshold=1000000 -mllvm=-instcombine-max-copied-from-constant-users=100000
    -mllvm=-disable-machine-licm
    -w -Rpass-analysis=kernel-resource-usage -fno-caret-diagnostics)
