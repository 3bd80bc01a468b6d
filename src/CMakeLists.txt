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
  attention/attention.cpp
  attention/backward/backward.cpp
  attention/backward/cpu/back_end.cpp
  attention/backward/pass.cpp
  attention/backward/work.cpp
  attention/checks.cpp
  attention/cpu/forward.cpp
  attention/dispatch.cpp
  attention/index_check.cpp
  attention/results.cpp
  attention/schedule_layout.cpp
  core/argument.cpp
  core/backend.cpp
  core/errors.cpp
  core/host_reader.cpp
  core/overlap.cpp
  core/tensor.cpp
  cpu/parallel.cpp
  loss/backward.cpp
  loss/checks.cpp
  loss/cpu/back_end.cpp
  loss/forward.cpp
  loss/loss.cpp
  loss/pass.cpp
  loss/plan.cpp
  loss/search.cpp
  merge/merge.cpp
  paged/attention.cpp
  paged/checks.cpp
  paged/uniform_step.cpp
  paged/write.cpp)

function(add_cpu_kernels isa)
  string(TOLOWER ${isa} suffix)
  add_part(cpu_${suffix}
           SOURCES attention/backward/cpu/kernel.cpp attention/cpu/kernel.cpp loss/cpu/kernel.cpp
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
    attention/backward/gpu/back_end.cu
    attention/backward/sm80/back_end.cpp
    attention/backward/sm80/round.cu
    attention/gpu/finish.cu
    attention/gpu/plan.cu
    attention/sm80/forward.cpp
    cuda/device.cpp
    cuda/repack.cu
    loss/gpu/back_end.cpp
    loss/gpu/sort.cu
    loss/gpu/steps.cu
    loss/sm80/back_end.cu
    merge/kernel.cu
    paged/uniform_step_kernel.cu
    paged/write_kernel.cu)

  # The variants of the two sm80/params.h. Forward shape 4 has no plain one.
  foreach(scores Plain Biased)
    string(TOLOWER ${scores} suffix)
    set(common ARCHITECTURES ${SOFTFUSE_ANY_GPU} DEFINE SOFTFUSE_SCORES=k${scores})
    foreach(shape RANGE 6)
      if(shape EQUAL 4 AND scores STREQUAL Plain)
        continue()
      endif()
      add_part(sm80_pages_${shape}_${suffix} SOURCES attention/sm80/kernel.cu
               ${common} SOFTFUSE_SHAPE=${shape} SOFTFUSE_PAGED=true)
      if(shape LESS 5)
        add_part(sm80_tensor_${shape}_${suffix} SOURCES attention/sm80/kernel.cu
                 ${common} SOFTFUSE_SHAPE=${shape} SOFTFUSE_PAGED=false)
      endif()
    endforeach()
    foreach(shape RANGE 3)
      add_part(sm80_backward_${shape}_${suffix} SOURCES attention/backward/sm80/kernel.cu
               ${common} SOFTFUSE_SHAPE=${shape})
    endforeach()
  endforeach()

  add_part(sm90 SOURCES
    attention/backward/sm90/fused/back_end.cpp
    attention/backward/sm90/fused/round.cu
    attention/backward/sm90/wide/back_end.cpp
    attention/sm90/forward.cpp
    attention/sm90/wide/count_crews.cu
    attention/sm90/wide/plan.cpp
    cuda/tensor_map.cpp
    loss/sm90/back_end.cpp)
  add_part(sm90_loss SOURCES loss/sm90/gradients.cu loss/sm90/logits.cu OPTIONS ${SOFTFUSE_NO_SPILLS})

  # Kernels that read a bias are not tuned, and may spill. The backward kernels that hold the
  # most in registers spill a little too, and so do the producers of two forward kernels.
  function(add_attention_kernel name file scores)
    string(TOLOWER sm90_${name}_${scores} name)
    if(NOT name MATCHES "biased|tensor_4_modified|_pages_0|backward_(2|._modified|bfloat16|float16|fp32)")
      set(options ${SOFTFUSE_NO_SPILLS})
    endif()
    add_part(${name} SOURCES attention/${file} DEFINE SOFTFUSE_SCORES=k${scores} ${ARGN}
             OPTIONS ${options})
  endfunction()

  # The variants of attention/sm90/shapes.h, and of wide/crew.h.
  foreach(variant Tensor_0 Tensor_1 Tensor_2 Tensor_3 Tensor_4 Tensor_5
                  Pages_0 Pages_1 Pages_2 Pages_3 Pages_4
                  Fp8Pages_0 Fp8Pages_1 Fp8Pages_2 Fp8Pages_3 Fp8Pages_4)
    string(REPLACE _ ";SOFTFUSE_SHAPE=" defines ${variant})
    foreach(scores Plain Modified Biased)
      add_attention_kernel(${variant} sm90/kernel.cu ${scores} SOFTFUSE_SOURCE=k${defines})
    endforeach()
  endforeach()
  foreach(scores Plain Biased)
    foreach(arithmetic BFloat16 Float16 Tf32 Fp32)
      set(define SOFTFUSE_ARITHMETIC=k${arithmetic})
      add_attention_kernel(wide_${arithmetic} sm90/wide/kernel.cu ${scores} ${define})
      add_attention_kernel(backward_${arithmetic} backward/sm90/wide/kernel.cu ${scores} ${define})
    endforeach()
  endforeach()
  foreach(scores Plain Modified Biased)
    foreach(shape RANGE 3)
      add_attention_kernel(backward_${shape} backward/sm90/fused/kernel.cu ${scores} SOFTFUSE_SHAPE=${shape})
    endforeach()
  endforeach()
endif()

add_library(softfuse SHARED core/library.cpp)
add_library(softfuse::softfuse ALIAS softfuse)
target_link_libraries(softfuse PRIVATE softfuse_objects)
target_include_directories(softfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(softfuse PUBLIC cxx_std_20)
# Keeps the static CUDA runtime private, apart from the one that the caller may have.
target_link_options(softfuse PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
