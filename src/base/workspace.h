// Lays out a call's scratch.
#pragma once

#include <span>

#include "base/errors.h"
#include "base/team.h"

namespace softfuse {

// Regions lie whole cache lines apart.
inline constexpr size_t kRegionAlignment = 256;

class WorkspaceLayout {
 public:
  // Returns the region's offset.
  size_t reserve(size_t bytes) {
    const size_t offset = used_;
    used_ += round_up(bytes, kRegionAlignment);
    return offset;
  }

  size_t used() const { return used_; }
  // With room to align whatever pointer the caller brings.
  size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment - 1; }

  // Where the offsets count from.
  std::byte* base_in(const Context& context) const {
    const size_t given = context.workspace == nullptr ? 0 : context.workspace_bytes;
    require(given >= bytes(), "the workspace has ", given, " bytes; this call needs ", bytes());
    const auto address = reinterpret_cast<uintptr_t>(context.workspace);
    return static_cast<std::byte*>(context.workspace) + (round_up(address, kAlignment) - address);
  }

 private:
  // The base asks no more than PyTorch's allocators give, so a copy of a workspace has its regions
  // in the same places.
  static constexpr size_t kAlignment = 64;

  size_t used_ = 0;
};

// An auxiliary kernel, for each `kRegionAlignment` bytes of some regions.
struct ClearRegions {
  static constexpr bool kIsBrief = true;

  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    struct alignas(16) Zeros {
      uint64_t words[2];
    };
    constexpr int kVecs = kRegionAlignment / sizeof(Zeros);
    for_each_in(team, {0, kVecs},
                [&](int vec) { static_cast<Zeros*>(first)[item * kVecs + vec] = {}; });
  }

  void* first;
};

// A layout that fills in the pointers to its regions, so whatever holds those must not move.
class Workspace : public WorkspaceLayout {
 public:
  Workspace() = default;
  Workspace(const Workspace&) = delete;

  // For a count of 0, the pointer is left alone.
  template <class T>
  void reserve(T*& pointer, size_t count) {
    if (count > 0) regions_.at(size_++) = {&pointer, WorkspaceLayout::reserve(count * sizeof(T))};
  }

  void place(const Context& context) const {
    std::byte* const base = base_in(context);
    for (const auto& [pointer, offset] : std::span(regions_.data(), size_)) {
      const std::byte* const start = base + offset;
      std::memcpy(pointer, &start, sizeof(start));
    }
  }

 private:
  std::array<std::pair<void*, size_t>, 40> regions_;
  size_t size_ = 0;
};

}  // namespace softfuse
