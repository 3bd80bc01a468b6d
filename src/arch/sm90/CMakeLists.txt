set(CMAKE_CUDA_ARCHITECTURES 90a-real)
if(SOFTFUSE_FOR_RACECHECK)
  add_compile_definitions(SOFTFUSE_FOR_RACECHECK)
endif()
find_sources(sources .)
# Listing a tile's blocks keeps a summary of its spans in an array.
list(FILTER sources EXCLUDE REGEX live_keys)
add_part(sm90_live_keys SOURCES attention_8bit/live_keys.cu LOCAL_BYTES 64)
add_part(sm90 SOURCES ${sources} LOCAL_BYTES 0)
foreach(family attention attention_8bit attention_mla attention_wide attention_backward
               attention_backward_wide)
  add_variants(sm90 ${family})
endforeach()
