// What an architecture tells the registry: the devices that it runs on, and its kernels.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <variant>

#include "base/hardware.h"
#include "softfuse/context.h"

namespace softfuse {

struct AttentionProblem;
class AttentionPlan;
struct MaskPacking;
struct MergeProblem;
struct MergeBackward;
struct WriteProblem;
struct StepIndices;
struct Dequantise;
struct QuantiseTokens;
struct ResolveKeyIndices;
namespace backward {
class BackEnd;
}
namespace vocab {
struct Problem;
class BackEnd;
}  // namespace vocab

// A family of kernels. Its reasons complete the sentence "It was passed over, since ...".
template <class Problem, class Plan>
struct Kernel {
  const char* name;
  // All three outlive the plan. The context is filled in only before it runs.
  std::unique_ptr<Plan> (*plan)(const Problem&, const Hardware&, const Context&);
  // Why it cannot serve a problem; empty if it can.
  std::string (*refusal)(const Problem&) = nullptr;
  // Why a later kernel is faster on it, or null.
  const char* (*drawback)(const Problem&) = nullptr;
  // It is tried only where the caller allows that, and reads FP8 queries as they are.
  bool has_8_bit_gemms = false;
};
using AttentionKernel = Kernel<AttentionProblem, AttentionPlan>;
using AttentionBackwardKernel = Kernel<AttentionProblem, backward::BackEnd>;
using VocabKernel = Kernel<vocab::Problem, vocab::BackEnd>;

// The operators that make one pass over rows. Each is written once, for the host and the device.
using RowWork = std::variant<const MergeProblem*, const MergeBackward*, const WriteProblem*,
                             const StepIndices*, const MaskPacking*, const Dequantise*,
                             const QuantiseTokens*, const ResolveKeyIndices*>;

struct Architecture {
  Backend backend;
  Device::Kind device;
  int oldest_major;  // Of the compute capabilities that it runs on
  int newest_major;
  const char* needs;  // The same in words

  // The fastest first.
  std::initializer_list<const AttentionKernel*> attention;
  std::initializer_list<const AttentionBackwardKernel*> attention_backward;
  std::initializer_list<const VocabKernel*> vocab;
  void (*run_rows)(RowWork work, Device device, const Context& context);
};

// A kernel's `plan`, for a class whose constructor takes the same.
template <class Made, class Plan, class Problem>
std::unique_ptr<Plan> make(const Problem& problem, const Hardware& hardware,
                           const Context& context) {
  return std::make_unique<Made>(problem, hardware, context);
}

}  // namespace softfuse
