find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.metadata as m; print(m.distribution('torch').locate_file('torch'))"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(softfuse_torch MODULE attention.cpp call.cpp merge.cpp paged.cpp vocab.cpp)
target_include_directories(softfuse_torch PRIVATE ..)
target_include_directories(softfuse_torch SYSTEM PRIVATE ${torch_dir}/include)
# The stable ABI of PyTorch 2.10: one binary serves that version and every later one.
target_compile_definitions(softfuse_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_definitions(softfuse_torch PRIVATE
                           SOFTFUSE_TORCH_GPU_LIBRARY="libtorch_$<IF:$<BOOL:${SOFTFUSE_HIP}>,hip,cuda>.so")
target_link_libraries(softfuse_torch PRIVATE softfuse ${torch_dir}/lib/libtorch_cpu.so
                      ${CMAKE_DL_LIBS})
set_target_properties(softfuse_torch PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS softfuse softfuse_torch LIBRARY DESTINATION softfuse/lib COMPONENT python
        EXCLUDE_FROM_ALL)
