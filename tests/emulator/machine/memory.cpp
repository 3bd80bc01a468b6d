#include "machine/memory.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/errors.h"
#include "base/hardware.h"
#include "machine/cta.h"

namespace softfuse::emulator {

// The linker defines these, if any kernel has static shared memory.
[[gnu::weak]] extern std::byte static_shared_begin[] asm("__start_softfuse_static_shared");
[[gnu::weak]] extern std::byte static_shared_end[] asm("__stop_softfuse_static_shared");

constexpr int kGuardBytes = 4096;
alignas(1024) std::byte dynamic_shared[kMaxSharedBytes + kGuardBytes];

namespace {

// The driver's own bytes come first.
constexpr uint32_t kFirstAddress = kReservedSharedBytes;

struct Copy {
  std::byte* destination;
  const std::byte* source;
  int bytes;
  int group;
};

struct CopyQueue {
  std::vector<Copy> in_flight;
  int committed_groups = 0;
};

int launched_bytes = 0;
std::array<CopyQueue, kMaxCtaThreads> queues;

bool is_poisoned(const std::byte* bytes, int count) {
  return std::count(bytes, bytes + count, kPoison) == count;
}

CopyQueue& own_queue() { return queues[special_registers.tid.x]; }

}  // namespace

void reset_shared_memory(int dynamic_bytes) {
  launched_bytes = dynamic_bytes;
  std::fill_n(dynamic_shared, dynamic_bytes + kGuardBytes, kPoison);
  std::fill(+static_shared_begin, +static_shared_end, kPoison);
  for (CopyQueue& queue : queues) queue.in_flight.clear();
}

bool has_overrun_shared_memory() {
  return !is_poisoned(dynamic_shared + launched_bytes, kGuardBytes);
}

uint32_t to_shared_address(const void* pointer) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(dynamic_shared);
  if (offset > kMaxSharedBytes) trap("cvta of a pointer that is not to dynamic shared memory");
  return kFirstAddress + static_cast<uint32_t>(offset);
}

std::byte* to_generic_address(uint32_t address) {
  return dynamic_shared + (int64_t{address} - kFirstAddress);
}

void check_alignment(const void* pointer, int bytes) {
  if ((reinterpret_cast<uintptr_t>(pointer) & (bytes - 1)) != 0) {
    trap(text("misaligned access of ", bytes, " bytes"));
  }
}

std::byte* access_shared(uint32_t address, int bytes) {
  const int64_t offset = int64_t{address} - kFirstAddress;
  if (offset < 0 || offset + bytes > launched_bytes) {
    trap(text("access to byte ", offset, " of ", launched_bytes, " of shared memory"));
  }
  check_alignment(dynamic_shared + offset, bytes);
  return dynamic_shared + offset;
}

void cp_async(uint32_t destination, const std::byte* source, int bytes, bool ignores_source) {
  static constexpr std::byte kZeros[16] = {};
  if (!ignores_source) check_alignment(source, bytes);
  CopyQueue& queue = own_queue();
  const Copy copy{access_shared(destination, bytes), ignores_source ? kZeros : source, bytes,
                  queue.committed_groups};
  std::fill_n(copy.destination, bytes, kPoison);
  queue.in_flight.push_back(copy);
}

void cp_async_commit_group() { ++own_queue().committed_groups; }

void cp_async_wait_group(int pending_groups) {
  auto& [in_flight, committed_groups] = own_queue();
  auto copy = in_flight.begin();
  for (; copy != in_flight.end() && copy->group < committed_groups - pending_groups; ++copy) {
    if (!is_poisoned(copy->destination, copy->bytes))
      trap("a write to the destination of a cp.async in flight");
    std::memcpy(copy->destination, copy->source, copy->bytes);
  }
  in_flight.erase(in_flight.begin(), copy);
}

}  // namespace softfuse::emulator
