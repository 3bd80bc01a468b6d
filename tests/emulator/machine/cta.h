// Runs one CTA's threads as fibres, and makes them wait for each other.
//
// A warp keeps running until all of its threads wait at a barrier or have exited, and a thread
// until it needs its warp. So warps, and lanes, are as far apart as the program allows, and a
// missing barrier changes the results.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <random>
#include <stdexcept>
#include <string>

namespace softfuse::emulator {

// On AMD's GPUs, what is called a warp here is a wave.
#ifdef SOFTFUSE_WITH_HIP
using LaneMask = uint64_t;
#else
using LaneMask = uint32_t;
#endif
inline constexpr int kLanes = 8 * sizeof(LaneMask);
inline constexpr LaneMask kFullMask = ~LaneMask{0};
inline constexpr int kMaxCtaThreads = 1024;

// Those of the running thread. Grids and CTAs have one dimension.
struct SpecialRegisters {
  struct Index {
    unsigned x;
  };
  Index tid, ntid, ctaid, nctaid;
};
inline SpecialRegisters special_registers{};

inline int lane_id() { return static_cast<int>(special_registers.tid.x % kLanes); }

// A deadlock, or something that the PTX manual forbids or leaves undefined.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `order` chooses which warp runs next, and which way through its lanes. Throws `Fault`.
void run_cta(int threads, std::mt19937& order, const std::function<void()>& kernel);

// The rest is for the running thread.

// Ends the CTA with a `Fault`.
[[noreturn]] void trap(const std::string& reason);

// As a barrier's thread count: all that have not exited.
inline constexpr int kWholeCta = 0;

// bar.sync, and bar.red.or: returns whether any thread's predicate holds.
bool barrier_sync(int barrier, int threads, bool predicate = false);
void barrier_arrive(int barrier, int threads);

// What each lane brought; null for those that take no part.
using WarpOperands = std::array<void*, kLanes>;

struct WarpInstruction {
  const char* name;
  void (*execute)(const WarpOperands&);
};

// Waits until the lanes of `member_mask` that have not exited are at the same instruction with the
// same mask, and executes it once for all of them.
void execute_in_warp(const WarpInstruction& instruction, LaneMask member_mask, void* operands);

}  // namespace softfuse::emulator
