add_library(softfuse_internals INTERFACE)
target_include_directories(softfuse_internals INTERFACE . ../include)
target_compile_definitions(softfuse_internals INTERFACE SOFTFUSE_WITH_CUDA=$<BOOL:${SOFTFUSE_CUDA}>)
find_package(Threads REQUIRED)
target_link_libraries(softfuse_internals INTERFACE Threads::Threads)

# Every object of the library. The tests link these directly, to reach what it does not export.
add_library(softfuse_objects INTERFACE)
target_link_libraries(softfuse_objects INTERFACE softfuse_internals)

include(${PROJECT_SOURCE_DIR}/cmake/parts.cmake)
find_sources(sources base ops api)
add_part(host SOURCES ${sources})
add_subdirectory(arch/cpu)
if(SOFTFUSE_CUDA)
  target_link_libraries(softfuse_internals INTERFACE CUDA::cudart_static)
  add_subdirectory(arch/cuda)
  add_subdirectory(arch/sm80)
  add_subdirectory(arch/sm90)
endif()

get_property(parts GLOBAL PROPERTY SOFTFUSE_PARTS)
foreach(part IN LISTS parts)
  target_link_libraries(softfuse_objects INTERFACE $<TARGET_OBJECTS:${part}>)
  add_dependencies(softfuse_objects ${part})
endforeach()

add_library(softfuse SHARED api/library.cpp)
add_library(softfuse::softfuse ALIAS softfuse)
target_link_libraries(softfuse PRIVATE softfuse_objects)
target_include_directories(softfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(softfuse PUBLIC cxx_std_20)
# Keeps the static CUDA runtime private, apart from the one that the caller may have.
target_link_options(softfuse PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
