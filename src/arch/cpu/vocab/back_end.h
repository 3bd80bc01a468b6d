#pragma once

#include <memory>

#include "arch/cpu/isa.h"
#include "ops/vocab/back_end.h"

namespace softfuse::vocab {

// The context must outlive it.
std::unique_ptr<BackEnd> make_cpu_back_end(cpu::Isa isa, const Context& context);

}  // namespace softfuse::vocab
