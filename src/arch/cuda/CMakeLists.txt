find_sources(sources .)
add_part(cuda SOURCES ${sources} ARCHITECTURES ${SOFTFUSE_ANY_GPU})
