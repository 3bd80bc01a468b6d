// The running CTA's shared memory, and cp.async.
#pragma once

#include <cstddef>
#include <cstdint>

// Where the linker gathers the kernels' static __shared__ variables.
#define SOFTFUSE_STATIC_SHARED [[gnu::section("softfuse_static_shared")]] static

namespace softfuse::emulator {

// What stands for undefined contents. It is NaN in every float format, and -1 as an index.
inline constexpr std::byte kPoison{0xFF};

inline constexpr int kMaxSharedBytes = 227 << 10;
extern std::byte dynamic_shared[] asm("softfuse_dynamic_shared");

// Before a CTA: poisons all of shared memory, and forgets the copies that never landed.
void reset_shared_memory(int dynamic_bytes);
// After it: whether it wrote just past what its launch asked for.
bool has_overrun_shared_memory();

// cvta, for dynamic shared memory.
uint32_t to_shared_address(const void* pointer);
std::byte* to_generic_address(uint32_t address);

// These trap on an access that is not aligned to its size, and the second on one out of bounds.
void check_alignment(const void* pointer, int bytes);
std::byte* access_shared(uint32_t address, int bytes);

// The destination is poisoned at once and written only at the wait that covers it: it may change at
// any time between the two, so no thread may count on its old contents or on its new ones.
// A write to it in that time traps at the wait. Ignoring the source gives zeros.
void cp_async(uint32_t destination, const std::byte* source, int bytes, bool ignores_source);
void cp_async_commit_group();
void cp_async_wait_group(int pending_groups);

}  // namespace softfuse::emulator
