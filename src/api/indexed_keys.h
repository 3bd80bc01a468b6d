// Turns a paged call with `key_indices` into a batch of decodes, one for each query.
#pragma once

#include <memory>

#include "api/registry.h"
#include "base/workspace.h"
#include "ops/kv_cache/key_indices.h"
#include "softfuse/paged.h"

namespace softfuse {

class IndexedKeys {
 public:
  IndexedKeys(const AttentionProblem& /*checked*/, const AttentionInputs& /*inputs*/) {}
  IndexedKeys(const AttentionProblem& checked, const PagedAttentionInputs& inputs);

  // Null without indices.
  const ResolveKeyIndices* resolver() const { return resolver_.get(); }

  // What the kernels get. Its index tensors are there only after `resolve`.
  AttentionProblem as_decodes() const;
  void reserve_for_indices(Workspace& workspace);
  // Once the workspace is placed.
  void resolve(const Target& target, const Context& context);

 private:
  std::unique_ptr<ResolveKeyIndices> resolver_;
};

}  // namespace softfuse
