// A stack and a place in it, to which the host's thread can switch.
#pragma once

#include <csetjmp>
#include <cstddef>

namespace softfuse::emulator {

// Where a fibre, or the host's own code, stopped.
class Continuation {
 public:
  // Returns when something switches back to this one.
  void switch_to(Continuation& next);

 private:
  friend class Fibre;
  std::jmp_buf registers_{};
};

// ucontext only makes the stack: swapcontext asks the system for the signal mask, which would cost
// more than the instructions between two switches do.
class Fibre : public Continuation {
 public:
  // `body` must never return.
  explicit Fibre(void (*body)());
  ~Fibre();
  Fibre(const Fibre&) = delete;
  Fibre& operator=(const Fibre&) = delete;

  // The next switch to it starts the body again. What is on its stack is not destroyed.
  void rewind();

 private:
  static void enter();

  void (*body_)();
  std::byte* stack_;
  Continuation start_;
};

}  // namespace softfuse::emulator
