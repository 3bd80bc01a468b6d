# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where softfuse is installed>
cmake_minimum_required(VERSION 3.25)
project(decode LANGUAGES CXX)

find_package(softfuse REQUIRED)
add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE softfuse::softfuse)
