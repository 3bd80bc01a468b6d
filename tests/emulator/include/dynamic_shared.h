// For a file whose kernels have `extern __shared__ std::byte memory[]`, and no static shared
// memory.
//
// To a host compiler, that line names a variable of the enclosing namespace. So the file must first
// put `SOFTFUSE_DECLARE_DYNAMIC_SHARED;` there, which gives it the symbol of the emulator's array.
#pragma once

#include <cstddef>

#undef __shared__
#define __shared__
#define SOFTFUSE_DECLARE_DYNAMIC_SHARED extern std::byte memory[] asm("softfuse_dynamic_shared")
