# The portable kernels' own source, with the headers under replacements/ in place of NVIDIA's.
set(replacements ${CMAKE_CURRENT_SOURCE_DIR}/replacements)
include_directories(BEFORE ${replacements})
set(kernel_language CXX)
list(PREPEND CMAKE_CXX_COMPILER_LAUNCHER ${kernel_launcher})

find_sources(sources . ../cuda ../sm80)
list(FILTER sources EXCLUDE REGEX "/cuda/((device|status)\\.cpp|vocab/sort\\.cu)$")
add_part(cdna SOURCES ${sources} LOCAL_BYTES 192)
foreach(family attention attention_backward)
  add_variants(cdna ${family} KERNEL ../sm80/${family}/kernel.cu
               TABLE ${replacements}/arch/sm80/${family}/variants.h)
  list(APPEND sources ../sm80/${family}/kernel.cu)
endforeach()
# The kernels that hold their queries in registers have none left for addresses, and would spill.
foreach(row 1 7)
  target_compile_options(cdna_attention_${row}_plain PRIVATE -mllvm=-sink-insts-to-avoid-spills)
endforeach()

list(FILTER sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${hip_flags}")
set_property(SOURCE device.cpp PROPERTY COMPILE_DEFINITIONS __HIP_PLATFORM_AMD__ SOFTFUSE_GPUS="${gpu_names}")
target_include_directories(cdna SYSTEM PRIVATE ${SOFTFUSE_HIP_INCLUDE_DIR})
