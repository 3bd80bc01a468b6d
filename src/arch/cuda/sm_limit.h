// `max_sms`, for the launches that a thread makes while this lives.
#pragma once

#include <cstdint>
#include <utility>

namespace softfuse::cuda {

// Under a limit no grid has more CTAs than that, and launches do not overlap: a kernel that starts
// early waits on SMs of its own.
class SmLimit {
 public:
  explicit SmLimit(int sms) : outer_(std::exchange(current(), sms)) {}
  ~SmLimit() { current() = outer_; }
  SmLimit(const SmLimit&) = delete;
  SmLimit& operator=(const SmLimit&) = delete;

  static bool is_set() { return current() != INT32_MAX; }
  // The grid of a kernel whose CTAs loop over their work.
  static int ctas(int64_t wanted) {
    return wanted < current() ? static_cast<int>(wanted) : current();
  }

 private:
  static int& current() {
    thread_local int sms = INT32_MAX;
    return sms;
  }

  int outer_;
};

}  // namespace softfuse::cuda
