find_sources(sources .)
add_part(cuda SOURCES ${sources})
list(JOIN gpu_majors "," majors)
set_property(SOURCE device.cpp PROPERTY COMPILE_DEFINITIONS SOFTFUSE_GPU_MAJORS=${majors}
             SOFTFUSE_PTX_MAJOR=${ptx_major})
