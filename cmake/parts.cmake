# How the folders of src/ add their objects to the library.

# Each part is a target, so that one kernel can be built alone. A thread of its kernels may take
# LOCAL_BYTES of local memory.
function(add_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" LOCAL_BYTES "SOURCES;DEFINE;OPTIONS")
  add_library(${name} OBJECT ${part_SOURCES})
  if(DEFINED part_LOCAL_BYTES AND SOFTFUSE_WERROR)
    set_property(TARGET ${name} PROPERTY ${kernel_language}_COMPILER_LAUNCHER
                 env LOCAL_BYTES=${part_LOCAL_BYTES} ${CMAKE_${kernel_language}_COMPILER_LAUNCHER})
  endif()
  target_link_libraries(${name} PRIVATE softfuse_internals)
  target_compile_definitions(${name} PRIVATE ${part_DEFINE})
  target_compile_options(${name} PRIVATE ${part_OPTIONS})
  set_property(GLOBAL APPEND PROPERTY SOFTFUSE_PARTS ${name})
endfunction()

# The sources under these folders, but for the kernels that are compiled several times.
function(find_sources result)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE host)
  list(TRANSFORM ARGN APPEND "/*.cu" OUTPUT_VARIABLE device)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${host} ${device})
  list(FILTER sources EXCLUDE REGEX "/(kernel|library)\\.(cpp|cu)$")
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# A part for each kernel in a family's table, such as sm90_attention_1_plain for the plain scores of
# row 1. arch/cuda/attention/variants.h describes the tables. The table and the kernel lie in the
# family's folder, unless they are named.
function(add_variants architecture family)
  set(family_TABLE ${family}/variants.h)
  set(family_KERNEL ${family}/kernel.cu)
  if(ARGN)
    cmake_parse_arguments(PARSE_ARGV 2 family "" "TABLE;KERNEL" "")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${family_TABLE})
  file(STRINGS ${family_TABLE} rows REGEX "^ +Variant{")
  set(kinds Plain Masked Modified MaskedModified Biased General)
  set(index 0)
  foreach(row IN LISTS rows)
    string(REGEX REPLACE ".*{([^{]*)}},$" "\\1" budgets "${row}")
    string(REPLACE ", " ";" budgets "${budgets}")
    foreach(scores bytes IN ZIP_LISTS kinds budgets)
      string(REGEX REPLACE "([A-Z])" "_\\1" words ${scores})
      string(TOLOWER ${architecture}_${family}_${index}${words} name)
      if(NOT bytes STREQUAL kNone)
        add_part(${name} SOURCES ${family_KERNEL} LOCAL_BYTES ${bytes}
                 DEFINE SOFTFUSE_VARIANT=${index} SOFTFUSE_SCORES=k${scores})
      endif()
    endforeach()
    math(EXPR index "${index} + 1")
  endforeach()
endfunction()
