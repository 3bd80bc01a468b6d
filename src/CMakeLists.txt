add_library(softfuse_internals INTERFACE)
target_include_directories(softfuse_internals INTERFACE . ../include)
target_compile_definitions(softfuse_internals INTERFACE SOFTFUSE_WITH_CUDA=$<BOOL:${SOFTFUSE_CUDA}>)
find_package(Threads REQUIRED)
target_link_libraries(softfuse_internals INTERFACE Threads::Threads)

# Every object of the library. The tests link these directly, to reach what it does not export.
add_library(softfuse_objects INTERFACE)
target_link_libraries(softfuse_objects INTERFACE softfuse_internals)

# Each part is a target, so that one kernel can be built alone.
function(add_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "SOURCES;DEFINE;OPTIONS;ARCHITECTURES")
  add_library(${name} OBJECT ${part_SOURCES})
  if(part_ARCHITECTURES)
    set_property(TARGET ${name} PROPERTY CUDA_ARCHITECTURES ${part_ARCHITECTURES})
  endif()
  target_link_libraries(${name} PRIVATE softfuse_internals)
  target_compile_definitions(${name} PRIVATE ${part_DEFINE})
  target_compile_options(${name} PRIVATE ${part_OPTIONS})
  target_link_libraries(softfuse_objects INTERFACE $<TARGET_OBJECTS:${name}>)
  add_dependencies(softfuse_objects ${name})
endfunction()

add_part(host SOURCES
  api/attention.cpp
  api/attention_backward.cpp
  arch/cpu/attention_backward/back_end.cpp
  ops/attention/backward/pass.cpp
  ops/attention/backward/work.cpp
  ops/attention/checks.cpp
  arch/cpu/attention/forward.cpp
  api/dispatch.cpp
  api/index_checks.cpp
  ops/attention/results.cpp
  ops/attention/schedule/layout.cpp
  base/argument.cpp
  api/registry.cpp
  base/errors.cpp
  api/host_reader.cpp
  base/overlap.cpp
  base/tensor.cpp
  arch/cpu/parallel.cpp
  ops/vocab/backward.cpp
  ops/vocab/checks.cpp
  arch/cpu/vocab/back_end.cpp
  ops/vocab/forward.cpp
  api/loss.cpp
  ops/vocab/pass.cpp
  ops/vocab/plan.cpp
  ops/vocab/search.cpp
  api/merge.cpp
  api/paged_attention.cpp
  ops/kv_cache/checks.cpp
  api/uniform_step.cpp
  api/write_kv_cache.cpp)

function(add_cpu_kernels isa)
  string(TOLOWER ${isa} suffix)
  add_part(cpu_${suffix}
           SOURCES arch/cpu/attention_backward/kernel.cpp arch/cpu/attention/kernel.cpp arch/cpu/vocab/kernel.cpp
           DEFINE SOFTFUSE_ISA=k${isa} OPTIONS -O3 -ffp-contract=fast -fno-trapping-math ${ARGN})
endfunction()
add_cpu_kernels(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES x86_64)
  add_cpu_kernels(Avx2 -mavx2 -mfma)
  add_cpu_kernels(Avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
endif()

if(SOFTFUSE_CUDA)
  target_link_libraries(softfuse_internals INTERFACE CUDA::cudart_static)
  add_part(gpu ARCHITECTURES ${SOFTFUSE_ANY_GPU} SOURCES
    arch/cuda/attention_backward/back_end.cu
    arch/sm80/attention_backward/back_end.cpp
    arch/sm80/attention_backward/round.cu
    arch/cuda/attention/combine.cu
    arch/cuda/attention/plan.cu
    arch/sm80/attention/forward.cpp
    arch/cuda/device.cpp
    arch/cuda/repack.cu
    arch/cuda/vocab/back_end.cpp
    arch/cuda/vocab/sort.cu
    arch/cuda/vocab/aux_kernels.cu
    arch/sm80/vocab/back_end.cu
    arch/cuda/merge/kernel.cu
    arch/cuda/kv_cache/uniform_step.cu
    arch/cuda/kv_cache/write.cu)

  # The variants of the two sm80/params.h. Forward shape 4 has no plain one.
  foreach(scores Plain Biased)
    string(TOLOWER ${scores} suffix)
    set(common ARCHITECTURES ${SOFTFUSE_ANY_GPU} DEFINE SOFTFUSE_SCORES=k${scores})
    foreach(shape RANGE 6)
      if(shape EQUAL 4 AND scores STREQUAL Plain)
        continue()
      endif()
      add_part(sm80_pages_${shape}_${suffix} SOURCES arch/sm80/attention/kernel.cu
               ${common} SOFTFUSE_SHAPE=${shape} SOFTFUSE_PAGED=true)
      if(shape LESS 5)
        add_part(sm80_tensor_${shape}_${suffix} SOURCES arch/sm80/attention/kernel.cu
                 ${common} SOFTFUSE_SHAPE=${shape} SOFTFUSE_PAGED=false)
      endif()
    endforeach()
    foreach(shape RANGE 3)
      add_part(sm80_backward_${shape}_${suffix} SOURCES arch/sm80/attention_backward/kernel.cu
               ${common} SOFTFUSE_SHAPE=${shape})
    endforeach()
  endforeach()

  add_part(sm90 SOURCES
    arch/sm90/attention_backward/back_end.cpp
    arch/sm90/attention_backward/round.cu
    arch/sm90/attention_backward_wide/back_end.cpp
    arch/sm90/attention/forward.cpp
    arch/sm90/attention_wide/count_clusters.cu
    arch/sm90/attention_wide/plan.cpp
    arch/sm90/tensor_map.cpp
    arch/sm90/vocab/back_end.cpp)
  add_part(sm90_loss SOURCES arch/sm90/vocab/gradients.cu arch/sm90/vocab/logits.cu OPTIONS ${SOFTFUSE_NO_SPILLS})

  # Kernels that read a bias are not tuned, and may spill. The backward kernels that hold the
  # most in registers spill a little too, and so do the producers of two forward kernels.
  function(add_attention_kernel name file scores)
    string(TOLOWER sm90_${name}_${scores} name)
    if(NOT name MATCHES "biased|tensor_4_modified|_pages_0|backward_(2|._modified|bfloat16|float16|fp32)")
      set(options ${SOFTFUSE_NO_SPILLS})
    endif()
    add_part(${name} SOURCES arch/sm90/${file} DEFINE SOFTFUSE_SCORES=k${scores} ${ARGN}
             OPTIONS ${options})
  endfunction()

  # The variants of arch/sm90/attention/shapes.h, and of wide/crew.h.
  foreach(variant Tensor_0 Tensor_1 Tensor_2 Tensor_3 Tensor_4 Tensor_5
                  Pages_0 Pages_1 Pages_2 Pages_3 Pages_4
                  Fp8Pages_0 Fp8Pages_1 Fp8Pages_2 Fp8Pages_3 Fp8Pages_4)
    string(REPLACE _ ";SOFTFUSE_SHAPE=" defines ${variant})
    foreach(scores Plain Modified Biased)
      add_attention_kernel(${variant} attention/kernel.cu ${scores} SOFTFUSE_SOURCE=k${defines})
    endforeach()
  endforeach()
  foreach(scores Plain Biased)
    foreach(arithmetic BFloat16 Float16 Tf32 Fp32)
      set(define SOFTFUSE_ARITHMETIC=k${arithmetic})
      add_attention_kernel(wide_${arithmetic} attention_wide/kernel.cu ${scores} ${define})
      add_attention_kernel(backward_${arithmetic} attention_backward_wide/kernel.cu ${scores} ${define})
    endforeach()
  endforeach()
  foreach(scores Plain Modified Biased)
    foreach(shape RANGE 3)
      add_attention_kernel(backward_${shape} attention_backward/kernel.cu ${scores} SOFTFUSE_SHAPE=${shape})
    endforeach()
  endforeach()
endif()

add_library(softfuse SHARED api/library.cpp)
add_library(softfuse::softfuse ALIAS softfuse)
target_link_libraries(softfuse PRIVATE softfuse_objects)
target_include_directories(softfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(softfuse PUBLIC cxx_std_20)
# Keeps the static CUDA runtime private, apart from the one that the caller may have.
target_link_options(softfuse PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
