// The fortified longjmp refuses to go to another stack.
#undef _FORTIFY_SOURCE

#include "machine/fibre.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <new>

namespace softfuse::emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

// makecontext passes no pointers.
Fibre* newest = nullptr;
Continuation creator;

std::byte* map_stack() {
  void* const pages = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED || mprotect(pages, kGuardBytes, PROT_NONE) != 0) throw std::bad_alloc();
  return static_cast<std::byte*>(pages);
}

// A warp's lanes are at the same depth, and would otherwise compete for the same cache sets.
size_t next_stagger_bytes() {
  static size_t count = 0;
  return count++ % 64 * 320;
}

}  // namespace

void Continuation::switch_to(Continuation& next) {
  if (_setjmp(registers_) == 0) _longjmp(next.registers_, 1);
}

Fibre::Fibre(void (*body)()) : body_(body), stack_(map_stack()) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack_ + kGuardBytes;
  context.uc_stack.ss_size = kStackBytes - next_stagger_bytes();
  context.uc_link = nullptr;
  makecontext(&context, enter, 0);
  newest = this;
  if (_setjmp(creator.registers_) == 0) setcontext(&context);
  rewind();
}

Fibre::~Fibre() { munmap(stack_, kGuardBytes + kStackBytes); }

void Fibre::rewind() { static_cast<Continuation&>(*this) = start_; }

// It saves its own registers, since a callee's frame would be gone by the second start.
void Fibre::enter() {
  Fibre* const volatile self = newest;
  if (_setjmp(self->start_.registers_) == 0) _longjmp(creator.registers_, 1);
  self->body_();
}

}  // namespace softfuse::emulator
