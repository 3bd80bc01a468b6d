#include "machine/cta.h"

#include <bit>
#include <cstdlib>
#include <map>
#include <memory>
#include <vector>

#include "base/errors.h"
#include "machine/fibre.h"

namespace softfuse::emulator {
namespace {

constexpr int kBarriers = 16;

constexpr LaneMask bit(int lane) { return LaneMask{1} << lane; }

struct Thread {
  // What it waits at, if it does.
  const WarpInstruction* instruction = nullptr;
  LaneMask member_mask = 0;
  void* operands = nullptr;
  int barrier = 0;

  bool barrier_result = false;
};

// Each mask has a bit for each lane.
struct Warp {
  LaneMask live = 0;
  LaneMask ready = 0;
  LaneMask at_instruction = 0;
};

struct Barrier {
  int expected = kWholeCta;
  int arrived = 0;
  bool any_predicate = false;
  std::vector<int> waiting;
};

[[noreturn]] void enter_thread();

// They outlast the CTAs, since they are slow to make.
std::array<std::unique_ptr<Fibre>, kMaxCtaThreads> fibres;

class Cta {
 public:
  Cta(int threads, std::mt19937& order, const std::function<void()>& kernel)
      : order_(order),
        kernel_(kernel),
        threads_(threads),
        warps_((threads + kLanes - 1) / kLanes),
        live_threads_(threads) {
    for (int thread = 0; thread < threads; ++thread) {
      if (!fibres[thread]) fibres[thread] = std::make_unique<Fibre>(enter_thread);
      fibres[thread]->rewind();
      warps_[thread / kLanes].live |= bit(thread % kLanes);
      wake(thread);
    }
  }

  void run() {
    choose_warp();
    host_.switch_to(choose_thread());
    if (!fault_.empty()) throw Fault(text("CTA ", special_registers.ctaid.x, ": ", fault_));
  }

  [[noreturn]] void run_thread() {
    kernel_();
    warps_[warp_].live &= ~bit(thread_ % kLanes);
    --live_threads_;
    // The others may have been waiting for this one alone.
    for (int lane = 0; lane < kLanes; ++lane) {
      if ((warps_[warp_].at_instruction & bit(lane)) != 0) execute_if_converged(lane);
    }
    for (Barrier& barrier : barriers_) release_if_complete(barrier);
    warps_[warp_].ready &= ~bit(thread_ % kLanes);
    yield();
    std::abort();
  }

  [[noreturn]] void trap(const std::string& reason) {
    fault_ = text("thread ", thread_, ": ", reason);
    fibres[thread_]->switch_to(host_);
    std::abort();
  }

  bool arrive(int index, int expected, bool waits, bool predicate) {
    if (index < 0 || index >= kBarriers) trap(text("there is no barrier ", index));
    Barrier& barrier = barriers_[index];
    if (expected % kLanes != 0 || (barrier.arrived > 0 && barrier.expected != expected)) {
      trap(text("barrier ", index, " needs one thread count, a multiple of the warp size"));
    }
    barrier.expected = expected;
    barrier.any_predicate |= predicate;
    ++barrier.arrived;
    Thread& thread = threads_[thread_];
    if (waits) {
      thread.barrier = index;
      barrier.waiting.push_back(thread_);
      warps_[warp_].ready &= ~bit(thread_ % kLanes);
    }
    // Or the last warp to arrive would always be the first to leave.
    if (release_if_complete(barrier)) choose_warp();
    yield();
    return thread.barrier_result;
  }

  void execute_in_warp(const WarpInstruction& instruction, LaneMask member_mask, void* operands) {
    const int lane = thread_ % kLanes;
    if ((member_mask & bit(lane)) == 0) trap(text("it is not in its mask for ", instruction.name));
    threads_[thread_] = {&instruction, member_mask, operands};
    warps_[warp_].ready &= ~bit(lane);
    warps_[warp_].at_instruction |= bit(lane);
    execute_if_converged(lane);
    yield();
  }

 private:
  void wake(int thread) { warps_[thread / kLanes].ready |= bit(thread % kLanes); }

  bool release_if_complete(Barrier& barrier) {
    const int needed = barrier.expected == kWholeCta ? live_threads_ : barrier.expected;
    if (barrier.arrived == 0 || barrier.arrived < needed) return false;
    for (const int thread : barrier.waiting) {
      threads_[thread].barrier_result = barrier.any_predicate;
      wake(thread);
    }
    barrier = {};
    return true;
  }

  // The instruction at which this lane of the running warp waits.
  void execute_if_converged(int lane) {
    Warp& warp = warps_[warp_];
    const Thread& own = threads_[warp_ * kLanes + lane];
    const LaneMask members = own.member_mask & warp.live;
    if ((members & ~warp.at_instruction) != 0) return;
    WarpOperands operands{};
    for (int member = 0; member < kLanes; ++member) {
      if ((members & bit(member)) == 0) continue;
      const Thread& other = threads_[warp_ * kLanes + member];
      if (other.instruction != own.instruction || other.member_mask != own.member_mask) return;
      operands[member] = other.operands;
    }
    own.instruction->execute(operands);
    warp.at_instruction &= ~members;
    warp.ready |= members;
  }

  // Returns whether any can run.
  bool choose_warp() {
    std::vector<int> candidates;
    for (int warp = 0; warp < std::ssize(warps_); ++warp) {
      if (warps_[warp].ready != 0) candidates.push_back(warp);
    }
    if (candidates.empty()) return false;
    warp_ = candidates[order_() % candidates.size()];
    lanes_ascend_ = order_() % 2 == 0;
    return true;
  }

  // The host, if no thread can run.
  Continuation& choose_thread() {
    if (warps_[warp_].ready == 0 && !choose_warp()) {
      if (live_threads_ > 0) fault_ = describe_deadlock();
      return host_;
    }
    const LaneMask ready = warps_[warp_].ready;
    const int lane = lanes_ascend_ ? std::countr_zero(ready) : kLanes - 1 - std::countl_zero(ready);
    thread_ = warp_ * kLanes + lane;
    special_registers.tid.x = thread_;
    return *fibres[thread_];
  }

  void yield() {
    Fibre& own = *fibres[thread_];
    Continuation& next = choose_thread();
    if (&next != &own) own.switch_to(next);
  }

  std::string describe_deadlock() const {
    std::map<std::string, std::vector<int>> waiting;
    for (int index = 0; index < std::ssize(threads_); ++index) {
      const Warp& warp = warps_[index / kLanes];
      const Thread& thread = threads_[index];
      if ((warp.at_instruction & bit(index % kLanes)) != 0) {
        waiting[thread.instruction->name].push_back(index);
      } else if ((warp.live & bit(index % kLanes)) != 0) {
        waiting[text("barrier ", thread.barrier)].push_back(index);
      }
    }
    std::string description = "deadlock";
    for (const auto& [place, threads] : waiting) {
      description += text("; ", threads.size(), " threads from ", threads[0], " wait at ", place);
    }
    return description;
  }

  std::mt19937& order_;
  const std::function<void()>& kernel_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::array<Barrier, kBarriers> barriers_{};
  int live_threads_;
  int warp_ = 0;  // These two are running.
  int thread_ = 0;
  bool lanes_ascend_ = true;
  Continuation host_;
  std::string fault_;
};

std::unique_ptr<Cta> running;

void enter_thread() { running->run_thread(); }

}  // namespace

void run_cta(int threads, std::mt19937& order, const std::function<void()>& kernel) {
  running = std::make_unique<Cta>(threads, order, kernel);
  running->run();
}

void trap(const std::string& reason) { running->trap(reason); }

bool barrier_sync(int barrier, int threads, bool predicate) {
  return running->arrive(barrier, threads, /*waits=*/true, predicate);
}

// Barriers count whole warps, so even this waits for the thread's own.
void barrier_arrive(int barrier, int threads) {
  static constexpr WarpInstruction kArrive{"bar.arrive", [](const WarpOperands&) {}};
  running->execute_in_warp(kArrive, kFullMask, nullptr);
  running->arrive(barrier, threads, /*waits=*/false, /*predicate=*/false);
}

void execute_in_warp(const WarpInstruction& instruction, LaneMask member_mask, void* operands) {
  running->execute_in_warp(instruction, member_mask, operands);
}

}  // namespace softfuse::emulator
