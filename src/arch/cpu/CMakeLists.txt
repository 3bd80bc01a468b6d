find_sources(sources .)
add_part(cpu SOURCES ${sources})

function(add_cpu_kernels isa)
  string(TOLOWER ${isa} suffix)
  add_part(cpu_${suffix}
           SOURCES attention/kernel.cpp attention_backward/kernel.cpp merge/kernel.cpp vocab/kernel.cpp
           DEFINE SOFTFUSE_ISA=k${isa} OPTIONS -O3 -ffp-contract=fast -fno-trapping-math ${ARGN})
endfunction()
# Fusing one of its two products would make its bits depend on the loop that a layout gets.
set_property(SOURCE merge/kernel.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=off)
add_cpu_kernels(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES x86_64)
  # Every processor with AVX2 and FMA has F16C.
  add_cpu_kernels(Avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(Avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
endif()
